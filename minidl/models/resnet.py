"""ResNet (He, Zhang, Ren and Sun, 2015): each block learns what to add to its input."""

from collections.abc import Callable, Sequence

from minidl import nn
from minidl.files import FilePath
from minidl.models.blocks import conv_norm, starting_at_zero
from minidl.models.classifier import Classifier
from minidl.models.pretrained import with_weights
from minidl.models.registry import ready_made
from minidl.nn.built_in import built_in

Block = Callable[[int, int, int], nn.Module]  # (input channels, output channels, stride)


@built_in
class ResNet(Classifier):
    """The `Classifier` that `resnet18` and `resnet50` give."""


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
    backbone = _backbone(_basic, widths=(64, 128, 256, 512), depths=(2, 2, 2, 2))
    return with_weights(ResNet(backbone, nn.Dense(classes)), "resnet18", pretrained, input_shape)


@ready_made(photo_size=224)
def resnet50(
    classes: int = 1000,
    *,
    pretrained: bool | FilePath = False,
    input_shape: Sequence[int] = (224, 224, 3),
) -> ResNet:
    """A deeper ResNet, of bottleneck blocks. The arguments are those of `resnet18`."""
    backbone = _backbone(_bottleneck, widths=(256, 512, 1024, 2048), depths=(3, 4, 6, 3))
    return with_weights(ResNet(backbone, nn.Dense(classes)), "resnet50", pretrained, input_shape)


def _backbone(block: Block, widths: Sequence[int], depths: Sequence[int]) -> nn.Sequential:
    """Four stages of blocks. Each but the first starts by halving the height and the width."""
    layers = [*conv_norm(64, 7, stride=2), nn.ReLU(), nn.MaxPool2D(3, stride=2, padding=1)]
    for inputs, width, depth, stride in zip((64, *widths), widths, depths, (1, 2, 2, 2)):
        rest = [block(width, width, 1) for _ in range(depth - 1)]
        layers.append(nn.Sequential(block(inputs, width, stride), *rest))
    return nn.Sequential(*layers, nn.GlobalAvgPool2D())


def _basic(inputs: int, outputs: int, stride: int) -> nn.Module:
    main = nn.Sequential(*conv_norm(outputs, 3, stride), nn.ReLU(), *conv_norm(outputs, 3))
    return nn.Residual(main, _shortcut(inputs, outputs, stride), activation="relu")


def _bottleneck(inputs: int, outputs: int, stride: int) -> nn.Module:
    """The costly 3x3 convolution sees a quarter of the channels. It has the stride, as in v1.5."""
    narrow = outputs // 4
    main = nn.Sequential(
        *(*conv_norm(narrow, 1), nn.ReLU()),
        *(*conv_norm(narrow, 3, stride), nn.ReLU()),
        *conv_norm(outputs, 1),
    )
    return nn.Residual(
        starting_at_zero(main), _shortcut(inputs, outputs, stride), activation="relu"
    )


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module | None:
    """The input as it is, unless it needs another shape to be added."""
    same_shape = stride == 1 and inputs == outputs
    return None if same_shape else nn.Sequential(*conv_norm(outputs, 1, stride))
