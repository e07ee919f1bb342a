"""ResNet-18 (He, Zhang, Ren and Sun, 2015), and its ImageNet weights."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from minidl import data, nn
from minidl.data.transforms import IMAGENET_MEAN, IMAGENET_STD, CenterCrop
from minidl.models.normalize import Normalize, set_preprocessing
from minidl.tensor import Tensor

# Trained by Ross Wightman for timm, and published under the Apache 2.0 licence.
WEIGHTS_URL = "https://huggingface.co/timm/resnet18.a1_in1k/resolve/main/model.safetensors"
WEIGHTS_SHA256 = "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"
WEIGHTS_NAME = "resnet18.a1_in1k.safetensors"
WIDTHS = (64, 128, 256, 512)


class ResNet(nn.Module):
    """A `backbone` that turns an image into features, and a `head` that scores the classes."""

    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        self.backbone, self.head = backbone, head

    def forward(self, x: Tensor) -> Any:
        return self.head(self.backbone(x))

    def replace_head(self, classes: int) -> Self:
        """Start again with an untrained head for this many classes."""
        self.head = nn.Dense(classes).to(self.device).train(self.training).build(WIDTHS[-1:])
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "preprocessing":  # the backbone has to know, so as not to normalise twice
            set_preprocessing(self, value)
        if name == "head":
            self.classes = None  # they were the old head's
        super().__setattr__(name, value)


def resnet18(
    classes: int = 1000, *, pretrained: bool = False, input_shape: Sequence[int] = (224, 224, 3)
) -> ResNet:
    """With `pretrained`, it has ImageNet's weights, and a new head unless there are 1000 classes.

    It then takes pixels in 0..1, and normalises them itself.
    """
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
        _load_imagenet(model, with_head=classes == 1000)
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


def _load_imagenet(model: ResNet, with_head: bool) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    path = data.download(WEIGHTS_URL, WEIGHTS_SHA256, WEIGHTS_NAME)
    layers = [layer for layer in model.modules() if hasattr(layer, "weight")]
    try:
        arrays = load_file(path)
        for layer, name in zip(layers if with_head else layers[:-1], _pytorch_names()):
            for kind, tensor in layer.state().items():
                array = arrays[f"{name}.{kind}"]
                # PyTorch's weights are (out, in, height, width) and (out, in).
                tensor.assign(np.transpose(array, (2, 3, 1, 0) if array.ndim == 4 else None))
    except (SafetensorError, KeyError, ValueError) as error:
        raise ValueError(f"{path} is not ResNet-18's weights: delete it and try again") from error


def _pytorch_names() -> Iterator[str]:
    """What the published file calls the layers that have weights, in our order."""
    yield from ("conv1", "bn1")
    for stage in range(1, 5):
        for block in range(2):
            parts = ["conv1", "bn1", "conv2", "bn2"]
            parts += ["downsample.0", "downsample.1"] * (stage > 1 and block == 0)
            yield from (f"layer{stage}.{block}.{part}" for part in parts)
    yield "fc"
