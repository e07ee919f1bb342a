"""Receptive fields, against the pixels that really get a gradient."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minidl as md
from minidl import explain, nn
from tests.explain.networks import by_hand, picture

SHAPE = (45, 50, 2)


@pytest.fixture(autouse=True)
def _reference():
    with md.use_backend("reference"):
        yield


def reached(model, shape, row, column):
    """Which pixels get a gradient from one position of the output."""
    x = md.Tensor(picture(1, *shape), requires_grad=True)
    model.eval()(x)[0, row, column].sum().backward()
    return x.grad.numpy()[0].any(2)


def bounds(mask):
    rows, columns = np.nonzero(mask)
    return (rows.min(), columns.min(), rows.max() + 1, columns.max() + 1) if len(rows) else (0,) * 4


def edges(field):
    return field.top, field.left, field.bottom, field.right


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def blocks(draw, linear):
    def conv(padding, stride):
        size, dilation = draw(pairs(1, 3)), draw(pairs(1, 2))
        activation = None if linear else "relu"
        return nn.Conv2D(
            2, size, stride=stride, padding=padding, dilation=dilation, activation=activation
        )

    kind, stride = draw(st.sampled_from(["conv", "pool", "residual"])), draw(pairs(1, 2))
    if kind == "conv":
        return conv(draw(st.sampled_from(["valid", "same", 1, ((0, 3), (2, 0))])), stride)
    if kind == "pool":
        pool = nn.AvgPool2D if linear else nn.MaxPool2D
        return pool(draw(pairs(2, 3)), stride=stride, padding=draw(st.integers(0, 1)))
    main = nn.Sequential(conv("same", stride), nn.BatchNorm(), conv("same", 1))
    return nn.Residual(main, None if stride == (1, 1) else conv("same", stride))


@pytest.mark.parametrize("linear", [True, False])
@settings(max_examples=40)
@given(data=st.data())
def test_a_field_holds_every_gradient_and_without_activations_no_more(linear, data):
    layers = data.draw(st.lists(blocks(linear), min_size=1, max_size=3))
    model = nn.Sequential(*layers, input_shape=SHAPE)
    for weight in model.parameters():
        weight.assign(np.abs(weight.numpy()) + 0.1 if linear else weight)
    _, rows, columns, _ = model(picture(1, *SHAPE)).shape
    anywhere = data.draw(st.integers(0, rows - 1)), data.draw(st.integers(0, columns - 1))
    for position in (0, 0), (rows - 1, columns - 1), anywhere:
        field = explain.receptive_field(model, len(layers) - 1, position)
        mask = reached(model, SHAPE, *position)
        assert not (mask & ~field.mask).any()
        assert not linear or edges(field) == bounds(mask)


class Flip(md.Function):
    def forward(self, x):
        return x[:, ::-1]

    def backward(self, grad):
        return grad[:, ::-1]


@pytest.mark.parametrize(
    ("function", "tight"),
    [
        (lambda x: md.pad(x, [(0, 0), (2, 1), (0, 3), (0, 0)]), True),
        (lambda x: x[:, 3:, ::-2], True),
        (lambda x: x.transpose(0, 2, 1, 3), True),
        (lambda x: md.concatenate([x[:, 2:], x[:, :-2]], -1), True),
        (lambda x: x + x.mean((1, 2), keepdims=True), True),
        (lambda x: x + x.sum(2, keepdims=True), True),
        (lambda x: md.dense(x, np.ones((2, 3))), True),
        (lambda x: x + x.mean(), True),
        (lambda x: md.concatenate([x, x], 1), False),
        (Flip(), False),
    ],
)
def test_fields_pass_through_ops_called_by_hand(function, tight):
    class Wrapped(nn.Module):
        def forward(self, x):
            return function(x)

    model = nn.Sequential(Wrapped(), nn.AvgPool2D(2), input_shape=(10, 12, 2))
    field, mask = explain.receptive_field(model, 1, (1, 2)), reached(model, (10, 12, 2), 1, 2)
    assert mask.any() and not (mask & ~field.mask).any()
    assert not tight or edges(field) == bounds(mask)


def test_resnet18_has_the_known_sizes():
    """7 for the stem, +4 for its pool, then twice the stride so far for each 3x3 convolution."""
    model, x = md.models.resnet18(2).backbone[:6], picture(128, 128, 3)
    sizes = [explain.receptive_field(model, layer, x=x).size for layer in (0, 3, 4, 5)]
    assert sizes == [(7, 7), (11, 11), (43, 43), (99, 99)]


def test_a_layer_without_positions_sees_all_that_feeds_it():
    assert edges(explain.receptive_field(by_hand(), "out")) == (0, 0, 12, 14)


NEWER = {
    "transposed": lambda: nn.ConvTranspose2D(2, (4, 3), stride=(2, 3), padding=1, output_padding=1),
    "dilated": lambda: nn.ConvTranspose2D(2, 3, stride=2, dilation=2),
    "nearest": lambda: nn.Upsample2D(3),
    "bilinear": lambda: nn.Upsample2D(1.5, mode="bilinear"),
    "reflect": lambda: lambda x: md.pad(x, [(0, 0), (3, 1), (2, 4), (0, 0)], mode="reflect"),
    "layer norm": nn.LayerNorm,
    "group norm": lambda: nn.GroupNorm(2),
    "branches": lambda: nn.Concatenate(nn.Identity(), nn.Conv2D(2, (1, 5), padding="same")),
    "selection": lambda: lambda x: md.maximum(x, md.where(x > 0, x * 2, x).clip(-9, 9)),
    "split": lambda: lambda x: md.split(x, [2], axis=1)[1] * 2,
    "softmax down the rows": lambda: lambda x: md.softmax(x, axis=1),
}


@pytest.mark.parametrize("name", NEWER)
def test_fields_through_the_newer_layers(name):
    shape = 19, 21, 2
    layers = nn.Conv2D(4, 3, stride=2), NEWER[name](), nn.Conv2D(1, 2)
    model = nn.Sequential(*layers, input_shape=shape)
    rows, columns = model(picture(1, *shape)).shape[1:3]
    for row, column in (0, 0), (1, 2), (rows // 2, columns // 2), (rows - 1, columns - 1):
        field = explain.receptive_field(model, "2", (row, column))
        assert edges(field) == bounds(reached(model, shape, row, column))
