"""Every op on every back end, against finite differences and against PyTorch."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings

import minidl as md
from minidl.core import hooks
from minidl.core.graph import Op
from minidl.ops.activations import Activation
from tests.arrays import assert_close, leaf, normal
from tests.ops.catalog import CALLS, LARGE


def for_calls_of(name, check, table=CALLS):
    share = 1 if "conv" in name or "pool" in name else 3  # windows have the most ways to go wrong
    fewer = settings(max_examples=settings.default.max_examples // share)
    fewer(given(table[name])(check))()


@pytest.mark.parametrize("name", CALLS)
def test_finite_differences(device, name):
    def check(call):
        inputs = [leaf(x, device, "float64") for x in call.arrays()]
        assert md.gradcheck(call.ours, *inputs, samples=5)

    for_calls_of(name, check)


def assert_matches_pytorch(device, torch, call):
    ours = [leaf(x, device) for x in call.arrays()]
    theirs = [torch.tensor(x.numpy(), dtype=torch.float64, requires_grad=True) for x in ours]
    y = call.ours(*ours)
    expected = (partial(call.theirs, torch) if call.theirs else call.ours)(*theirs)
    assert y.dtype == "float32"
    assert_close(y, expected.detach().numpy(), 1e-4)
    weights = normal(*y.shape) if y.shape else np.array(1000.0)  # a mean's gradients are small
    y.backward(weights)
    expected.backward(torch.tensor(weights))
    for x, twin in zip(ours, theirs):
        assert x.grad.dtype == "float32"
        assert_close(x.grad, twin.grad.numpy(), 1e-4)


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients_match_pytorch(device, torch, name):
    for_calls_of(name, lambda call: assert_matches_pytorch(device, torch, call))


@pytest.mark.parametrize("name", LARGE)
def test_large_inputs_match_pytorch(device, torch, name):
    for_calls_of(name, lambda call: assert_matches_pytorch(device, torch, call), LARGE)


def test_soft_labels_have_gradients_too(device):
    scores = leaf(normal(3, 4), device)
    assert md.gradcheck(lambda x, t: md.cross_entropy(x, md.softmax(t)), scores, scores * 2)
    assert md.gradcheck(lambda x, t: md.binary_cross_entropy(x, md.sigmoid(t)), scores, scores * 2)


class Cube(md.Function):
    def forward(self, x):
        self.x = x
        return x**3

    def backward(self, grad):
        return grad * 3 * self.x**2


# What PyTorch cannot repeat, with gradcheck's step: float32 needs a long one.
WITHOUT_ORACLE = {
    "dropout": (lambda x: md.dropout(x, 0.4, training=True), 1e-6),
    "another type": (lambda x: x.to(dtype="float32"), 0.5),
    "a user's op": (Cube(), 1e-6),
}


@pytest.mark.parametrize("name", WITHOUT_ORACLE)
def test_finite_differences_alone(device, name):
    function, eps = WITHOUT_ORACLE[name]
    assert md.gradcheck(function, leaf(normal(4, 9), device), eps=eps)


def subclasses(cls):
    return {found for sub in cls.__subclasses__() for found in (sub, *subclasses(sub))}


def _owner_of_backward(cls):
    return next(base for base in cls.__mro__ if "backward" in vars(base)).__qualname__


@md.use_backend("reference")
def test_every_op_and_activation_has_a_gradient_check():
    declared = {op for op in subclasses(Op) | subclasses(Activation) if "backward" in vars(op)}
    unchecked = {op for op in declared if op.__module__.startswith(("minidl.core", "minidl.ops"))}
    unchecked = {op.__qualname__ for op in unchecked}  # there is a LeakyReLU for each slope
    assert len(unchecked) > 30

    def note(run, op, inputs):
        if any(op.needs_grad):
            unchecked.difference_update(
                _owner_of_backward(kind) for kind in (type(op), getattr(op, "activation", Op))
            )
        return run(op, inputs)

    def call_it(call):
        with hooks.attached(note):
            call.ours(*map(leaf, call.arrays()))

    for name in CALLS:
        for_calls_of(name, call_it)
    with hooks.attached(note):
        for function, _ in WITHOUT_ORACLE.values():
            function(leaf(normal(4, 9), dtype="float64"))
    assert not unchecked, "give each a row in tests/ops/catalog.py"
