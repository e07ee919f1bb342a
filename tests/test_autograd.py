import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minidl as md
from minidl import nn, optim
from minidl_kernels import get_backend
from tests.arrays import assert_close, leaf, normal


@pytest.fixture
def no_collector():
    """Only reference counts free anything, so a cycle shows as a leak."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_a_value_used_twice_gets_both_shares(device):
    a = leaf(1.0, device)
    b = a + a
    (b + b).backward()
    assert a.grad.item() == 4


def test_broadcast_gradients_keep_their_shapes(device):
    a, b = leaf(np.ones((4, 1)), device), leaf(np.ones((1, 4)), device)
    (a * b).sum().backward()
    assert_close(a.grad, np.full((4, 1), 4))
    assert_close(b.grad, np.full((1, 4), 4))


def test_a_long_chain_needs_no_recursion_to_walk_or_to_free():
    x = leaf(0.0)
    for walked in True, False:
        y = x
        for _ in range(100_000):
            y = y + 1
        assert y.item() == 100_000
        if walked:
            y.backward()
        del y
    assert x.grad.item() == 1


def test_overwriting_the_source_array_does_not_change_the_gradient(device):
    source = np.array([3], np.float32)
    x = leaf(source, device)
    y = x**2 + x * source
    source[0] = 5
    y.backward()
    assert x.grad.item() == 6 + 3


def test_changing_an_index_afterwards_does_not_move_the_gradient(device):
    x, places, place = leaf([1, 2, 3], device), np.array([0, 0]), np.array(1)
    y = x[places].sum() + x[place]
    places[:] = place[...] = 2
    y.backward()
    assert_close(x.grad, [2, 1, 0])


@pytest.mark.parametrize("ten", [10, 10.0, np.float64(10), np.int64(10), np.array(10.0)])
def test_a_scalar_loss_stays_float32(device, ten):
    x = leaf([1, 2], device)
    loss = x.sum() / ten
    loss.backward()
    assert loss.shape == () and loss.dtype == x.grad.dtype == np.float32
    assert_close(x.grad, [0.1, 0.1])


def test_each_gradient_has_the_type_of_its_tensor(device):
    narrow, wide = leaf([2], device), leaf([3], device, "float64")
    (narrow * wide).backward()
    assert (narrow.grad.dtype, wide.grad.dtype) == (np.float32, np.float64)
    assert (narrow.grad.item(), wide.grad.item()) == (3, 2)


def test_gradients_add_up_without_changing_one_already_read(device):
    x = leaf([1, 2], device)
    (x * 2).sum().backward()
    first = x.grad
    (x * x).backward([1, 10])
    assert_close(first, [2, 2])
    assert_close(x.grad, [4, 42])


def test_only_leaves_and_retained_results_keep_gradients():
    x = leaf(3.0)
    kept = x * 2
    kept.retain_grad()
    dropped = kept * kept
    (dropped + kept.detach()).backward()
    assert (x.grad.item(), kept.grad.item(), dropped.grad) == (24, 12, None)


def test_equal_maxima_share_the_gradient(device):
    x = leaf([1, 5, 5], device)
    x.max().backward()
    assert_close(x.grad, [0, 0.5, 0.5])


def test_powers_are_flat_where_the_general_rule_gives_nan(device):
    x, y = leaf([0.0], device), leaf([2.0], device)
    (x**0 + 0**y).backward()
    assert (x.grad.item(), y.grad.item()) == (0, 0)


def test_backward_through_a_freed_graph_is_an_error_that_changes_nothing():
    x = leaf(2.0)
    shared = x * x
    (shared + 1).backward()
    with pytest.raises(RuntimeError, match="already freed"):
        (shared + x).backward()
    assert x.grad.item() == 4


@pytest.mark.parametrize("change", [lambda w: w.assign([5]), lambda w: optim.SGD([w]).step()])
def test_backward_through_changed_weights_is_an_error(change):
    w = leaf([2])
    (w * w).backward()
    loss = w * w
    change(w)
    with pytest.raises(RuntimeError, match="changed since the forward pass"):
        loss.backward()


def test_backward_says_what_it_lacks():
    with pytest.raises(RuntimeError, match="nothing to differentiate"):
        md.Tensor(1.0).backward()
    with pytest.raises(md.ShapeError, match="one number"):
        leaf([1, 2]).backward()
    with pytest.raises(md.ShapeError, match=r"\(2,\), got \(3,\)"):
        leaf([1, 2]).backward([1, 2, 3])


def test_the_graph_is_freed_as_backward_goes(no_collector):
    alive = []

    class Probe(md.Function):
        def forward(self, x):
            return x

        def backward(self, grad):
            alive.append(saved() is not None)
            return grad

    later = Probe()(leaf(np.ones(100))).exp()
    saved, loss = weakref.ref(later.array), later.sum()
    del later
    assert saved() is not None
    loss.backward()
    assert alive == [False]


@pytest.mark.parametrize("backward", [True, False])
def test_a_training_step_makes_no_reference_cycles(device, no_collector, backward):
    model = nn.Sequential(
        nn.Conv2D(4, 3, activation="relu"),
        nn.MaxPool2D(2),
        nn.BatchNorm(),
        nn.Flatten(),
        nn.Dropout(0.5),
        nn.Dense(8, activation="softmax"),
        input_shape=(8, 8, 3),
    ).to(device)
    optimizer = optim.Adam(model.parameters())

    def step():
        scores = model(normal(2, 8, 8, 3))
        scores.retain_grad()
        loss = md.cross_entropy(scores, [0, 1])
        if backward:
            loss.backward()
            optimizer.step()

    step()  # compiling leaves garbage of its own
    step()
    gc.collect()
    step()
    assert gc.collect() == 0


def test_no_grad_nests_decorates_and_survives_an_error():
    x = leaf(1.0)
    assert not md.no_grad()(lambda: x * 2)().requires_grad
    with pytest.raises(KeyError), md.no_grad():
        with md.no_grad():
            pass
        assert not (x * 2).requires_grad
        raise KeyError
    assert (x * 2).requires_grad


def test_no_grad_and_the_back_end_belong_to_one_thread():
    x, both_inside = leaf(1.0), threading.Barrier(2)

    def look():
        both_inside.wait()
        seen = (x * 2).requires_grad, x.backend
        both_inside.wait()
        return seen

    with ThreadPoolExecutor(1) as pool, md.no_grad(), md.use_backend("reference"):
        other = pool.submit(look)
        assert look() == (False, get_backend("reference"))
    assert other.result() == (True, get_backend("cpu"))


def test_backward_uses_the_back_end_of_the_forward_pass(monkeypatch):
    x = leaf(normal(1, 4, 4, 1))
    with md.use_backend("reference"):
        y = md.avg_pool2d(x, 2)
    monkeypatch.setattr(get_backend("cpu"), "avg_pool_grad", None)
    y.backward(np.ones(y.shape))
    assert_close(x.grad, np.full(x.shape, 0.25))


def test_unknown_back_ends_and_devices_are_named():
    with pytest.raises(ValueError, match="'fast'"), md.use_backend("fast"):
        pass
    with pytest.raises(ValueError, match="'gpu'"):
        md.Tensor(1, device="gpu")
