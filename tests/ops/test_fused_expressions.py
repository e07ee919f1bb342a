"""Elementwise ops that run as one kernel, or inside a batch norm's or a convolution's."""

import numpy as np
import pytest

import minidl as md
from minidl import nn, optim
from minidl.accel import rules
from minidl_kernels import get_backend
from tests.arrays import assert_close, leaf, normal
from tests.ops.test_fusion import weighted_sum

SHAPE = 2, 32, 32, 16  # just large enough to be put off
ROW = SHAPE[-1:]


def shared(x, y):
    def twice(t):
        return t * t + t / (abs(t) + 2)

    return md.tanh(twice(x - y))


def normalized(x, w, bias):
    return md.batch_norm(x, w, bias, training=True)


EXPRESSIONS = {
    "a shared intermediate": (shared, SHAPE, SHAPE),
    "a leaf used twice": (lambda x, y: md.maximum(x * x - x, y * 0.5) + x, SHAPE, SHAPE),
    "broadcast leaves": (lambda x, a, b: md.silu(x * a + b), SHAPE, ROW, (2, 1, 1, 16)),
    "leaves that form no matrices": (lambda x, a: (x * a).exp() - a, SHAPE, (2, 1, 32, 1)),
    "more than one kernel holds": (lambda x: sum([x * n for n in (1, 2)] * 8), SHAPE),
    "norm, sum, relu": (lambda s, *a: md.relu(normalized(*a) + s), SHAPE, SHAPE, ROW, ROW),
    "norm and its own input": (lambda x, *a: md.silu(normalized(x, *a)) * x, SHAPE, ROW, ROW),
    "norm and a gate": (lambda g, *a: normalized(*a) * g + 1, ROW, SHAPE, ROW, ROW),
    "two norms": (lambda x, y, *a: normalized(x, *a) + normalized(y, *a), SHAPE, SHAPE, ROW, ROW),
}


def assert_as_if_unfused(story, tolerance=1e-4):
    with md.use_backend("reference"):
        expected = [x.numpy() for x in story()]
    for ours, theirs in zip(story(), expected, strict=True):
        assert_close(ours, theirs, tolerance)


def leaves(shapes, dtype=None):
    return [leaf(normal(*shape, seed=n), dtype=dtype) for n, shape in enumerate(shapes)]


@pytest.mark.accel
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_values_and_gradients(monkeypatch, name):
    (function, *shapes), plans, plan_for = EXPRESSIONS[name], [], rules.plan_for
    monkeypatch.setattr(rules, "plan_for", lambda link: plans.append(plan_for(link)) or plans[-1])

    def story():
        y = function(*(inputs := leaves(shapes)))
        weighted_sum(y).backward()
        return [y, *(x.grad for x in inputs)]

    assert_as_if_unfused(story)
    assert any(plans)


@pytest.mark.slow  # float64 has kernels of its own
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_finite_differences(name):
    function, *shapes = EXPRESSIONS[name]
    assert md.gradcheck(function, *leaves(shapes, "float64"), samples=5)


@pytest.mark.parametrize("frozen", [[0], [1], [1, 2, 3], [0, 2, 3]])
def test_only_some_inputs_want_gradients(frozen):
    def story():
        function, *shapes = EXPRESSIONS["norm, sum, relu"]
        inputs = leaves(shapes)
        for n in frozen:
            inputs[n].requires_grad = False
        weighted_sum(y := function(*inputs)).backward()
        return [y, *(x.grad for x in inputs if x.requires_grad)]

    assert_as_if_unfused(story)


@pytest.mark.parametrize("when", ["before", "after", "never"])
@pytest.mark.parametrize("used_again", [False, True])
def test_an_intermediate_can_be_read_and_keep_its_gradient(when, used_again):
    def story():
        skip, *others = inputs = leaves([SHAPE, SHAPE, ROW, ROW])
        total = normalized(*others) + skip
        y = md.relu(total)
        if when == "before":
            total.retain_grad()
        loss = weighted_sum(y)
        if when == "after":
            total.retain_grad()
        (loss + total.sum() if used_again else loss).backward()
        return [y, total, *(x.grad for x in inputs + [total] * (when != "never"))]

    assert_as_if_unfused(story)


def test_the_logits_behind_a_fused_sigmoid():
    def story():
        x, y = leaves([SHAPE, SHAPE])
        chances = md.sigmoid(x * y)
        first = chances.mean()
        (first + md.binary_cross_entropy(chances, normal(*SHAPE) > 0)).backward()
        return [chances, x.grad * x.size, y.grad * x.size]

    assert_as_if_unfused(story)


def test_later_changes_in_place_do_not_reach_a_value_that_was_put_off():
    def story():
        x, w, bias = leaves([SHAPE, ROW, ROW])
        statistics = md.Tensor(np.zeros(ROW)), md.Tensor(np.ones(ROW))
        with md.no_grad():
            unread = md.relu(md.batch_norm(x, w, bias, *statistics, training=False) + x)
            product = x * w
            later = product + 1
            product += x
        weighted_sum(md.batch_norm(x, w, bias, *statistics, training=True)).backward()
        optim.SGD([x, w, bias], lr=0.01).step()
        return [unread, later, product, *statistics]

    assert_as_if_unfused(story)


# Convolutions


def conv(**options):
    return nn.Conv2D(16, 3, padding="same", **options)


def pre_activation(*norm):
    def block():
        halves = [[*(make() for make in norm), nn.ReLU(), conv()] for _ in range(2)]
        return nn.Residual(nn.Sequential(*halves[0], *halves[1]))

    return nn.Sequential(conv(), block(), block())


def inverted_residual():
    main = conv(groups=16), nn.BatchNorm(), nn.SiLU(), md.models.SqueezeExcitation(nn.Dense(16))
    return nn.Sequential(conv(), nn.Residual(nn.Sequential(*main, conv()), activation="relu"))


NETWORKS = {
    "pre-activation": lambda: pre_activation(nn.BatchNorm),
    "pre-activation with no norm": pre_activation,
    "U-Net": lambda: md.models.unet(2, input_shape=(16, 16, 16)),
    "inverted residual": inverted_residual,
}


@pytest.mark.accel
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("mode", ["training", "inference", "as a graph"])
def test_no_convolution_is_computed_twice(monkeypatch, name, mode):
    x, model = normal(1, 16, 16, 16).astype("f"), NETWORKS[name]().build((16, 16, 16))
    count = sum(isinstance(module, nn.Conv2D) for module in model.modules())
    with md.use_backend("reference"):
        model = md.trace(model, x) if mode == "as a graph" else model
    backend, passes = get_backend("cpu"), []
    choose = backend.algorithm
    monkeypatch.setattr(backend, "algorithm", lambda *a: passes.append(a[0]) or choose(*a))

    def story():
        with model.in_mode(True) if mode == "training" else model.evaluating():
            return [md.Tensor(model(x).numpy())]

    assert_as_if_unfused(story)
    assert passes.count("forward") == count
