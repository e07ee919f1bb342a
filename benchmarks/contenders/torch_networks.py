"""A described network as PyTorch modules."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.networks import (
    Bypass,
    Conv,
    ConvTranspose,
    Dense,
    Dropout,
    Gate,
    GroupNorm,
    Layers,
    Pool,
    ReflectPad,
    Residual,
    Upsample,
    output_shape,
)

ACTIVATIONS = {
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "leaky_relu": nn.LeakyReLU,
    "relu6": nn.ReLU6,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "hard_sigmoid": nn.Hardsigmoid,
    "hard_swish": nn.Hardswish,
}


class Block(nn.Module):
    def __init__(self, main: nn.Module, shortcut: nn.Module, inplace: bool) -> None:
        super().__init__()
        self.main, self.shortcut, self.inplace = main, shortcut, inplace

    def forward(self, x: Tensor) -> Tensor:
        if self.inplace:
            return self.main(x).add_(self.shortcut(x)).relu_()
        return torch.relu(self.main(x) + self.shortcut(x))


class Sum(nn.Module):
    def __init__(self, main: nn.Module, inplace: bool) -> None:
        super().__init__()
        self.main, self.inplace = main, inplace

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x).add_(x) if self.inplace else self.main(x) + x


class SqueezeExcitation(nn.Module):
    def __init__(self, gate: nn.Module) -> None:
        super().__init__()
        self.gate = gate

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(F.adaptive_avg_pool2d(x, 1).flatten(1))[:, :, None, None]


class Flatten(nn.Module):
    """In minidl's order, which for a channels-last tensor moves nothing."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


class ChannelNorm(nn.LayerNorm):
    """Over each pixel's channels, which for a channels-last tensor moves nothing."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def sequential(layers: Layers, shape: tuple[int, ...], tuned: bool) -> nn.Sequential:
    modules: list[nn.Module] = []
    for layer in layers:
        match layer:
            case Conv(filters, size, stride, padding, dilation, groups, bias):
                options = stride, padding, dilation, groups, bias
                modules.append(nn.Conv2d(shape[-1], filters, size, *options))
            case Pool(kind, size, stride, padding):
                pool = nn.MaxPool2d if kind == "max" else nn.AvgPool2d
                modules.append(pool(size, stride, padding))
            case Dense(units):
                modules.append(nn.Linear(shape[-1], units))
            case Dropout(rate):
                modules.append(nn.Dropout(rate))
            case Residual(main, shortcut):
                branches = sequential(main, shape, tuned), sequential(shortcut, shape, tuned)
                modules.append(Block(*branches, inplace=tuned))
            case Bypass(main):
                modules.append(Sum(sequential(main, shape, tuned), inplace=tuned))
            case Gate(inner):
                modules.append(SqueezeExcitation(sequential(inner, shape[-1:], tuned)))
            case "batch_norm":
                modules.append(nn.BatchNorm2d(shape[-1]))
            case "relu":
                modules.append(nn.ReLU(inplace=tuned))
            case "global_pool":
                modules += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
            case "global_max_pool":
                modules += [nn.AdaptiveMaxPool2d(1), nn.Flatten()]
            case ConvTranspose(filters, size, stride, padding):
                modules.append(nn.ConvTranspose2d(shape[-1], filters, size, stride, padding))
            case Upsample(scale, mode):
                modules.append(nn.Upsample(scale_factor=scale, mode=mode))
            case ReflectPad(width):
                modules.append(nn.ReflectionPad2d(width))
            case GroupNorm(groups):
                modules.append(nn.GroupNorm(groups, shape[-1]))
            case "layer_norm":
                modules.append(ChannelNorm(shape[-1]))
            case str():
                modules.append(Flatten() if layer == "flatten" else ACTIVATIONS[layer]())
        shape = output_shape((layer,), shape)
    return nn.Sequential(*modules)
