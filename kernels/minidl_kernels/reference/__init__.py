"""Plain NumPy: what each kernel means, and the oracle for the other back ends."""

import numpy as np

from minidl_kernels import noise
from minidl_kernels.interface import Array, Backend
from minidl_kernels.reference import convolution, normalization, pooling, resampling


class ReferenceBackend(Backend):
    """What `self.backend` is in an op, after `md.set_backend("reference")`.

    It inherits `map`, `sum`, `full` and the like, which are NumPy's under other names.
    """

    im2col = staticmethod(convolution.im2col)
    col2im = staticmethod(convolution.col2im)
    conv2d = staticmethod(convolution.conv2d)
    conv2d_input_grad = staticmethod(convolution.conv2d_input_grad)
    conv2d_weight_grad = staticmethod(convolution.conv2d_weight_grad)
    max_pool = staticmethod(pooling.max_pool)
    max_pool_grad = staticmethod(pooling.max_pool_grad)
    avg_pool = staticmethod(pooling.avg_pool)
    avg_pool_grad = staticmethod(pooling.avg_pool_grad)
    resample = staticmethod(resampling.resample)
    layer_norm = staticmethod(normalization.layer_norm)
    layer_norm_grads = staticmethod(normalization.layer_norm_grads)

    def matmul(self, a: Array, b: Array, bias: Array | None = None) -> Array:
        product: Array = a @ b if bias is None else a @ b + bias
        return product

    def dropout(self, x: Array, rate: float, key: Array) -> Array:
        index = np.arange(x.size, dtype=np.uint64)
        kept = noise.is_kept(index, key, np.uint64(noise.threshold(rate)))
        return np.asarray(x * kept.reshape(x.shape) * (1 / (1 - rate)))
