"""Small networks and data."""

import numpy as np

import minidl as md
from minidl import nn


def blobs(count=30, classes=3, seed=0):
    """6x6 images, in which a bright row gives the class."""
    y = np.arange(count) % classes
    x = np.random.default_rng(seed).random((count, 6, 6, 1), np.float32) / 2
    x[np.arange(count), 2 * y] += 0.5
    return x, y


def convnet(outputs=3, activation=None, seed=0):
    md.seed(seed)
    return nn.Sequential(
        nn.Conv2D(4, 3, activation="relu"),
        nn.MaxPool2D(2),
        nn.BatchNorm(),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Dense(outputs, activation=activation),
        input_shape=(6, 6, 1),
    )


def passthrough(width, activation=None):
    """A layer whose outputs, before the activation, are its inputs."""
    layer = nn.Dense(width, activation=activation, init=lambda shape, _: np.eye(width))
    return nn.Sequential(layer, input_shape=(width,))


def weights(model):
    return {name: tensor.numpy() for name, tensor in model.state().items()}


def assert_same(a, b):
    assert a.keys() == b.keys()
    for name in a:
        np.testing.assert_array_equal(a[name], b[name], err_msg=name)
