"""Read the weights that timm saves into our networks. Both hold their layers in the same order."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from minidl import nn
from minidl.core.tensor import Tensor
from minidl.models.classifier import Classifier
from minidl_kernels import Array

Naming = Callable[[Classifier], Iterator[str]]  # timm's name for each layer that has weights


def resnet_names(model: Classifier) -> Iterator[str]:
    yield from ("conv1", "bn1")
    for stage, number, block in _blocks(model):
        convolutions = range(1, _count(block.main, nn.Conv2D) + 1)
        parts = [f"{kind}{n}" for n in convolutions for kind in ("conv", "bn")]
        parts += [] if block.shortcut is None else ["downsample.0", "downsample.1"]
        yield from (f"layer{stage + 1}.{number}.{part}" for part in parts)
    yield "fc"


def mobile_names(model: Classifier) -> Iterator[str]:
    yield from ("conv_stem", "bn1")
    for stage, number, block in _blocks(model):
        gate = ["se.conv_reduce", "se.conv_expand"] if _count(block, nn.Dense) else []
        if _count(block, nn.Conv2D) == 3:
            parts = ["conv_pw", "bn1", "conv_dw", "bn2", *gate, "conv_pwl", "bn3"]
        else:  # it does not widen its input
            parts = ["conv_dw", "bn1", *gate, "conv_pw", "bn2"]
        yield from (f"blocks.{stage}.{number}.{part}" for part in parts)
    yield from ("conv_head", "bn2", "classifier")


def _blocks(model: Classifier) -> Iterator[tuple[int, int, Any]]:
    stages = [part for _, part in model.backbone.members() if isinstance(part, nn.Sequential)]
    return ((s, n, block) for s, stage in enumerate(stages) for n, block in enumerate(stage))


def _count(module: nn.Module, kind: type) -> int:
    return sum(isinstance(layer, kind) for layer in module.modules())


def named_tensors(model: Classifier, naming: Naming) -> dict[str, Tensor]:
    layers = [layer for layer in model.modules() if hasattr(layer, "weight")]
    return {
        f"{name}.{kind}": tensor
        for layer, name in zip(layers, naming(model), strict=True)
        for kind, tensor in layer.state().items()
    }


def assign(model: Classifier, arrays: Mapping[str, Array], naming: Naming) -> None:
    """The head stays as it was drawn, unless the file has one for as many classes."""
    tensors, (*_, head) = named_tensors(model, naming), naming(model)
    classes, outputs = len(tensors[f"{head}.bias"]), len(arrays.get(f"{head}.bias", ()))
    if outputs != classes:
        if outputs and classes == 1000:
            raise ValueError(f"its head has {outputs} classes, so pass classes={outputs}")
        del tensors[f"{head}.weight"], tensors[f"{head}.bias"]
    if missing := tensors.keys() - arrays.keys():
        raise ValueError(
            f"it has no tensor {min(missing)!r}; a file that md.save wrote opens with md.load"
        )
    for name in sorted(arrays.keys() - tensors.keys()):  # a ResNet-34 has ResNet-18's, and more
        if not (name.startswith(f"{head}.") or name.endswith(".num_batches_tracked")):
            raise ValueError(f"it has a tensor {name!r} too many")
    for name, tensor in tensors.items():
        array = _in_our_layout(arrays[name], tensor.ndim)
        if array.shape != tensor.shape:
            raise ValueError(f"its tensor {name!r} has the wrong shape, {arrays[name].shape}")
        tensor.assign(array)


def _in_our_layout(array: Array, ndim: int) -> Array:
    """PyTorch's weights are (out, in, height, width) and (out, in)."""
    if ndim == 2 and array.shape[2:] == (1, 1):  # a dense layer, written as a 1x1 convolution
        array = array[..., 0, 0]
    return np.transpose(array, (2, 3, 1, 0) if array.ndim == 4 else None)
