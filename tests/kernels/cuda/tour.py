"""One call of every CUDA kernel, checked against the reference."""

import numpy as np

from minidl import optim
from minidl.ops.activations import Tanh
from minidl_kernels import Activation, ConvBlock, SparseMatrix, Update, Window, get_backend
from minidl_kernels.special import erfc
from minidl_kernels.tracing import rounded
from tests.arrays import assert_close, normal

TANH = Activation("tanh", Tanh.forward, Tanh.backward)
WINDOW = Window((3, 2), stride=(2, 1), dilation=(1, 2), before=(1, 0), after=(1, 1))
POOL = Window((3, 2), stride=(2, 2), before=(1, 0), after=(1, 1))


def every_function(a, b):
    return (
        *(a + b, a - b, a * b, a / b, -a, np.maximum(a, b), np.minimum(a, b)),
        *(abs(a), np.sign(a), np.sqrt(a), np.exp(a), np.log(a), np.tanh(a), erfc(a)),
        *(np.where(test, 2.0, -np.inf) for test in (a < b, a <= b, a > b, a >= b, a == b, a != b)),
        np.where((a < 1) & (b < 1) | ~(a < b), np.inf, np.nan),
        rounded(a * b) + a,
    )


def assert_agrees(backend, method, *arguments):
    moved = [backend.upload(x, x.dtype) if isinstance(x, np.ndarray) else x for x in arguments]
    ours = getattr(backend, method)(*moved)
    expected = getattr(get_backend("reference"), method)(*arguments)
    several = isinstance(expected, tuple | list)
    for actual, wanted in zip(ours, expected, strict=True) if several else [(ours, expected)]:
        assert actual.dtype == wanted.dtype
        assert_close(backend.download(actual), wanted, 1e-12 if wanted.dtype == "d" else 1e-5)
    return expected


def tour(backend, dtype):
    def values(*shape):
        return normal(*shape).astype(dtype)

    x, w, bias = values(3, 7, 6, 4), values(3, 2, 2, 6), values(6)
    columns = assert_agrees(backend, "im2col", x, WINDOW)
    assert_agrees(backend, "col2im", columns, x.shape, WINDOW)
    means = assert_agrees(backend, "avg_pool", x, POOL)
    assert_agrees(backend, "avg_pool_grad", means, x.shape, POOL)
    block = ConvBlock(WINDOW, 2, TANH, POOL)
    y, winners = assert_agrees(backend, "conv_block", x, w / 4, bias, block)
    assert_agrees(
        backend, "conv_block_grads", values(*y.shape), y, winners, x, w, block, [True] * 3
    )
    alone = ConvBlock(WINDOW, 4, TANH, None)
    y, _ = get_backend("reference").conv_block(x, w := values(3, 2, 1, 4) / 4, bias[:4], alone)
    assert_agrees(backend, "conv2d", x, w, bias[:4], WINDOW, 4)
    assert_agrees(backend, "conv_block_grads", y, y, None, x, w, alone, [True] * 3)
    assert_agrees(backend, "matmul", values(50, 3), values(3, 6), bias)
    assert_agrees(backend, "matmul", values(3, 700), values(700, 8), values(8))
    assert_agrees(backend, "map", np.subtract, x, values(4))
    assert_agrees(backend, "map", np.subtract, x, values(3, 1, 1, 4))
    assert_agrees(backend, "moments", x)
    _, statistics = assert_agrees(backend, "layer_norm", rows := values(90, 6), bias, bias, 1e-5)
    assert_agrees(backend, "layer_norm_grads", rows[::-1], rows, statistics, bias)
    mix = SparseMatrix((6, 7), [0, 0, 2, 5], [1, 6, 2, 0], [0.5, 2, 1, -1])
    assert_agrees(backend, "resample", x, mix, mix.T)
    assert_agrees(backend, "log_softmax", values(300, 5))
    assert_agrees(backend, "dropout", x, 0.3, np.uint64([2**63 + 5]))
    assert_agrees(backend, "index_grad", x, (2, 7, 6, 4), (np.array([1, 0, 1]),))

    settings, results = np.array([[0.1, 0.01, 0.1, 0.001, 30.0, 1e-8]]), []
    for each in backend, get_backend("reference"):
        weight, grad, *state = (each.upload(a, dtype) for a in (x, x + 1, x / 2, x * x))
        each.update_all(optim.Adam.rule, [Update(weight, grad, state)], each.upload(settings, "d"))
        results.append([each.download(array) for array in (weight, *state)])
    assert_close(*results)
