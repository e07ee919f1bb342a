"""U-Net (Ronneberger, Fischer and Brox, 2015), which gives each pixel a class."""

from collections.abc import Sequence

from minidl import nn


def unet(
    classes: int = 2,
    *,
    input_shape: Sequence[int] = (64, 64, 3),
    widths: Sequence[int] = (16, 32, 64),
) -> nn.Sequential:
    """Logits for each pixel. There is a level for each of `widths`, half the size of the last."""
    if len(input_shape) != 3 or not widths:
        raise ValueError(
            f"expected (height, width, channels) and some widths, got {input_shape} and {widths}"
        )
    multiple = 2 ** (len(widths) - 1)
    if input_shape[0] % multiple or input_shape[1] % multiple:
        raise ValueError(
            f"{len(widths)} levels need sides that divide by {multiple}, not {input_shape[:2]}"
        )
    return nn.Sequential(*_level(*widths), nn.Conv2D(classes, 1), input_shape=input_shape)


def _level(width: int, *deeper: int) -> list[nn.Module]:
    """Deeper levels see more of the picture, and the skip connection keeps the detail."""
    if not deeper:
        return _convolutions(width)
    down_and_up = nn.Sequential(
        nn.MaxPool2D(2), *_level(*deeper), nn.ConvTranspose2D(width, 2, stride=2)
    )
    return [
        *_convolutions(width),
        nn.Concatenate(nn.Identity(), down_and_up),
        *_convolutions(width),
    ]


def _convolutions(width: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for _ in range(2):
        layers += [nn.Conv2D(width, 3, padding="same", use_bias=False), nn.BatchNorm(), nn.ReLU()]
    return layers
