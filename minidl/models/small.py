"""Networks for small images."""

from collections.abc import Sequence

from minidl import nn
from minidl.models.registry import ready_made


@ready_made(photo_size=32)
def lenet(classes: int = 10, *, input_shape: Sequence[int] = (28, 28, 1)) -> nn.Sequential:
    """LeNet at the sizes of the Caffe and MXNet examples, with tanh. Images need 16x16 pixels."""
    return nn.Sequential(
        nn.Conv2D(20, 5, activation="tanh"),
        nn.MaxPool2D(2),
        nn.Conv2D(50, 5, activation="tanh"),
        nn.MaxPool2D(2),
        nn.Flatten(),
        nn.Dense(500, activation="tanh"),
        nn.Dense(classes),
        input_shape=input_shape,
    )


@ready_made(photo_size=64)
def small_cnn(classes: int = 10, *, input_shape: Sequence[int] = (28, 28, 1)) -> nn.Sequential:
    """A quick learner for images of any size. Each stage halves them, down to 7 pixels a side."""
    if len(input_shape) != 3:
        raise ValueError(f"input_shape must be (height, width, channels), not {input_shape}")
    layers: list[nn.Module] = []
    filters, side = 32, min(input_shape[:2])
    while not layers or side > 7:
        layers.append(nn.Conv2D(filters, 3, padding="same", activation="relu", init="he_uniform"))
        if side > 3:
            layers.append(nn.MaxPool2D(2))
        filters, side = min(2 * filters, 128), side // 2
    return nn.Sequential(
        *layers,
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Dense(128, activation="relu"),
        nn.Dropout(0.25),
        nn.Dense(classes),
        input_shape=input_shape,
    )
