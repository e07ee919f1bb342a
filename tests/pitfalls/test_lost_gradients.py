import itertools

import numpy as np
import pytest

import minidl as md
from minidl import nn, optim
from tests.arrays import assert_close, leaf, normal
from tests.training.toys import assert_same, weights

PAIR = normal(8, 3), np.arange(8) % 2


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda x: np.einsum("i,i", x, x), "einsum.*a @ b"),
        (lambda x: np.hstack([x.detach(), x]), "np.concatenate"),
        (lambda x: np.sin(x), "sin would.*md.Function"),
        (lambda x: np.add.reduce(x), "reduce would"),
        (lambda x: np.linalg.norm(x, np.inf), "norm called in this way"),
        (lambda x: np.mean(x, dtype=float), "mean called in this way"),
        (lambda x: np.exp(x, out=np.ones(2)), "exp called in this way"),
        (lambda x: np.sum([x.sum(), x.max()]), "md.stack"),
        (lambda x: np.mean([x, x], axis=0), "md.stack"),
        (lambda x: np.std([x, x]), "md.stack"),
        (lambda x: np.linalg.norm([x, x]), "md.stack"),
        (lambda x: x * [x[0], x[1]], "md.stack"),
        (lambda x: md.dense(x, ([x[0], 1.0], [0.0, x[1]])), "md.stack"),
        (lambda x: md.mse(x, md.Tensor([x[1], x[0]])), "md.stack"),
        (lambda x: md.pad(x, 1, value=x[0]), "x - value"),
    ],
)
def test_what_would_drop_a_gradient_names_the_op_to_use(call, advice):
    x = leaf([1.0, -2.0])
    with pytest.raises(TypeError, match=advice):
        call(x)
    with md.no_grad():
        call(x)
    call(x.detach())


def test_a_list_of_tensors_given_to_a_function_of_one_s_own():
    class Scale(md.Function):
        def forward(self, x, factors):
            return x * np.array(factors)

        def backward(self, grad):
            return grad, None

    x = leaf([1.0, 2.0])
    with pytest.raises(TypeError, match=r"md\.stack"):
        Scale()(x, [x[0], x[1]])


def test_the_advice_gives_the_true_gradient():
    w = leaf([1.0, 2.0])
    (w * md.stack([w[0], w[1]])).sum().backward()
    assert_close(w.grad, [2, 4])
    x = leaf([3.0, -4.0])
    mask = x > 0
    ((mask * x + (1 - mask) * 0.1 * x).sum() + (x**2).sum().sqrt()).backward()
    assert_close(x.grad, [1 + 0.6, 0.1 - 0.8])


def test_losses_can_be_averaged_after_their_backward_pass():
    losses = [leaf([1.0, n]).sum() for n in (1.0, 3.0)]
    for loss in losses:
        loss.backward()
    assert np.mean(losses) == 3


def test_reading_keeps_working():
    w = leaf([[1.0, 2.0], [4.0, 3.0]])
    assert np.allclose(w, np.asarray(w)) and np.array_equal(np.zeros_like(w), 0 * w)
    assert (np.argmax(w), np.shape(w), np.mean(w > 1)) == (2, (2, 2), 0.75)
    assert np.histogram(w, 2)[0].tolist() == [2, 2]
    axes = md.plots.figure(2, 2).add_subplot()
    assert axes.imshow(w).get_array().sum() == 10
    assert [bar.get_height() for bar in axes.bar([0, 1], w[0])] == [1, 2]
    assert axes.plot(w[1])[0].get_xydata()[:, 1].tolist() == [4, 3]
    w.assign([w[1], w[0]])
    assert_close(w, [[4, 3], [1, 2]])


def test_numpy_functions_that_only_call_methods_keep_the_graph():
    x = leaf(normal(2, 3, 4))
    assert md.gradcheck(lambda x: np.flip(np.moveaxis(np.transpose(x, (1, 0, 2)), 0, 2), 1), x)


class Net(nn.Module):
    def __init__(self, between):
        self.first, self.last, self.between = nn.Dense(3).build((3,)), nn.Dense(2), between

    def forward(self, x):
        return self.last(self.between(self, x))


@pytest.mark.parametrize(
    "between",
    [
        lambda net, x: x,
        lambda net, x: net.first(x).detach(),
        lambda net, x: np.maximum(net.first(x).numpy(), 0),
        lambda net, x: md.Tensor(net.first(x)),
    ],
)
def test_fit_names_a_layer_that_the_loss_never_reaches(between):
    model = Net(between).build((3,))
    before = weights(model)
    with pytest.raises(ValueError, match=r"reaches first\.weight, first\.bias: .*freeze"):
        md.fit(model, PAIR)
    assert_same(weights(model), before)
    assert md.fit(model, PAIR, optimizer=optim.SGD(model.last.parameters())).epochs == 1
    model.first.freeze()
    assert md.fit(model, PAIR).epochs == 1


def test_a_layer_that_training_skips_now_and_then_is_reached():
    skips = itertools.cycle([True, False])
    model = Net(lambda net, x: x if net.training and next(skips) else x + net.first(x)).build((3,))
    before = model.first.weight.numpy()
    md.fit(model, PAIR, batch_size=4)
    assert (model.first.weight.numpy() != before).any()


FIRST_OPS = {
    "conv": lambda x: md.conv2d(x, normal(3, 3, 2, 2)),
    "norm": lambda x: md.batch_norm(x, np.ones(2), np.zeros(2), training=True),
}


@pytest.mark.parametrize("first", FIRST_OPS)
@pytest.mark.parametrize(("one", "other"), list(itertools.permutations(range(3), 2)))
def test_a_graph_serves_one_backward_on_every_back_end(device, first, one, other):
    steps = [FIRST_OPS[first](leaf(normal(1, 6, 6, 2), device))]
    steps += [md.relu(steps[0])]
    steps += [md.max_pool2d(steps[1], 2)]
    steps[one].sum().backward()
    with pytest.raises(RuntimeError, match="already freed"):
        steps[other].sum().backward()
