"""ResNet-18 (He, Zhang, Ren and Sun, 2015), and its ImageNet weights."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from minidl import data, nn
from minidl.core.tensor import Tensor
from minidl.data.transforms import IMAGENET_MEAN, IMAGENET_STD, CenterCrop
from minidl.files import FilePath
from minidl.models.normalize import Normalize, set_preprocessing
from minidl.models.registry import ready_made
from minidl.nn.built_in import BuiltIn, built_in
from minidl_kernels import Array

# Trained by Ross Wightman for timm, and published under the Apache 2.0 licence.
WEIGHTS_URL = "https://huggingface.co/timm/resnet18.a1_in1k/resolve/main/model.safetensors"
WEIGHTS_SHA256 = "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"
WEIGHTS_NAME = "resnet18.a1_in1k.safetensors"
WIDTHS = (64, 128, 256, 512)


@built_in
class ResNet(BuiltIn):
    """A `backbone` that turns an image into features, and a `head` that scores the classes."""

    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        self.backbone, self.head = backbone, head

    def forward(self, x: Tensor) -> Any:
        return self.head(self.backbone(x))

    def child_names(self) -> list[str]:
        return ["backbone", "head"]

    def replace_head(self, classes: int) -> Self:
        """Start again with an untrained head for this many classes."""
        self.head = nn.Dense(classes).to(self.device).train(self.training).build(WIDTHS[-1:])
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "preprocessing":  # the backbone has to know, so as not to normalise twice
            set_preprocessing(self, value)
        if name == "head":
            self.classes = self.task = None  # they were the old head's
        super().__setattr__(name, value)


@ready_made(photo_size=224)
def resnet18(
    classes: int = 1000,
    *,
    pretrained: bool | FilePath = False,
    input_shape: Sequence[int] = (224, 224, 3),
) -> ResNet:
    """`pretrained` is True for ImageNet's weights, or a safetensors file with timm's names.

    It then takes pixels in 0..1, and normalises them itself. The head is new unless the weights
    have one for as many classes.
    """
    if pretrained == "":  # an unset variable would otherwise mean random weights
        raise ValueError("pretrained must be True, False or a file's path, not an empty string")
    layers = [*_conv_norm(64, 7, stride=2), nn.ReLU(), nn.MaxPool2D(3, stride=2, padding=1)]
    for width in WIDTHS:
        first = _block(width, stride=1 if width == WIDTHS[0] else 2)
        layers.append(nn.Sequential(first, _block(width, stride=1)))
    if pretrained:
        layers.insert(0, Normalize(IMAGENET_MEAN, IMAGENET_STD))
    model = ResNet(nn.Sequential(*layers, nn.GlobalAvgPool2D()), nn.Dense(classes))
    model.build((32, 32, *input_shape[2:]))  # the weights are the same for any size of image
    model.input_shape = tuple(input_shape)
    if pretrained:
        _load_weights(model, pretrained, classes)
        height, width, channels = input_shape
        larger, crop = (height * 8 // 7, width * 8 // 7), CenterCrop((height, width))
        model.preprocessing = data.Preprocessing(
            larger, "L" if channels == 1 else "RGB", transform=crop
        )
    return model


def _conv_norm(filters: int, size: int, stride: int) -> list[nn.Module]:
    # BatchNorm subtracts the mean, so a bias would do nothing.
    conv = nn.Conv2D(filters, size, stride=stride, padding=size // 2, use_bias=False)
    return [conv, nn.BatchNorm()]


def _block(filters: int, stride: int) -> nn.Residual:
    main = nn.Sequential(*_conv_norm(filters, 3, stride), nn.ReLU(), *_conv_norm(filters, 3, 1))
    shortcut = None if stride == 1 else nn.Sequential(*_conv_norm(filters, 1, stride))
    return nn.Residual(main, shortcut, activation="relu")


def _load_weights(model: ResNet, source: Any, classes: int) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    own = isinstance(source, str | os.PathLike)
    path = source if own else data.download(WEIGHTS_URL, WEIGHTS_SHA256, WEIGHTS_NAME)
    try:
        _assign(model, load_file(Path(path).expanduser()), classes)
    except (SafetensorError, TypeError, ValueError) as error:
        advice = f"{error!s:.200}" if own else "delete it and try again"
        raise ValueError(f"{path} is not ResNet-18's weights: {advice}") from error


def _assign(model: ResNet, arrays: dict[str, Array], classes: int) -> None:
    layers = [layer for layer in model.modules() if hasattr(layer, "weight")]
    tensors = {
        f"{name}.{kind}": tensor
        for layer, name in zip(layers, _pytorch_names())
        for kind, tensor in layer.state().items()
    }
    outputs = len(arrays.get("fc.bias", ()))
    if outputs != classes:  # the head stays as it was drawn
        if outputs and classes == 1000:
            raise ValueError(f"its head has {outputs} classes, so pass classes={outputs}")
        del tensors["fc.weight"], tensors["fc.bias"]
    for name in tensors.keys() - arrays.keys():
        raise ValueError(f"it has no tensor {name!r}; a file that md.save wrote opens with md.load")
    for name in arrays.keys() - tensors.keys():  # a ResNet-34 has all of these names, and more
        if not (name.startswith("fc.") or name.endswith(".num_batches_tracked")):
            raise ValueError(f"it has a tensor {name!r} too many")
    for name, tensor in tensors.items():
        # PyTorch's weights are (out, in, height, width) and (out, in).
        tensor.assign(np.transpose(arrays[name], (2, 3, 1, 0) if tensor.ndim == 4 else None))


def _pytorch_names() -> Iterator[str]:
    """What the published file calls the layers that have weights, in our order."""
    yield from ("conv1", "bn1")
    for stage in range(1, 5):
        for block in range(2):
            parts = ["conv1", "bn1", "conv2", "bn2"]
            parts += ["downsample.0", "downsample.1"] * (stage > 1 and block == 0)
            yield from (f"layer{stage}.{block}.{part}" for part in parts)
    yield "fc"
