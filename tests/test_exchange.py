"""DLPack, in both directions. Nobody ever shares memory with a tensor."""

import numpy as np
import pytest

import minidl as md
from tests.arrays import assert_close, normal


def test_with_the_array_library_of_each_device(device):
    x = md.Tensor(normal(2, 3), requires_grad=True, device=device)
    theirs = x.backend.xp.from_dlpack(x.T)
    back = md.from_dlpack(theirs)
    theirs.fill(0)
    assert back.device == device and not back.requires_grad
    assert_close(back, normal(2, 3).T)
    assert_close(x, normal(2, 3))


def test_numpy_can_ask_for_a_copy_on_the_cpu(device):
    x = md.Tensor(normal(2, 3), device=device)
    np.from_dlpack(x, device="cpu").fill(0)
    assert_close(np.from_dlpack(x, device="cpu"), normal(2, 3))


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_with_pytorch(torch, place, request):
    if place == "cuda" and not (request.getfixturevalue("gpu") and torch.cuda.is_available()):
        pytest.skip("needs a PyTorch built with CUDA")
    theirs = torch.arange(6.0, device=place).reshape(2, 3).T
    x = md.from_dlpack(theirs)
    theirs.zero_()
    torch.from_dlpack(x).zero_()
    assert x.device == torch.from_dlpack(x).device.type == place
    assert torch.from_dlpack(x).tolist() == [[0, 3], [1, 4], [2, 5]]


def test_types_follow_the_rules_for_tensors():
    assert md.from_dlpack(np.ones(2)).dtype == "float32"
    assert md.from_dlpack(np.ones(2), dtype="float64").dtype == "float64"
    assert md.from_dlpack(np.arange(2)).dtype == "int64"
    with pytest.raises(TypeError, match="real numbers"):
        md.from_dlpack(np.ones(2, complex))


def test_what_cannot_be_exchanged_is_named():
    class Elsewhere:
        def __dlpack_device__(self):
            return 8, 0

    with pytest.raises(TypeError, match="not list"):
        md.from_dlpack([1.0])
    with pytest.raises(ValueError, match="device type 8"):
        md.from_dlpack(Elsewhere())
    with pytest.raises(BufferError, match="only copies"):
        np.from_dlpack(md.Tensor([1.0]), copy=False)
