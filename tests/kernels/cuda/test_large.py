"""Arrays of more than 2^31 values, on a card that has room for them."""

import numpy as np
import pytest

from minidl_kernels import Window, get_backend
from tests.arrays import assert_close, normal

REFERENCE = get_backend("reference")
SAME, POOL = Window((3, 3), before=(1, 1), after=(1, 1)), Window((2, 2), (2, 2))


def check_copies(backend, copies):
    """Zeros, and one real image at the far end."""
    last, w = normal(1, 32, 32, 8), normal(3, 3, 8, 8)
    x, filters = backend.full((copies, 32, 32, 8), 0, "f"), backend.upload(w, "f")
    x[-1:] = backend.upload(last, "f")
    for method, ours, theirs in [
        ("conv2d", (x, filters, None, SAME, 1), (last, w, None, SAME, 1)),
        ("conv2d_input_grad", (x, filters, x.shape, SAME, 1), (last, w, last.shape, SAME, 1)),
        ("avg_pool", (x, POOL), (last, POOL)),
        ("map", (np.multiply, x, x), (np.multiply, last, last)),
    ]:
        found = backend.download(getattr(backend, method)(*ours)[-1:])
        assert_close(found, getattr(REFERENCE, method)(*theirs))
    dw = backend.conv2d_weight_grad(x, x, SAME, 1)
    assert_close(backend.download(dw), REFERENCE.conv2d_weight_grad(last, last, SAME, 1))
    assert_close(backend.download(backend.bias_grad(x)), last.sum((0, 1, 2)))
    assert_close(backend.download(backend.moments(x)[0]) * copies, last.mean((0, 1, 2)))


def test_the_check_itself_on_a_few_images(cuda):
    check_copies(cuda, 2)


@pytest.mark.gpu
def test_the_far_end_of_a_huge_batch(gpu):
    if gpu.free_bytes() < 24 << 30:
        pytest.skip("needs 24 GiB of GPU memory")
    check_copies(gpu, 2**18 + 99)
    gpu.xp.get_default_memory_pool().free_all_blocks()
