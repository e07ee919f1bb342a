"""Parameter groups and gradient clipping, beside PyTorch."""

import numpy as np
import pytest

import minidl as md
from minidl import optim
from tests.arrays import assert_close, leaf, normal

SHAPES = (19, 21), (21,), (21, 3)
# Our class, its options, the first group's, and what PyTorch's class needs besides.
GROUPS = [
    ("SGD", {"lr": 0.01}, {"lr": 0.002, "momentum": 0.9, "nesterov": True}, {}),
    ("SGD", {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1}, {"momentum": 0}, {}),
    ("Adam", {"lr": 0.01}, {"lr": 0.05, "betas": (0.5, 0.9), "weight_decay": 0.1}, {}),
    ("AdamW", {"lr": 0.01, "weight_decay": 0.5}, {"lr": 0.05, "eps": 1e-2}, {}),
    ("AdamW", {"lr": 0.01}, {"lr": 0, "weight_decay": 0}, {}),
    ("RMSprop", {"lr": 0.01, "eps": 1e-3}, {"lr": 0.002}, {"alpha": 0.9}),
    ("Rprop", {"lr": 0.05, "step_sizes": (0.004, 0.06)}, {"lr": 0.01, "etas": (0.4, 1.5)}, {}),
]


def twins(torch, device, dtype="float64"):
    ours = [leaf(normal(*shape) / 4, device, dtype) for shape in SHAPES]
    return ours, [torch.tensor(w.numpy(), requires_grad=True) for w in ours]


def backward(torch, ours, theirs, step):
    x = normal(3, 19, seed=step).astype(ours[0].dtype)
    (md.dense(md.tanh(md.dense(x, *ours[:2])), ours[2]) ** 2).sum().backward()
    (((torch.tensor(x) @ theirs[0] + theirs[1]).tanh() @ theirs[2]) ** 2).sum().backward()


@pytest.mark.parametrize("name, options, own, extra", GROUPS)
def test_groups_under_a_schedule_match_pytorch(device, torch, name, options, own, extra):
    ours, theirs = twins(torch, device)
    optimizer = getattr(optim, name)([{"params": ours[:2], **own}, {"params": ours[2]}], **options)
    groups = [{"params": theirs[:2], **own}, {"params": theirs[2]}]
    oracle = getattr(torch.optim, name)(groups, **options, **extra)
    factor = 1 if name == "Rprop" else 0.8  # PyTorch's Rprop reads lr only once
    scheduler = torch.optim.lr_scheduler.ExponentialLR(oracle, factor)
    for step in range(10):
        backward(torch, ours, theirs, step)
        for each in optimizer, oracle:
            each.step()
            each.zero_grad()
        optimizer.lr *= factor
        scheduler.step()
    for w, twin in zip(ours, theirs):
        assert_close(w, twin.detach().numpy(), 1e-10)


class ByKeyword(optim.Optimizer):
    rule = staticmethod(lambda w, grad, lr, boost=1: w - lr * boost * grad)


class Derived(optim.Optimizer):
    rule = staticmethod(lambda w, grad, size: w - size * grad)

    def __init__(self, params, lr, boost=1):
        super().__init__(params, lr)
        self.boost = boost

    def settings(self, step):
        return self.by_name(size=self.lr * self.boost)


@pytest.mark.parametrize("kind", [ByKeyword, Derived])
def test_a_users_optimizer_has_groups_too(device, kind):
    a, b, c = (leaf([0.0], device) for _ in range(3))
    groups = {"params": [a], "lr": 4}, {"params": iter([b]), "boost": 5}, {"params": [c]}
    optimizer = kind(iter(groups), lr=2, boost=3)
    optimizer.lr = 1
    (a + b + c).backward()
    optimizer.step()
    assert [w.item() for w in (a, b, c)] == [-6, -5, -3]
    assert [(g.lr, g.boost) for g in optimizer.by_group()] == [(2, 3), (1, 5), (1, 3)]


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda w: optim.SGD([{"params": [w]}, {"params": [w]}]), "two groups"),
        (lambda w: optim.SGD([{"params": [w]}, w]), "leaf tensors"),
        (lambda w: optim.SGD([{"params": []}]), "leaf tensors"),
        (lambda w: optim.SGD({"weight": w}), "a group is a dict such as"),
        (lambda w: optim.SGD([{"params": [w], "learning_rate": 1}]), "learning.rate"),
        (lambda w: optim.Adam([{"params": [w], "momentum": 0.9}]), "no setting 'momentum'"),
        (lambda w: optim.SGD([{"params": [w], "lr": -1}]), "lr must be at least 0"),
        (lambda w: optim.SGD([{"params": [w], "lr": 1}], lr=0), "must be above 0"),
        (lambda w: optim.AdamW([{"params": [w], "betas": (0.9, 1)}]), "beta2"),
        (lambda w: optim.Rprop([{"params": [w], "lr": 0}]), "lr above 0"),
        (lambda w: optim.clip_grad_norm([w], 0), "max_norm must be a number above 0"),
        (lambda w: optim.clip_grad_norm([w], float("nan")), "max_norm"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attempt(leaf([1]))


@pytest.mark.parametrize("max_norm", [0.5, 1e4, float("inf")])
def test_clipping_matches_pytorch(device, torch, max_norm):
    ours, theirs = twins(torch, device, "float32")
    backward(torch, ours, theirs, 0)
    norm = optim.clip_grad_norm([*ours, ours[0], leaf([1], device)], max_norm)
    assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs, max_norm).numpy())
    for w, twin in zip(ours, theirs):
        assert_close(w.grad, twin.grad.numpy())


def test_clipping_takes_any_mix_of_weights(device):
    weights = [leaf(0.0, device), leaf([0.0], dtype="float64"), leaf(np.zeros((0, 2)), device)]
    assert optim.clip_grad_norm(weights, 1).item() == 0
    for weight, grad in zip(weights, [3.0, np.array([4.0]), np.zeros((0, 2))]):
        weight.grad = grad
    assert optim.clip_grad_norm(weights, 1).item() == 5
    assert_close([weights[0].grad.item(), weights[1].grad.item()], [0.6, 0.8])
    assert weights[1].grad.dtype == "float64" and weights[1].grad.device == "cpu"
