import copy
import pickle

import numpy as np
import pytest

import minidl as md
from minidl import optim
from tests.arrays import assert_close, leaf, normal


@pytest.mark.parametrize(
    "data, options, expected",
    [
        (np.ones(2), {}, "float32"),
        (np.ones(2, "float16"), {}, "float32"),
        (np.ones(2), {"dtype": "float64"}, "float64"),
        (np.ones(2, ">i4"), {}, "int32"),
        ([1, 1], {}, "int64"),
        ([1, 1], {"requires_grad": True}, "float32"),
        ([True, True], {}, "bool"),
    ],
)
def test_types(device, data, options, expected):
    x = md.Tensor(data, device=device, **options)
    assert x.dtype == expected and x.numpy().tolist() == [1, 1]


@pytest.mark.parametrize(
    "data, options",
    [
        ("one", {}),
        (None, {}),
        ([1j], {}),
        ([1], {"dtype": "float16"}),
        ([1], {"dtype": "int32", "requires_grad": True}),
    ],
)
def test_what_a_tensor_cannot_hold(data, options):
    with pytest.raises(TypeError):
        md.Tensor(data, **options)


def test_float64_keeps_its_precision_beside_arrays_and_numbers(device):
    x = md.Tensor([1], dtype="float64", device=device)
    assert (x + np.array([1e-12]) + 1e-12).item() == 1 + 1e-12 + 1e-12


def test_an_array_on_the_left_keeps_the_graph():
    x = leaf([1, 2])
    (np.array([[3.0, 4.0]]) @ (np.array([2.0, 2.0]) * x)).backward()
    assert_close(x.grad, [6, 8])


def test_reading(device):
    x = md.Tensor([[1.5, 4], [3, 2]], device=device)
    assert (x.shape, x.ndim, x.size, len(x)) == ((2, 2), 2, 4, 2)
    assert [row.numpy().tolist() for row in x.T] == [[1.5, 3], [4, 2]]
    assert (float(x[0, 0]), int(x[0, 1]), f"{x[0, 0]:.2f}") == (1.5, 4, "1.50")
    assert "abcd"[x.argmax()] == "b"
    assert (x.argmax(1) == [1, 1]).mean().item() == 0.5
    assert_close(x[x > 2], [4, 3])
    with pytest.raises(md.ShapeError, match=r"\(2, 2\)"):
        bool(x)
    with pytest.raises(TypeError):
        "abcd"[x[0, 0]]


def test_repr():
    assert repr(leaf([1, 2])) == "Tensor([1., 2.], requires_grad=True)"
    assert repr(md.Tensor([1, 2])) == "Tensor([1, 2], dtype='int64')"


def test_an_empty_mask_picks_nothing():
    assert md.Tensor(np.ones((0, 3)))[np.ones((0, 3), bool)].shape == (0,)
    assert md.Tensor(np.ones((2, 3)))[[]].shape == (0, 3)


def subtract(w):
    with md.no_grad():
        w -= 1


def step(w):
    w.grad = md.Tensor(np.ones(w.shape), device=w.device)
    optim.SGD([w], lr=1).step()


@pytest.mark.parametrize("change", [subtract, step, lambda w: w.assign(w - 1)])
@pytest.mark.parametrize(
    "read",
    [
        md.Tensor.numpy,
        md.Tensor.detach,
        np.asarray,
        copy.copy,
        lambda w: w.numpy()[::-1],
        lambda w: w.reshape(-1),
        lambda w: w[1:].T,
    ],
)
@pytest.mark.parametrize("length", [3, 3000], ids=["small", "pooled"])
def test_what_was_read_never_changes(device, change, read, length):
    w = leaf(np.ones((2, length)), device)
    earlier = read(w)
    change(w)
    assert (np.asarray(earlier) == 1).all() and (w.numpy() == 0).all()
    assert w.is_leaf and w.requires_grad


def test_changing_a_detached_view_leaves_its_source_alone(device):
    source = md.Tensor(np.ones((2, 3)), device=device)
    for view in source.detach(), source.reshape(-1), source.T:
        view.requires_grad = True
        step(view)
        assert (view.numpy() == 0).all() and (source.numpy() == 1).all()


def test_numpy_is_read_only_and_a_copy_is_not():
    x = md.Tensor([1.0])
    with pytest.raises(ValueError, match="read-only"):
        x.numpy()[0] = 2
    np.array(x)[0] = 2
    assert x.item() == 1


def test_a_hand_written_descent_finds_the_line(device):
    x = md.Tensor(normal(20, 2), device=device)
    w = leaf([0, 0], device)
    for _ in range(50):
        md.mse(x @ w, x @ [2, -3]).backward()
        with md.no_grad():
            w -= 0.3 * w.grad
        w.grad = None
    assert_close(w, [2, -3], 1e-3)


def test_in_place_arithmetic_on_a_result_is_differentiated():
    x = leaf([2])
    y = x * x
    y.retain_grad()
    y *= x
    y += 1
    y.backward()
    assert (y.item(), x.grad.item(), y.grad.item()) == (9, 12, 1)


def test_changes_that_are_refused():
    w = leaf([1, 2])
    with pytest.raises(RuntimeError, match="no_grad"):
        w -= 1
    with pytest.raises(md.ShapeError), md.no_grad():
        w -= np.ones((2, 2))
    with pytest.raises(md.ShapeError):
        w.assign([1, 2, 3])
    with pytest.raises(RuntimeError, match="only a leaf"):
        (w * 2).assign([0, 0])
    with pytest.raises(RuntimeError, match="detach"):
        (w * 2).requires_grad = False
    assert_close(w, [1, 2])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_gradient(clone):
    x = leaf([3], dtype="float64")
    twin = clone(x)
    (twin * twin).backward()
    assert (x.grad, twin.grad.item(), twin.dtype) == (None, 6, np.float64)


@pytest.mark.parametrize(
    "attempt", [lambda a, b: a + b, lambda a, b: a < b, lambda a, b: a @ b, md.mse]
)
def test_shapes_that_do_not_fit_are_both_named(attempt):
    with pytest.raises(md.ShapeError, match=r"\(2, 3\).*\(2, 4\)"):
        attempt(md.Tensor(normal(2, 3)), md.Tensor(normal(2, 4)))


def test_a_result_changed_under_no_grad_keeps_its_gradient():
    x = leaf([1.0, 2.0])
    h = x * 3
    with md.no_grad():
        h += 1
    (h * h + x).sum().backward()
    assert_close(x.grad, [2 * 4 * 3 + 1, 2 * 7 * 3 + 1])
