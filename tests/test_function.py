"""A user's own op, and gradcheck as the way to test one."""

import numpy as np
import pytest

import minidl as md
from minidl import nn
from tests.arrays import assert_close, leaf, normal


class Product(md.Function):
    def __init__(self, spoil=lambda da, db: (da, db)):
        self.spoil = spoil

    def forward(self, a, b):
        self.a, self.b = a, b
        return a * b

    def backward(self, grad):
        return self.spoil(grad * self.b, grad * self.a)


def test_one_instance_can_be_called_many_times(device):
    product = Product()
    a, b = leaf(normal(2, 3), device), leaf(normal(2, 3, seed=1), device)
    assert md.gradcheck(lambda a, b: product(product(a, b), a), a, b)


def test_integers_and_options_arrive_as_they_were_given():
    class Pick(md.Function):
        def forward(self, x, places, axis, name):
            assert (axis, type(axis), name) == (0, int, "first")
            self.places, self.zeros = places, np.zeros_like(x)
            return x.take(places, axis)

        def backward(self, grad):
            self.zeros[self.places] = grad
            return self.zeros, None, None, None

    x, places = leaf([5, 6, 7]), np.array([2, 0])
    y = Pick()(x, places, 0, "first")
    places[:] = 1
    y.backward([1, 2])
    assert_close(y, [7, 5])
    assert_close(x.grad, [2, 0, 1])


def test_an_op_cannot_write_to_its_input():
    class Vandal(Product):
        def forward(self, x):
            x += 1
            return x

    x = leaf([1])
    with pytest.raises(ValueError, match="read-only"):
        Vandal()(x)
    assert x.item() == 1


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda da, db: da, "Product.backward gave 1 gradients for 2 inputs"),
        (lambda da, db: (da, db.T), r"shape \(3, 2\) for input 1, which has shape \(2, 3\)"),
    ],
)
def test_malformed_gradients_are_named(spoil, message):
    y = Product(spoil)(leaf(normal(2, 3)), leaf(normal(2, 3)))
    with pytest.raises(ValueError, match=message):
        y.sum().backward()


def one_element_off(da, db):
    db[1, 2] *= 1.01
    return da, db


@pytest.mark.parametrize(
    "spoil, place",
    [
        (one_element_off, r"input 1 is wrong at element \(1, 2\)"),
        (lambda da, db: (None, db), r"input 0 is wrong at element \(0, 0\): backward gives 0,"),
        (lambda da, db: (da * np.nan, db), "input 0 .* gives nan"),
        (lambda da, db: (da[::-1], db), "input 0"),
    ],
)
def test_gradcheck_catches_a_planted_fault(device, spoil, place):
    with pytest.raises(AssertionError, match=place):
        md.gradcheck(Product(spoil), leaf(normal(2, 3), device), leaf(normal(2, 3) + 1, device))


def test_gradcheck_names_a_modules_parameter():
    class Scale(nn.Module):
        def __init__(self):
            self.gain = leaf(normal(2, 3))

        def forward(self, x):
            return Product(one_element_off)(x, self.gain)

    with pytest.raises(AssertionError, match=r"0\.gain is wrong at element \(1, 2\)"):
        md.gradcheck(nn.Sequential(Scale()), normal(2, 3))


def test_gradcheck_leaves_no_trace():
    model = nn.Sequential(nn.Dense(3), nn.BatchNorm(), nn.Dropout(0.5), input_shape=(2,))
    x, before = leaf(normal(4, 2)), {name: t.numpy() for name, t in model.state().items()}
    md.seed(1)
    with md.no_grad():
        assert md.gradcheck(model, x)
    drawn = md.dropout(np.ones(50), 0.5, training=True)
    md.seed(1)
    assert_close(drawn, md.dropout(np.ones(50), 0.5, training=True))
    for name, tensor in model.state().items():
        assert tensor.grad is None and tensor.dtype == np.float32
        assert (tensor.numpy() == before[name]).all()
    assert x.grad is None


def test_gradcheck_never_passes_by_checking_nothing():
    assert md.gradcheck(md.cross_entropy, normal(2, 3), np.array([0, 2]))
    with pytest.raises(ValueError, match="nothing to check"):
        md.gradcheck(md.relu, np.array([1, 2]))
    with pytest.raises(ValueError, match="samples"):
        md.gradcheck(md.relu, normal(2), samples=0)
    with pytest.raises(AssertionError):
        md.gradcheck(lambda x: x.detach(), normal(2))
