import base64
import json
import re
import zlib

import numpy as np
import pytest

import minidl as md
from minidl import explain, nn


def on_page(model, x, folder):
    """The likeliest class's heat map, as the page holds it."""
    html = explain.write_page(model, x, folder / "page.html").read_text("utf-8")
    heat = json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', html, re.DOTALL)[1])
    heat = heat["classes"][0]["heat"]
    values = np.frombuffer(zlib.decompress(base64.b64decode(heat["packed"])), np.int8)
    return values.reshape(heat["shape"])


def centre(heat):
    heat = np.asarray(heat, float)
    return (np.indices(heat.shape) * heat).sum((1, 2)) / heat.sum()


def passing(size, **options):
    """A convolution that only passes its centre on."""
    kernel = np.zeros((size, size, 1, 1))
    kernel[size // 2, size // 2] = 1
    return nn.Conv2D(1, size, init=lambda *_: kernel, **options)


class Does(nn.Module):
    def __init__(self, function):
        self.forward = function


def summing(*layers, shape=(28, 28, 1)):
    head = nn.Dense(2, init=lambda shape, _: np.full(shape, [1, -1]))
    return nn.Sequential(*layers, nn.Flatten(), head, input_shape=shape)


@pytest.mark.parametrize("helps", [np.s_[:, :4], np.s_[4:]], ids=["left", "bottom"])
def test_a_channel_that_helps_on_one_side_and_hurts_on_the_other(helps):
    model, signs = summing(passing(1), shape=(8, 8, 1)), -np.ones((8, 8))
    signs[helps] = 1
    model[2].weight.assign(signs.reshape(-1, 1) * [1, -1])
    x = np.ones((8, 8, 1))
    np.testing.assert_array_equal(explain.grad_cam(model, x, 0).values, signs > 0)
    assert not explain.grad_cam(model, x, 0, by_position=False).values.any()


GEOMETRIES = {
    "LeNet": lambda: [passing(5), nn.MaxPool2D(2), passing(5), nn.MaxPool2D(2)],
    "padded": lambda: [passing(3, padding=1), nn.AvgPool2D(2), passing(3, padding=1)],
    "strided": lambda: [passing(7, padding=3, stride=2), passing(3, padding="same")],
    "dilated": lambda: [passing(3, dilation=3, padding=((5, 0), (0, 2)))],
    "cropped": lambda: [Does(lambda x: md.pad(x[:, 4:, :20], [(0, 0), (0, 9), (6, 0), (0, 0)]))],
    "turned": lambda: [passing(3), Does(lambda x: x.transpose(0, 2, 1, 3)[:, ::-1]), passing(3)],
    "gated": lambda: [passing(5), Does(lambda x: md.sigmoid(x.mean((1, 2), keepdims=True)) * x)],
}


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("left", [6, 14])
def test_the_glow_lies_on_the_square(geometry, left, tmp_path):
    model, x = summing(*GEOMETRIES[geometry]()), np.zeros((28, 28, 1))
    x[6:10, left : left + 4] = 1
    result = explain.grad_cam(model, x)
    drawn = result.figure().axes[1].images[1].get_array()
    for heat in result.overlay, drawn, on_page(model, x, tmp_path):
        assert heat.shape == (28, 28) and not heat[:3].any()
        # Taking every second pixel sees only the square's even rows and columns.
        off = 0.5 if geometry == "strided" else 0
        np.testing.assert_allclose(centre(heat), [7.5 - off, left + 1.5 - off], atol=0.05)


def test_a_large_picture_s_page_has_a_smaller_map_in_the_same_place(tmp_path):
    model = summing(passing(41), nn.AvgPool2D(4), shape=(200, 256, 1))
    x = np.zeros((200, 256, 1))
    x[40:48, 200:208] = 1
    heat = on_page(model, x, tmp_path)
    assert heat.shape == (100, 128)
    np.testing.assert_allclose(2 * centre(heat) + 0.5, [43.5, 203.5], atol=0.1)
