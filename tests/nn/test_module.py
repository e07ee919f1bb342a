import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minidl as md
from minidl import nn, optim
from tests.arrays import assert_close, leaf, normal


class Net(nn.Module):
    def __init__(self):
        self.blocks = [nn.Dense(3), {"norm": nn.BatchNorm()}]
        self.again = self.blocks[0]
        self.gain, self.offset = leaf(2.0), md.Tensor(1.0)

    def forward(self, x):
        self.latest = self.blocks[1]["norm"](self.again(x))
        return self.latest * self.gain + self.offset


def small(device="cpu"):
    return nn.Sequential(
        nn.Conv2D(4, 3, activation="relu"),
        nn.MaxPool2D(2),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Dense(2),
        input_shape=(8, 8, 3),
    ).to(device)


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = md.cross_entropy(model(normal(6, 8, 8, 3)), [0, 1] * 3)
        loss.backward()
        optimizer.step()
    return loss.item()


def test_parameters_are_found_in_lists_and_dicts_once_each():
    model = Net().build((2,))
    weights = [f"blocks.{layer}.{name}" for layer in ("0", "1.norm") for name in ("weight", "bias")]
    assert list(model.named_parameters()) == ["gain", *weights]
    constants = {"offset", "blocks.1.norm.running_mean", "blocks.1.norm.running_var"}
    assert set(model.state()) == {"gain", *weights, *constants}


def test_an_unbuilt_layer_says_what_to_call():
    with pytest.raises(RuntimeError, match=r"blocks\.0 .*build\(input_shape\)"):
        Net().parameters()
    with pytest.raises(AttributeError, match="build"):
        _ = nn.Dense(2).weight


def test_building_changes_no_mode_or_statistic():
    model = Net()
    model.blocks[0].eval()
    model.build((2,))
    assert [module.training for module in model.modules()] == [True, False, True]
    assert (model.blocks[1]["norm"].running_var.numpy() == 1).all()


def test_a_small_network_learns_and_one_seed_gives_one_run(device):
    runs = []
    for _ in range(2):
        md.seed(3)
        model = small(device)
        assert train(model, optim.Adam(model.parameters(), lr=0.02), 30) < 0.05
        runs.append([w.numpy().tobytes() for w in model.parameters()])
    assert runs[0] == runs[1]


def test_frozen_layers_stay_until_unfrozen(device):
    model = small(device)
    optimizer = optim.SGD(model.parameters(), momentum=0.9, weight_decay=0.1)
    train(model, optimizer, 1)
    model[0].freeze()
    body, head = model[0].weight.numpy(), model[-1].weight.numpy()
    train(model, optimizer, 2)
    assert model[0].weight.grad is None and (model[0].weight.numpy() == body).all()
    assert (model[-1].weight.numpy() != head).all() and len(model.parameters()) == 4
    model.unfreeze()
    train(model, optimizer, 1)
    assert (model[0].weight.numpy() != body).all()


def test_a_layer_frozen_before_it_is_built_stays_frozen():
    assert not nn.Dense(2).freeze().build((2,)).weight.requires_grad


def test_an_optimizer_follows_its_model_to_another_type():
    model = small()
    optimizer = optim.Adam(model.parameters())
    train(model, optimizer, 1)
    before = model.to(dtype="float64")[0].weight.numpy()
    train(model, optimizer, 1)
    assert {w.dtype.name for w in model.parameters()} == {"float64"}
    assert (model[0].weight.numpy() != before).any()


def test_a_float64_model_keeps_the_precision_of_an_array():
    layer = nn.Dense(1, init=lambda shape, _: np.ones(shape)).build((1,)).to(dtype="float64")
    assert layer(np.array([[1 + 1e-12]])).item() == 1 + 1e-12


def test_a_deep_copy_trains_alone():
    model = small()
    twin, before = copy.deepcopy(model), model[0].weight.numpy()
    train(twin, optim.SGD(twin.parameters()), 1)
    assert model[0].weight.grad is None and (model[0].weight.numpy() == before).all()
    assert (twin[0].weight.numpy() != before).any()


def test_a_slice_shares_its_layers():
    model, x = small().eval(), normal(2, 8, 8, 3)
    assert model[:2][0] is model[0] and len(model[2:]) == 3
    assert_close(model[2:](model[:2](x)), model(x))


def test_a_shape_error_names_the_layer_what_it_expected_and_what_it_got():
    model = nn.Sequential(nn.ReLU(), small())
    with pytest.raises(md.ShapeError, match=r"^layer 1\.4 \(Dense\): .*\(batch, 36\).*\(2, 64\)"):
        model(normal(2, 10, 10, 3))
    with pytest.raises(md.ShapeError, match=r"^Residual: .*\(1, 1\).*\(1, 2\)"):
        nn.Residual(nn.Dense(1))(normal(1, 2))


def test_an_observer_sees_each_call_while_it_is_set():
    model, seen = small(), []

    def observer(module, inputs, run):
        output = run(*inputs)
        seen.append((module, output.shape))
        return output

    with nn.observe(observer):
        model(normal(2, 8, 8, 3))
    model(normal(2, 8, 8, 3))
    shapes = [(2, 6, 6, 4), (2, 3, 3, 4), (2, 36), (2, 36), (2, 2), (2, 2)]
    assert seen == list(zip([*model, model], shapes))


def test_a_passing_mode_belongs_to_one_thread():
    model, inside, left = small(), threading.Event(), threading.Event()

    def evaluate():
        with model.evaluating():
            inside.set()
            left.wait()
            return model[3].training

    with ThreadPoolExecutor(1) as pool:
        with model.evaluating():
            other = pool.submit(evaluate)
            inside.wait()
        meanwhile = model[3].training
        left.set()
    assert (meanwhile, other.result(), model[3].training) == (True, False, True)


def test_multiply_adds():
    assert small()[0].multiply_adds((6, 6, 4)) == 6 * 6 * 4 * 27
    assert nn.BatchNorm().build((4,)).multiply_adds((4,)) == 0


def test_other_frameworks_attributes_are_not_silently_ignored():
    layer = nn.Dense(2).build((3,))
    for owner, name, instead in [
        (layer, "trainable", "freeze"),
        (layer, "requires_grad", "freeze"),
        (layer.weight, "data", "assign"),
        (optim.SGD(layer.parameters()), "learning_rate", "lr"),
    ]:
        with pytest.raises(AttributeError, match=instead):
            setattr(owner, name, 0)


class Projection(nn.Module):
    def __init__(self, trained=False):
        self.matrix = md.Tensor(np.random.default_rng().random((3, 2)), requires_grad=trained) / 3

    def forward(self, x):
        return x @ self.matrix


def test_a_constant_computed_in_init_is_saved(tmp_path):
    model, x = Projection(), normal(2, 3)
    md.save(model, tmp_path / "model")
    assert_close(md.load(tmp_path / "model", into=Projection())(x), model(x))


def test_a_parameter_scaled_in_init_is_refused():
    with pytest.raises(ValueError, match="matrix is computed from a parameter"):
        Projection(trained=True)


def test_a_weight_cannot_be_replaced_by_something_that_is_never_trained():
    layer = nn.Dense(2).build((3,))
    for values in np.ones((3, 2)), layer.weight * 0.5:
        with pytest.raises(TypeError, match="assign"):
            layer.weight = values
    assert list(layer.named_parameters()) == ["weight", "bias"]


def test_an_input_that_forward_keeps_is_not_saved():
    class Watcher(nn.Module):
        def forward(self, x):
            self.seen = x
            return x

    assert Watcher().build((3,)).state() == {}
