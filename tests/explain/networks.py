"""Small networks of each kind that the tools must handle."""

import numpy as np

import minidl as md
from minidl import nn


def picture(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def jumbled(model):
    """Give biases and statistics values too, so that leaving one out would show."""
    rng = np.random.default_rng(1)
    for tensor in model.state().values():
        if tensor.ndim == 1:
            tensor.assign(rng.uniform(0.1, 0.5, tensor.shape))
    return model


def plain(units=3, activation=None):
    layers = [nn.Conv2D(4, 3, activation="relu"), nn.MaxPool2D(2)]
    layers += [nn.Conv2D(5, 3, padding=1, activation="tanh"), nn.Flatten(), nn.Dropout(0.5)]
    head = nn.Dense(units, activation=activation)
    return jumbled(nn.Sequential(*layers, head, input_shape=(12, 14, 3)))


class ByHand(nn.Module):
    """Calls ops directly, changes tensors in place, and uses one layer twice."""

    def __init__(self):
        self.first, self.twice = nn.Conv2D(4, 3), nn.Conv2D(4, 3, padding=1)
        self.norm, self.out = nn.BatchNorm(), nn.Dense(3)

    def forward(self, x):
        x -= 0.5
        x = md.max_pool2d(md.relu(self.first(x)), 2)
        y = self.twice(md.relu(self.norm(self.twice(x))))
        y += x
        return self.out(md.relu(y).mean((1, 2)))


def by_hand():
    return jumbled(ByHand().build((12, 14, 3)))
