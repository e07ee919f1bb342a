import weakref

import numpy as np
import pytest

import minidl as md
from minidl import optim
from minidl.runtime import sharing
from tests.arrays import assert_close, leaf, normal

# Our class and options, and the options that PyTorch's class of that name needs besides.
OPTIMIZERS = [
    ("SGD", {"lr": 0.1}, {}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.1}, {}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}, {}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, {}),
    ("Adam", {}, {}),
    ("Adam", {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.1}, {}),
    ("AdamW", {}, {}),
    ("AdamW", {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.5}, {}),
    ("RMSprop", {}, {"lr": 1e-3, "alpha": 0.9, "eps": 1e-7}),
    ("RMSprop", {"lr": 0.01, "eps": 1e-2}, {"alpha": 0.9}),
    ("Rprop", {}, {"lr": 0.1}),
    ("Rprop", {"lr": 0.05, "etas": (0.4, 1.5), "step_sizes": (0.01, 0.1)}, {}),
]
WITH_STATE = [
    lambda params: optim.SGD(params, momentum=0.9),
    lambda params: optim.Adam(params, betas=(0.9, 0.95)),
    optim.RMSprop,
    optim.Rprop,
]


@pytest.mark.parametrize("name, options, extra", OPTIMIZERS)
@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-5), ("float64", 1e-11)])
def test_twenty_steps_match_pytorch(device, torch, name, options, extra, dtype, tolerance):
    ours = [leaf(normal(*shape), device, dtype) for shape in [(19, 21), (21,)]]
    theirs = [torch.tensor(w.numpy(), requires_grad=True) for w in ours]
    optimizer = getattr(optim, name)(ours, **options)
    oracle = getattr(torch.optim, name)(theirs, **options, **extra)
    for step in range(20):
        x, target = normal(3, 19, seed=step).astype(dtype), normal(3, 21, seed=step).astype(dtype)
        if step == 10 and name != "Rprop":  # PyTorch's Rprop reads lr only once
            optimizer.lr = oracle.param_groups[0]["lr"] = optimizer.lr / 2
        optimizer.zero_grad()
        oracle.zero_grad()
        md.mse(md.dense(x, *ours), target).backward()
        y = torch.tensor(x) @ theirs[0] + theirs[1]
        ((y - torch.tensor(target)) ** 2).mean().backward()
        optimizer.step()
        oracle.step()
    for w, twin in zip(ours, theirs):
        assert_close(w, twin.detach().numpy(), tolerance)


@pytest.mark.parametrize("make", WITH_STATE)
def test_state_never_becomes_subnormal(device, make):
    w = leaf(np.ones(21), device)
    optimizer, tiny = make([w]), np.finfo(np.float32).tiny
    w.grad = md.Tensor(np.ones(21), device=device)
    optimizer.step()
    w.grad = w.grad * 0
    for step in range(2000):
        optimizer.step()
        for slot in optimizer.state[0].values() if step % 20 == 19 else []:
            assert not ((slot.numpy() != 0) & (abs(slot.numpy()) < tiny)).any()
    assert np.isfinite(w.numpy()).all()


@pytest.mark.parametrize(
    "loss, gradient",
    [
        (lambda w: w.sum(), np.ones((40, 30))),
        (lambda w: (w.T * normal(30, 40)).sum(), normal(30, 40).T),
    ],
    ids=["broadcast", "transposed"],
)
def test_a_gradient_may_be_a_view(device, loss, gradient):
    w = leaf(np.zeros((40, 30)), device)
    loss(w).backward()
    optim.SGD([w], lr=1).step()
    assert_close(w, -gradient)


@pytest.mark.parametrize("shape", [(), (0, 3), (1,)])
def test_tiny_weights(device, shape):
    w = leaf(np.ones(shape), device)
    w.sum().backward()
    optim.Adam([w], lr=0.25).step()
    assert_close(w, np.full(shape, 0.75))


def test_a_weight_that_nobody_else_holds_is_updated_in_place():
    w = leaf(np.ones((50, 50)))
    address, optimizer = w.array.ctypes.data, optim.SGD([w])
    loss = md.dense(normal(2, 50), w).sum()
    loss.backward()
    optimizer.step()
    assert w.array.ctypes.data == address and (w.numpy() != 1).all()


def test_a_weight_listed_twice_moves_once_and_one_without_a_gradient_stays():
    used, unused = leaf([1]), leaf([1])
    used.backward()
    optim.SGD([used, unused, used], lr=0.25, weight_decay=1).step()
    assert (used.item(), unused.item()) == (0.5, 1)


def test_gradients_can_be_clipped_by_hand():
    w = leaf([0, 0])
    (w * [10, 0.5]).sum().backward()
    w.grad = np.clip(w.grad.numpy(), -1, 1)
    optim.SGD([w], lr=1).step()
    assert_close(w, [-1, -0.5])


def test_changing_rprops_rate_scales_its_steps():
    w = leaf([0])
    optimizer = optim.Rprop([w], lr=0.5)
    optimizer.lr = 0.25
    w.backward()
    optimizer.step()
    assert w.item() == -0.25


def test_a_gradient_of_the_wrong_shape_never_reaches_a_kernel():
    w = leaf(np.ones(100))
    w.grad = md.Tensor([1.0])
    with pytest.raises(md.ShapeError, match=r"\(100,\).*\(1,\)"):
        optim.SGD([w]).step()


