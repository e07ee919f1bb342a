import numpy as np
import pytest

import minidl as md
from minidl import nn
from tests.arrays import assert_close, normal

LAYERS = [
    nn.Conv2D(4, 3),
    nn.Conv2D(4, 3, stride=2, padding="same", groups=2, use_bias=False, activation="tanh"),
    nn.Dense(3),
    nn.Dense(3, use_bias=False, activation="softmax"),
    nn.BatchNorm(),
    nn.BatchNorm().eval(),
    nn.MaxPool2D(3, stride=2, padding=1),
    nn.AvgPool2D(2),
    nn.GlobalAvgPool2D(),
    nn.Dropout(0.3),
    nn.Flatten(),
    nn.ReLU(),
    nn.Tanh(),
    nn.Sigmoid(),
    nn.Softmax(),
    nn.Residual(nn.Conv2D(4, 3, padding="same"), activation="relu"),
]
NETWORKS = {
    "plain": nn.Sequential(
        nn.Conv2D(4, 3, activation="relu"),
        nn.MaxPool2D(2),
        nn.Conv2D(4, 3, padding="same", activation="tanh"),
        nn.AvgPool2D(2),
        nn.Flatten(),
        nn.Dense(20, activation="relu"),
        nn.Dropout(0.25),
        nn.Dense(3, activation="softmax"),
    ),
    "residual": nn.Sequential(
        nn.Conv2D(4, 3, use_bias=False),
        nn.BatchNorm(),
        nn.ReLU(),
        nn.Residual(
            nn.Sequential(nn.Conv2D(6, 3, stride=2, padding="same"), nn.BatchNorm()),
            nn.Conv2D(6, 1, stride=2),
            activation="relu",
        ),
        nn.GlobalAvgPool2D(),
        nn.Dense(3),
    ),
}


@pytest.mark.parametrize("layer", LAYERS, ids=repr)
def test_gradients_of_each_layer(device, layer):
    assert md.gradcheck(layer, md.Tensor(normal(2, 6, 5, 4), device=device), samples=15)


@pytest.mark.parametrize("name", NETWORKS)
def test_gradients_through_a_network_and_its_loss(device, name):
    class Loss(nn.Module):
        def __init__(self):
            self.network = NETWORKS[name]

        def forward(self, x, labels):
            return md.cross_entropy(self.network(x), labels)

    x = md.Tensor(normal(3, 10, 10, 3), device=device)
    assert md.gradcheck(Loss(), x, [0, 2, 1], samples=8)


def test_batch_norm_statistics_match_pytorch(device, torch):
    ours, theirs = nn.BatchNorm(momentum=0.2), torch.nn.BatchNorm2d(5, momentum=0.2)
    for step in range(6):
        ours.train(step < 5)
        theirs.train(step < 5)
        x = (normal(3, 4, 2, 5, seed=step) * 3 + step).astype("float32")
        expected = theirs(torch.tensor(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        assert_close(ours(md.Tensor(x, device=device)), expected.detach().numpy())
        assert_close(ours.running_mean, theirs.running_mean.numpy())
        assert_close(ours.running_var, theirs.running_var.numpy())


def test_batch_norm_of_values_far_from_zero(device):
    y = nn.BatchNorm()(md.Tensor(normal(4000, 2) + 1e4, device=device)).numpy()
    assert_close(y.std(0), [1, 1], 1e-3)
    assert_close(y.mean(0), [0, 0], 1e-2)


def test_frozen_batch_norm_keeps_its_statistics():
    layer = nn.BatchNorm().build((3,)).freeze()
    assert_close(layer(normal(5, 3)), normal(5, 3), 1e-4)
    assert (layer.running_mean.numpy() == 0).all() and (layer.running_var.numpy() == 1).all()


@pytest.mark.parametrize(
    "layer, shape, fans",
    [(nn.Dense(60), (40,), 40 + 60), (nn.Conv2D(20, (3, 2)), (5, 5, 10), 6 * (10 + 20))],
)
def test_weights_start_glorot_uniform_and_biases_at_zero(layer, shape, fans):
    weight, limit = layer.build(shape).weight.numpy(), (6 / fans) ** 0.5
    assert 0.98 * limit < abs(weight).max() <= limit
    assert weight.std() == pytest.approx(limit / 3**0.5, rel=0.05)
    assert abs(weight.mean()) < 0.1 * limit and not layer.bias.numpy().any()


@pytest.mark.parametrize(
    "init, deviation",
    [
        ("he_normal", 0.1),
        ("he_uniform", 0.1),
        ("normal", 1),
        ("zeros", 0),
        (lambda shape, generator: generator.normal(0, 3, shape), 3),
    ],
)
def test_other_initial_weights(init, deviation):
    weight = nn.Dense(20, init=init).build((200,)).weight
    assert weight.numpy().std() == pytest.approx(deviation, rel=0.05)


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda: nn.Conv2D(3, 16, 5), "positional"),
        (lambda: nn.Dense(784, 10), "positional"),
        (lambda: nn.MaxPool2D(2, 2), "positional"),
        (lambda: nn.Dense(2.5), "units"),
        (lambda: nn.Conv2D(4, 3, stride=0), "stride"),
        (lambda: nn.Conv2D(4, 3, padding="full"), "padding"),
        (lambda: nn.Conv2D(4, 3, groups=3), "groups"),
        (lambda: nn.MaxPool2D(2, stride=-1), "stride"),
        (lambda: nn.Dense(2, activation="mish"), "mish"),
        (lambda: nn.Dense(2, init="xavier"), "xavier"),
        (lambda: nn.BatchNorm(momentum=2), "momentum"),
        (lambda: nn.Sequential(nn.ReLU), "expected a layer"),
        (lambda: nn.Dense(2).build(784), "input_shape"),
    ],
)
def test_mistakes_fail_at_once(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28), (3, 48, 64)])
def test_channels_first_is_refused_built_or_not(shape):
    with pytest.raises(md.ShapeError, match="NCHW"):
        nn.Sequential(nn.Conv2D(4, 3, padding="same"), input_shape=shape)
    with pytest.raises(md.ShapeError, match="NCHW"):
        nn.Conv2D(4, 3).build((*shape[1:], shape[0]))(normal(2, *shape))
    with pytest.raises(md.ShapeError, match="NCHW"):
        nn.Sequential(nn.Flatten(), input_shape=(*shape[1:], shape[0]))(normal(2, *shape))


def test_a_flat_feature_map_is_not_taken_for_channels_first():
    model = nn.Sequential(nn.Conv2D(16, 3), nn.Conv2D(2, 3), input_shape=(5, 18, 1))
    assert model[1].weight.shape == (3, 3, 16, 2)


def test_a_layer_takes_a_list():
    assert_close(nn.Dense(1, init=lambda shape, _: np.ones(shape))([[1, 2]]), [[3]])
