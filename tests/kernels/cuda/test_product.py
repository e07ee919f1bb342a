"""The product kernel: every tile, both precisions, and each way to read a factor."""

import numpy as np
import pytest

from minidl_kernels import Window, get_backend
from minidl_kernels.cuda import CudaBackend
from minidl_kernels.cuda.products import tiling
from tests.arrays import normal

REFERENCE = get_backend("reference")
WINDOW = Window((3, 2), dilation=(1, 2), before=(1, 0), after=(1, 1))


def backend_with(cuda, tf32):
    backend = CudaBackend(cuda.xp)
    backend.gpu.tf32 = tf32
    return backend


def error_of(backend, method, *arguments):
    """Relative to the reference in float64."""
    moved = [backend.upload(x, "f") if isinstance(x, np.ndarray) else x for x in arguments]
    found = backend.download(getattr(backend, method)(*moved))
    expected = getattr(REFERENCE, method)(*arguments)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("tf32", [False, True], ids=["float32", "tf32"])
@pytest.mark.parametrize("number", range(len(tiling.TILES)))
def test_every_tile(cuda, monkeypatch, number, tf32):
    """Ragged on all sides. Packs and splits take turns from tile to tile."""
    channels, filters = [(20, 24), (19, 21), (20, 22), (3, 24)][(number + tf32) % 4]
    monkeypatch.setattr(tiling, "choose", lambda *_: (tiling.TILES[number], 1 + number % 3))
    x, w = normal(2, 9, 10, channels), normal(3, 2, channels, filters)
    grad, backend = normal(*WINDOW.output_shape(x.shape, filters)), backend_with(cuda, tf32)
    for call in [
        ("conv2d", x, w, normal(filters)),
        ("conv2d_input_grad", grad, w, x.shape),
        ("conv2d_weight_grad", grad, x),
    ]:
        error = error_of(backend, *call, WINDOW, 1)
        assert 1e-4 < error < 4e-4 if tf32 else error < 1e-6


def test_tf32_does_not_shrink_products_and_keeps_small_integers_and_nan(cuda):
    backend, rng = backend_with(cuda, True), np.random.default_rng(0)

    def product(a, b):
        return backend.download(backend.matmul(backend.upload(a, "f"), backend.upload(b, "f")))

    a, b = abs(rng.standard_normal((64, 128))), abs(rng.standard_normal((128, 64)))
    assert abs((product(a, b) / (a @ b)).mean() - 1) < 3e-5  # cutting off gives 7e-4
    a, b = rng.integers(-2000, 2000, (2, 20, 4))
    np.testing.assert_array_equal(product(a, b.T), a @ b.T)
    special = np.float32([[np.inf], [-np.inf], [np.nan], np.uint32([2**31 - 1]).view("f")])
    np.testing.assert_array_equal(product(special, np.ones((1, 1))), special)


@pytest.mark.parametrize("flip_a", [False, True])
@pytest.mark.parametrize("flip_b", [False, True])
@pytest.mark.parametrize("columns", [23, 24])
def test_transposed_and_unaligned_matrices(cuda, flip_a, flip_b, columns):
    def on_device(x, flip):
        laid = x.T if flip else x
        view = cuda.upload(np.append(0, laid), "f")[1:].reshape(laid.shape)
        return view.T if flip else view

    a, b = normal(20, 36), normal(36, columns)
    found = cuda.download(cuda.matmul(on_device(a, flip_a), on_device(b, flip_b)))
    np.testing.assert_allclose(found, a @ b, atol=2e-5)
