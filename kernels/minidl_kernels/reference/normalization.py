"""Layer normalisation: each row of a matrix, by its own mean and standard deviation."""

import numpy as np

from minidl_kernels.interface import Array


@np.errstate(all="ignore")
def layer_norm(x: Array, weight: Array, bias: Array, eps: float) -> tuple[Array, Array]:
    """The result, and for the backward pass each row's mean and 1 / standard deviation."""
    mean, scale = x.mean(1, keepdims=True), 1 / np.sqrt(x.var(1, keepdims=True) + eps)
    return (x - mean) * scale * weight + bias, np.stack([mean, scale])


@np.errstate(all="ignore")
def layer_norm_grads(
    grad: Array, x: Array, statistics: Array, weight: Array
) -> tuple[Array, Array, Array]:
    """Those of x, the weight and the bias."""
    mean, scale = statistics
    z, dz = (x - mean) * scale, grad * weight
    # x also moved its row's mean and variance: the last two terms are their effects.
    dx = scale * (dz - dz.mean(1, keepdims=True) - z * (dz * z).mean(1, keepdims=True))
    weight_grad, bias_grad = (
        terms.sum(0, np.float64).astype(x.dtype) for terms in (grad * z, grad)
    )
    return dx, weight_grad, bias_grad
