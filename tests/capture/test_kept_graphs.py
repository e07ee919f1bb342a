"""On the CPU, predict keeps its graphs between calls. Only its speed may give that away."""

import copy
import gc
import pickle
import signal
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minidl as md
from minidl import nn, optim
from minidl.runtime import randomness
from tests.arrays import normal
from tests.capture.steps import Trainer

pytestmark = pytest.mark.accel

X, Y = normal(4, 12, 12, 16).astype("f"), np.arange(4) % 3


def network(seed=0):
    """Each of its layers has weights that a graph prepares: transformed, packed or folded."""
    md.seed(seed)
    layers = nn.Conv2D(32, 3), nn.BatchNorm(), nn.ReLU(), nn.Conv2D(32, 1), nn.GlobalAvgPool2D()
    return nn.Sequential(*layers, nn.Dense(3), input_shape=X.shape[1:])


def assert_predicts_plainly(model, times=4):
    for number in range(times):
        with model.evaluating():
            expected = model(X * number).numpy()
        np.testing.assert_array_equal(md.predict(model, X * number).outputs, expected)


def learn(model, optimizer, x):
    optimizer.zero_grad()
    md.cross_entropy(model(x), Y).backward()
    optimizer.step()


def load_into(model, folder):
    md.save(network(1), folder / "other.safetensors")
    md.load(folder / "other.safetensors", into=model)


CHANGES = {
    "assign": lambda model, _: model[0].weight.assign(normal(3, 3, 16, 32)),
    "in place": lambda model, _: md.no_grad()(model[3].weight.__imul__)(2),
    "statistics": lambda model, _: model(X + 1),
    "an optimizer's step": lambda m, _: learn(m, optim.SGD(m.parameters(), 1), X),
    "fit": lambda model, _: md.fit(model, (X, Y), batch_size=2, epochs=3),
    "load": load_into,
    "a setting": lambda model, _: setattr(model[1], "eps", 0.5),
    "another weight": lambda model, _: setattr(model[3], "weight", network(1)[3].weight),
    "another layer": lambda model, _: model.__setitem__(2, nn.Tanh()),
    "a user's layer": lambda model, _: model.__setitem__(2, lambda x: x * 2),
    "another type": lambda model, _: model.to(dtype="float64"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_prepared_weights_do_not_outlive_a_change(replays, tmp_path, name):
    model = network()
    assert_predicts_plainly(model)
    assert len(replays) == 2
    before = md.predict(model, X).outputs
    CHANGES[name](model, tmp_path)
    assert not np.array_equal(md.predict(model, X).outputs, before)
    assert_predicts_plainly(model)


@pytest.mark.parametrize("times", [1, 3])
def test_predict_takes_turns_with_a_replayed_step(replays, times):
    model = network()
    optimizer, step = optim.Adam(model.parameters()), md.capture(learn)
    for _ in range(3):
        before = len(replays)
        for _ in range(8):
            step(model, optimizer, md.Tensor(X))
        assert len(replays) > before
        assert_predicts_plainly(model, times)


class Child(nn.Module):
    def forward(self, x):
        return x


@pytest.mark.parametrize("calls", [1, 4])
@pytest.mark.parametrize("knows_its_parent", [False, True])
def test_graphs_die_with_their_model(calls, knows_its_parent):
    model = network()
    if knows_its_parent:
        model[2] = Child()
        model[2].parent = model
    assert_predicts_plainly(model, calls)
    refs = [weakref.ref(part) for part in (model, model[0].weight, model[0].weight.array)]
    del model
    gc.collect()
    assert [ref() for ref in refs] == [None] * 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_graphs_of_its_own(duplicate):
    model = network()
    assert_predicts_plainly(model)
    twin = duplicate(model)
    twin[0].weight.assign(normal(3, 3, 16, 32))
    assert_predicts_plainly(twin)
    assert_predicts_plainly(model)


def test_threads_share_a_kept_graph(replays):
    model = network()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_predicts_plainly, [model] * 12))
    assert replays


def test_memory_stays_flat():
    model, used = network(), []
    optimizer, step = optim.Adam(model.parameters()), md.capture(learn)
    for turn in range(12):
        if turn == 4:
            tracemalloc.start()
        for batch in 1, 2, 3, 4:  # more shapes than are kept
            for _ in range(3):
                md.predict(model, X[:batch])
        for _ in range(6):
            step(model, optimizer, md.Tensor(X))
        if turn in (7, 11):
            gc.collect()
            used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert used[1] - used[0] < 500_000


def test_ctrl_c_in_a_replay_ends_fit_after_that_step(replays, monkeypatch):
    models, new_key = [Trainer(md.capture).model for _ in range(2)], randomness.new_key
    pair = normal(60, 5, 5, 2), np.arange(60) % 3

    def interrupting():
        if len(replays) == 2:
            signal.raise_signal(signal.SIGINT)
        return new_key()

    md.seed(1)
    md.fit(models[0], pair, batch_size=6, steps_per_epoch=5, capture=False)
    md.seed(1)
    monkeypatch.setattr(randomness, "new_key", interrupting)  # dropout calls it mid-step
    assert md.fit(models[1], pair, batch_size=6).stopped
    for plain, ours in zip(*(model.state().values() for model in models), strict=True):
        np.testing.assert_array_equal(ours, plain)
