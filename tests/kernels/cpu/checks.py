"""Each kernel beside the reference. Run as a module, it sweeps ragged sizes at one vector width."""

import sys

import numpy as np

from minidl.ops.activations import ReLU, Sigmoid
from minidl_kernels import Activation, ConvBlock, Window, get_backend
from tests.kernels.cpu.guards import guarding

REFERENCE = get_backend("reference")


def agree(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def wide(*arrays):
    return [array.astype(np.float64) for array in arrays]


def check_convolution(draw, algorithm, x_shape, filters, window, groups=1):
    x, w = draw(*x_shape), draw(*window.size, x_shape[3] // groups, filters)
    bias, grad, geometry = (
        draw(filters),
        draw(*window.output_shape(x_shape, filters)),
        (window, groups),
    )
    agree(algorithm.forward(x, w, bias, *geometry), REFERENCE.conv2d(*wide(x, w, bias), *geometry))
    dx = REFERENCE.conv2d_input_grad(*wide(grad, w), x_shape, *geometry)
    agree(algorithm.input_grad(grad, w, x_shape, *geometry), dx)
    dw = REFERENCE.conv2d_weight_grad(*wide(grad, x), *geometry)
    agree(algorithm.weight_grad(grad, x, *geometry), dw)


def check_block(draw, algorithm, x_shape, filters, window, pool, groups=1):
    x, w, bias = draw(*x_shape), draw(*window.size, x_shape[3] // groups, filters), draw(filters)
    y, winners = algorithm.conv_block(x, w, bias, window, groups, True, pool)
    plain = REFERENCE.conv2d(*wide(x, w, bias), window, groups)
    largest = REFERENCE.max_pool(plain, pool)[0]
    assert np.linalg.norm(y - np.maximum(largest, 0)) <= 1e-5 * np.linalg.norm(largest)
    # Rounding may flip a near-tie, so ask only that the winners hold the largest values.
    picked = REFERENCE.max_pool_grad(np.ones(y.shape), winners, plain.shape, pool) * plain
    assert abs(picked.sum() - largest.sum()) <= 1e-5 * abs(largest).sum()


def gated_sum(y, row, other, number):
    return Sigmoid.forward(y * row + other) * number + y


def check_epilogue(draw, algorithm, x_shape, filters, window, groups=1):
    from minidl_kernels.cpu.products.epilogue import epilogue_for

    x, w, bias = draw(*x_shape), draw(*window.size, x_shape[3] // groups, filters), draw(filters)
    plain = REFERENCE.conv2d(*wide(x, w, bias), window, groups)
    operands = draw(filters), draw(*plain.shape)
    epilogue = epilogue_for(gated_sum, [*operands, 3.0], plain.shape, x.dtype)
    y, _ = algorithm.conv_block(x, w, bias, window, groups, False, None, epilogue)
    agree(y, gated_sum(plain, *wide(*operands), 3.0))


def check_sparse(draw, x_shape, filters, window, pool, input_grad):
    from minidl_kernels.cpu.products import sparse_backward

    x, w = draw(*x_shape), draw(*window.size, x_shape[3], filters)
    y, winners = get_backend("cpu").max_pool(REFERENCE.conv2d(x, w, None, window, 1), pool)
    grad, block = (
        draw(*y.shape),
        ConvBlock(window, 1, Activation("relu", ReLU.forward, ReLU.backward), pool),
    )
    grad += 1  # or a lone bias gradient may cancel to almost 0, where no relative error is small
    expected = REFERENCE.conv_block_grads(*wide(grad, y), winners, *wide(x, w), block, [True] * 3)
    actual = sparse_backward.backward(grad, y, winners, x, w, window, pool, input_grad)
    for a, b in list(zip(actual, expected))[not input_grad :]:
        agree(a, b)


def check_pooling(draw, x_shape, window):
    cpu, x, grad = (
        get_backend("cpu"),
        draw(*x_shape),
        draw(*window.output_shape(x_shape, x_shape[3])),
    )
    y, winners = cpu.max_pool(x, window)
    for a, b in zip((y, winners), REFERENCE.max_pool(x, window)):
        np.testing.assert_array_equal(a, b, strict=True)
    dx = REFERENCE.max_pool_grad(grad, winners, x_shape, window)
    agree(cpu.max_pool_grad(grad, winners, x_shape, window), dx)
    agree(cpu.avg_pool(x, window), REFERENCE.avg_pool(*wide(x), window))
    agree(cpu.avg_pool_grad(grad, x_shape, window), REFERENCE.avg_pool_grad(grad, x_shape, window))


def check_products(draw, rows, depth, columns):
    from minidl_kernels.cpu.products import dense

    for a in draw(rows, depth), draw(depth, rows).T:
        for b in draw(depth, columns), draw(columns, depth).T:
            bias, expected = draw(columns), np.matmul(*wide(a, b))
            agree(dense.matmul(a, b), expected)
            agree(dense.tiled(a, b, bias), expected + bias)
            agree(dense.skinny(a[:2], b), expected[:2])
            agree(dense.skinny(a[:2], b, bias), expected[:2] + bias)


def mixed(x, row, column, number):
    return (
        np.tanh(x) * row
        + Sigmoid.forward(x * number) / np.sqrt(abs(column) + 1)
        + np.log(x * x + 1)
    )


def check_softmax(draw, shape, axis):
    from minidl_kernels.cpu.elementwise import softmax

    x, grad = draw(*shape), draw(*shape)
    x -= 200  # far below the zeros in a vector's unused lanes
    for log in False, True:
        y = softmax.forward(x, axis, log)
        agree(y, REFERENCE.softmax(*wide(x), axis, log))
        expected = REFERENCE.softmax_grad(*wide(grad, y), axis, log)
        error = softmax.backward(grad, y, axis, log) - expected
        assert np.linalg.norm(error) <= 1e-5 * np.linalg.norm(grad)


def check_formulas(draw, rows, columns):
    cpu, x = get_backend("cpu"), draw(rows, columns)
    operands = x, draw(columns), draw(rows, 1)
    agree(cpu.map(mixed, *operands, 3.0), mixed(*wide(*operands), 3.0))
    for a, b in zip(cpu.moments(x + 3), REFERENCE.moments(*wide(x + 3))):
        agree(a, b)
    for axes in (0,), (1,), (0, 1):
        agree(cpu.sum(abs(x), axes), REFERENCE.sum(*wide(abs(x)), axes))
    np.testing.assert_array_equal(cpu.max(x, (1,)), x.max(1, keepdims=True))
    key = np.uint64([2**62 + 1])
    np.testing.assert_array_equal(cpu.dropout(x, 0.3, key), REFERENCE.dropout(x, 0.3, key))


def sweep():
    from minidl_kernels.cpu.products import depthwise, implicit_im2col, winograd

    same, pool = Window((3, 3), before=(1, 1), after=(1, 1)), Window((2, 2), (2, 2))
    for side in "start", "end":
        with guarding(side) as draw:
            for channels, filters in (17, 19), (33, 40), (16, 64), (70, 117):
                shape = (3, 11, 14, channels)
                for algorithm in implicit_im2col, winograd:
                    check_convolution(draw, algorithm, shape, filters, same)
                    check_block(draw, algorithm, shape, filters, same, pool)
                    check_epilogue(draw, algorithm, shape, filters, same)
                check_convolution(
                    draw, depthwise, shape, channels, same._replace(stride=(2, 1)), channels
                )
                check_sparse(draw, shape, filters, same, pool, input_grad=True)
                check_sparse(draw, (2, 12, 12, 1), filters, Window((3, 3)), pool, input_grad=False)
                check_pooling(draw, shape, same._replace(stride=(2, 2)))
                check_products(draw, 2 * channels, 301, filters)
                check_formulas(draw, 601, filters)
                for shape in (9, 2 * filters), (67, channels % 7 + 2), (3, 7, channels):
                    check_softmax(draw, shape, 1)


if __name__ == "__main__":
    from minidl_kernels.cpu.jit import target

    if sys.argv[1:]:  # another CPU's vectors, which LLVM builds out of this one's
        target.VECTOR_BYTES, target.TILE_VECTORS = map(int, sys.argv[1:])
    sweep()
    print(target.VECTOR_BYTES, target.TILE_VECTORS)
