"""Layers that give their input mean 0 and variance 1, and then a learnt scale and shift."""

import numpy as np

from minidl.checks import check_int
from minidl.core.tensor import Tensor, as_tensor
from minidl.errors import ShapeError
from minidl.nn.built_in import built_in
from minidl.nn.weighted import Weighted, last_axis
from minidl.ops.batch_norm import batch_norm, check_eps, check_settings
from minidl.ops.layer_norm import group_norm, layer_norm
from minidl_kernels import Shape

__all__ = ["BatchNorm", "GroupNorm", "LayerNorm"]


class Norm(Weighted):
    init = staticmethod(lambda shape, _: np.ones(shape))
    groups = 1

    def build_for(self, x: Tensor) -> None:
        x = as_tensor(x)
        if last_axis(x) % self.groups:
            raise ShapeError(f"{x.shape[-1]} channels do not divide into {self.groups} groups")
        self.create(x.shape[-1], x.device)

    def weight_shape(self, inputs: int) -> Shape:
        return (inputs,)

    def multiply_adds(self, output_shape: Shape) -> int:
        return 0  # published counts leave it out


@built_in
class BatchNorm(Norm):
    """Normalises each channel: by the batch in training, by running averages otherwise."""

    buffers = {"running_mean": 0, "running_var": 1}

    def __init__(self, *, momentum: float = 0.1, eps: float = 1e-5) -> None:
        check_settings(momentum, eps)
        self.momentum, self.eps = momentum, eps

    def forward(self, x: Tensor) -> Tensor:
        if not self.built:
            self.build_for(x)
        state = self.weight, self.bias, self.running_mean, self.running_var
        training = self.training and not self.frozen
        return batch_norm(x, *state, training=training, momentum=self.momentum, eps=self.eps)


@built_in
class LayerNorm(Norm):
    """Normalises over the last axis: for images, over each pixel's channels."""

    def __init__(self, *, eps: float = 1e-5) -> None:
        self.eps = check_eps(eps)

    def forward(self, x: Tensor) -> Tensor:
        if not self.built:
            self.build_for(x)
        return layer_norm(x, self.weight, self.bias, eps=self.eps)


@built_in
class GroupNorm(Norm):
    """Normalises each example by `groups` runs of channels. A group a channel is instance norm."""

    def __init__(self, groups: int, *, eps: float = 1e-5) -> None:
        self.groups, self.eps = check_int(groups, "groups"), check_eps(eps)

    def forward(self, x: Tensor) -> Tensor:
        if not self.built:
            self.build_for(x)
        return group_norm(x, self.weight, self.bias, groups=self.groups, eps=self.eps)