def step_with_rate(w, lr):
    optimizer = optim.SGD([w])
    optimizer.lr = lr
    optimizer.step()


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda w: optim.SGD([]), "leaf tensors"),
        (lambda w: optim.SGD([w * 2]), "leaf tensors"),
        (lambda w: optim.SGD([md.Tensor([1])]), "float"),
        (lambda w: optim.SGD([w], lr=-1), "lr"),
        (lambda w: step_with_rate(w, float("nan")), "lr"),
        (lambda w: optim.SGD([w], nesterov=True), "momentum"),
        (lambda w: optim.Adam([w], betas=(0.9, 1)), "beta2"),
        (lambda w: optim.RMSprop([w], rho=1), "rho"),
        (lambda w: optim.Rprop([w], etas=(1.2, 0.5)), "etas"),
    ],
)
def test_bad_settings_are_named(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt(leaf([1]))


# Writing your own


class LARS(optim.Optimizer):
    initial_state = {"velocity": 0}

    @staticmethod
    def rule(w, grad, velocity, lr, momentum=0.9, trust=0.02):
        velocity = momentum * velocity + grad * trust * np.linalg.norm(w) / np.linalg.norm(grad)
        return w - lr * velocity, velocity


class ByMethods(LARS):
    @staticmethod
    def rule(w, grad, velocity, lr, momentum=0.9, trust=0.02):
        grad *= trust * np.sqrt((w * w).sum() / (grad * grad).sum())
        velocity = momentum * velocity + grad
        return w - lr * velocity, velocity


@pytest.mark.parametrize("kind", [LARS, ByMethods])
@pytest.mark.parametrize("batch, shape", [(2, (30, 70)), (8, (1100, 1000)), (40, (9, 5))])
def test_a_rule_may_take_the_norm_of_a_whole_weight(device, kind, batch, shape):
    """The first two gradients are kept as factors, and an elementwise rule takes them in pieces."""
    shape = (40, 30) if device == "cuda" and batch == 8 else shape  # emulation is slow
    start, x, target = normal(*shape), normal(batch, shape[0]), normal(batch, shape[1])
    w, expected, velocity = leaf(start, device), start.astype(float), 0
    optimizer = kind([w], lr=0.5, trust=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (md.dense(x, w) * target).sum().backward()
        optimizer.step()
        grad = x.T @ target
        velocity = 0.9 * velocity + 0.1 * np.linalg.norm(expected) * grad / np.linalg.norm(grad)
        expected = expected - 0.5 * velocity
    assert_close(w, expected, 1e-4)
    assert_close(optimizer.state[0]["velocity"], velocity, 1e-4)
    assert_close(w.grad, grad, 1e-4)


def test_settings_are_read_by_name_at_every_step(device):
    class Decaying(optim.Optimizer):
        @staticmethod
        def rule(w, grad, step, scale, lr):
            return w - lr * scale * grad / step

    w = leaf([0.0], device)
    optimizer = Decaying([w], lr=1, scale=2)
    w.backward()
    optimizer.step()
    optimizer.scale = 8
    optimizer.step()
    assert w.item() == -2 - 4


@pytest.mark.parametrize(
    "members, options, message",
    [
        ({}, {}, r"needs a @staticmethod rule\(w, grad, lr"),
        ({"rule": lambda self, w, grad, lr: w}, {}, "@staticmethod"),
        ({"rule": staticmethod(lambda w, g, lr: w), "initial_state": {"m": 0}}, {}, "grad, m, lr"),
        ({"rule": staticmethod(lambda w, g, *, lr: w)}, {}, r"no \*"),
        ({"rule": staticmethod(lambda w, g, lr, beta=1: w)}, {"betta": 2}, "no setting 'betta'"),
        ({"rule": staticmethod(lambda w, g, lr, beta: w)}, {}, "beta"),
        ({"rule": staticmethod(lambda w, g, lr: None)}, {}, "return the new w"),
        ({"rule": staticmethod(lambda w, g, m: w), "initial_state": {"m": 0}}, {}, "new w, m"),
    ],
)
def test_a_mistake_in_a_rule_is_named_and_moves_no_weight(device, members, options, message):
    w = leaf([1.0, 2.0], device)
    w.sum().backward()
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        type("Mine", (optim.Optimizer,), members)([w], lr=1, **options).step()
    assert_close(w, [1, 2])


def test_without_exact_reference_counts_a_step_copies_the_weight(monkeypatch):
    monkeypatch.setattr(sharing, "COUNTS_ARE_EXACT", False)
    w = leaf(np.ones((50, 50)))
    old = weakref.ref(w.array)
    w.sum().backward()
    optim.SGD([w], lr=0.25).step()
    assert old() is not w.array and (w.numpy() == 0.75).all()


def test_a_ufuncs_reduction_is_not_taken_for_the_ufunc():
    class Normalized(optim.Optimizer):
        rule = staticmethod(lambda w, grad, lr: w - lr * grad / np.add.reduce(grad))

    w = leaf([0, 0])
    w.grad = md.Tensor([1.0, 3.0])
    Normalized([w], lr=1).step()
    assert_close(w, [-0.25, -0.75])
