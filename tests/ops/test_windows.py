"""The conventions of convolution and pooling."""

import itertools

import numpy as np
import pytest

import minidl as md
from tests.arrays import assert_close, leaf, normal


def image(rows, device):
    return leaf(np.array(rows)[None, :, :, None], device)


def test_same_padding_puts_the_odd_pixel_at_the_end(device):
    w = np.arange(9).reshape(3, 3, 1, 1)
    assert md.conv2d(image(np.ones((2, 2)), device), w, padding="same", stride=2).item() == 8


def test_convolution_is_im2col_and_a_matrix_product(device):
    x, w = md.Tensor(normal(2, 6, 5, 3), device=device), normal(3, 3, 3, 4)
    y = md.conv2d(x, w)
    assert_close(y, (md.im2col(x, 3) @ w.reshape(-1, 4)).reshape(y.shape))


@pytest.mark.parametrize("place", list(itertools.product(range(2), repeat=2)))
@pytest.mark.parametrize("after_conv", [False, True])
def test_nan_passes_through_relu_and_max_pool(device, place, after_conv):
    values = normal(4, 4)
    values[place] = np.nan

    def source():
        x = image(values, device)
        return md.conv2d(x, np.ones((1, 1, 1, 1))) if after_conv else x

    pooled = values.reshape(2, 2, 2, 2).max((1, 3))
    assert_close(md.relu(source())[0, ..., 0], np.maximum(values, 0))
    assert_close(md.max_pool2d(source(), 2)[0, ..., 0], pooled)
    assert_close(md.max_pool2d(md.relu(source()), 2)[0, ..., 0], np.maximum(pooled, 0))


@pytest.mark.parametrize("value", [-1, -np.inf])
def test_max_pool_never_picks_its_padding(device, value):
    x = image(np.full((4, 4), value), device)
    y = md.max_pool2d(x, 3, padding=1)
    y.backward(np.ones(y.shape))
    assert (y.numpy() == value).all() and x.grad.numpy().sum() == y.size


def test_max_pool_rounds_down_and_gives_a_tie_to_the_first(device):
    x = image([[0, 7, 9], [7, 7, 9], [9, 9, 9]], device)
    y = md.max_pool2d(x, 2)
    y.backward()
    assert y.item() == 7
    assert_close(x.grad[0, ..., 0], [[0, 1, 0], [0, 0, 0], [0, 0, 0]])


def test_a_window_of_more_than_256_pixels_finds_its_winner(device):
    x = image(np.arange(17 * 17).reshape(17, 17), device)
    md.max_pool2d(x, 17).backward()
    assert x.grad.numpy()[0, 16, 16, 0] == x.grad.numpy().sum() == 1


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda x: md.max_pool2d(x, 2, padding=2), r"2x2 window.*\(1, 2, 2, 1\)"),
        (lambda x: md.conv2d(x, normal(3, 3, 1, 1)), r"3x3 does not fit.*\(1, 2, 2, 1\)"),
        (lambda x: md.conv2d(x, normal(1, 1, 3, 1)), r"3 input channels.*\(1, 2, 2, 1\)$"),
        (lambda x: md.conv2d(x, normal(1, 1, 1, 2), [0]), r"bias of shape \(2,\), got \(1,\)"),
        (lambda x: md.conv2d(x, normal(1, 1, 1, 3), groups=2), "3 filters .* 2 groups"),
        (lambda x: md.conv2d(x[0], normal(1, 1, 1, 1)), "missing axis"),
        (lambda x: md.conv2d(normal(2, 3, 8, 8), normal(3, 3, 3, 4)), "NCHW"),
        (lambda x: md.max_pool2d(normal(2, 1, 8, 8), 2), "NCHW"),
        (lambda x: md.avg_pool2d(x, 2, padding="full"), "'full'"),
        (lambda x: md.avg_pool2d(x, 2, stride=0), "stride"),
        (lambda x: md.col2im(normal(2, 4), x.shape, 2), r"\(1, 4\), got \(2, 4\)"),
    ],
)
def test_errors_name_the_cause(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt(md.Tensor(normal(1, 2, 2, 1)))
