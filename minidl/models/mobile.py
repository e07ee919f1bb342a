"""MobileNetV2 and EfficientNet-B0: a tenth of ResNet-50's work, by depthwise convolutions."""

from collections.abc import Sequence
from typing import NamedTuple

from minidl import nn
from minidl.files import FilePath
from minidl.models.blocks import he_conv_norm, inverted_residual
from minidl.models.classifier import Classifier
from minidl.models.pretrained import with_weights
from minidl.models.registry import ready_made


class Stage(NamedTuple):
    """A row of the papers' tables."""

    expansion: int
    width: int
    blocks: int
    stride: int  # of the first block
    size: int = 3  # of the depthwise filters


MOBILENET_V2 = [
    Stage(1, 16, 1, 1),
    Stage(6, 24, 2, 2),
    Stage(6, 32, 3, 2),
    Stage(6, 64, 4, 2),
    Stage(6, 96, 3, 1),
    Stage(6, 160, 3, 2),
    Stage(6, 320, 1, 1),
]
EFFICIENTNET_B0 = [
    Stage(1, 16, 1, 1),
    Stage(6, 24, 2, 2),
    Stage(6, 40, 2, 2, size=5),
    Stage(6, 80, 3, 2),
    Stage(6, 112, 3, 1, size=5),
    Stage(6, 192, 4, 2, size=5),
    Stage(6, 320, 1, 1),
]


@ready_made(photo_size=224)
def mobilenet_v2(
    classes: int = 1000,
    *,
    pretrained: bool | FilePath = False,
    input_shape: Sequence[int] = (224, 224, 3),
) -> Classifier:
    """Inverted residual blocks (Sandler and others, 2018).

    The arguments are those of `resnet18`.
    """
    model = Classifier(_backbone(MOBILENET_V2, nn.ReLU6, squeeze=False), nn.Dense(classes))
    return with_weights(model, "mobilenet_v2", pretrained, input_shape)


@ready_made(photo_size=224)
def efficientnet_b0(
    classes: int = 1000,
    *,
    pretrained: bool | FilePath = False,
    input_shape: Sequence[int] = (224, 224, 3),
) -> Classifier:
    """MobileNetV2's blocks with SiLU and squeeze-and-excitation (Tan and Le, 2019).

    The arguments are those of `resnet18`.
    """
    model = Classifier(_backbone(EFFICIENTNET_B0, nn.SiLU, squeeze=True), nn.Dense(classes))
    return with_weights(model, "efficientnet_b0", pretrained, input_shape)


def _backbone(stages: list[Stage], activation: type[nn.Module], squeeze: bool) -> nn.Sequential:
    inputs = 32
    layers = [*he_conv_norm(inputs, 3, stride=2), activation()]
    for stage in stages:
        blocks = []
        for stride in [stage.stride] + [1] * (stage.blocks - 1):
            block = inverted_residual(
                inputs,
                stage.width,
                expansion=stage.expansion,
                size=stage.size,
                stride=stride,
                activation=activation,
                squeeze_to=inputs // 4 if squeeze else None,
            )
            blocks.append(block)
            inputs = stage.width
        layers.append(nn.Sequential(*blocks))
    return nn.Sequential(*layers, *he_conv_norm(1280, 1), activation(), nn.GlobalAvgPool2D())
