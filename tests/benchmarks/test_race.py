"""Contenders are timed only if they compute the same thing."""

import json
import sys
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

from benchmarks.__main__ import main
from benchmarks.conditions import Crowded, compare
from benchmarks.contenders import CONTENDERS, with_minidl
from benchmarks.networks import Conv, Dense, Dropout, Network, Pool, basic_block, fresh_weights
from benchmarks.newer_networks import gate, inverted_residual
from benchmarks.race import LEAST_TURNS, Arena, disagreement, hopeless, on_disk
from benchmarks.results import ratio
from benchmarks.tasks import Settings, Task
from benchmarks.worker import Service, sample
from tests.conftest import require

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")

LAYERS = (
    *(Conv(8, 3, padding=1), "relu", Pool("max", 3, 2, 1), basic_block(16, 2)),
    *inverted_residual(16, 16, 2, 3, 1, "silu", gate(32, 4, "relu6")),
    *(Conv(16, 2, groups=16), "tanh", "flatten", Dropout(0.5), Dense(3)),
)
NETWORK = Network((11, 11, 2), LAYERS, optimizer="momentum", lr=0.1)


def task_for(network, kind="train"):
    x = np.random.default_rng(0).random((4, *network.input_shape), np.float32)
    return Task(kind, network, fresh_weights(network), [(x, np.array([0, 1, 2, 1]))])


def evidence(task):
    job = with_minidl.train(task, Settings(1))
    return [sample(values) for values in job.evidence(job.step(0))]


@pytest.mark.parametrize(
    "peer", ["torch-tuned", "torch-frozen", "keras-tuned", "onnxruntime", "openvino"]
)
def test_every_framework_builds_the_same_network(peer):
    require(find_spec("torch"), "PyTorch")
    if not find_spec(CONTENDERS[peer].framework):
        pytest.skip(f"{peer} is not installed")
    with closing(Arena(["minidl", peer], Settings(1), {}, budget=0)) as arena:
        for kind in ["infer"] if CONTENDERS[peer].frozen else ["train", "infer"]:
            row = arena.race(kind, task_for(NETWORK, kind))
            assert not row.failed
            assert row.errors["minidl"] < 1e-3
            assert [len(row.samples[name]) for name in ("minidl", peer)] == [LEAST_TURNS] * 2


@pytest.mark.parametrize("optimizer", ["momentum", "adam"])
def test_a_wrong_update_or_loss_is_caught(optimizer):
    task = task_for(replace(NETWORK.without_dropout(), optimizer=optimizer))
    right = evidence(task)
    assert disagreement(task, evidence(task), right) == 0
    too_far = evidence(replace(task, network=replace(task.network, lr=0.12)))
    with pytest.raises(RuntimeError, match="result 1 differs"):
        disagreement(task, too_far, right)
    for loss in right[0] * 1.01, right[0] * np.nan:
        with pytest.raises(RuntimeError, match="result 0 differs"):
            disagreement(task, [loss, *right[1:]], right)


def test_reset_restores_the_fresh_weights():
    job = with_minidl.train(task_for(NETWORK.without_dropout()), Settings(1))
    first, second = job.step(0).item(), job.step(0).item()
    job.reset()
    assert second != first == job.step(0).item()


@pytest.mark.accel
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_checked_step_and_the_turns_are_replays(cuda, monkeypatch, device):
    monkeypatch.setattr("minidl.set_threads", lambda count: None)  # it would outlast the test
    service = Service("minidl", Settings(1, device, captured=True))
    network = Network((6,), (Dense(4), "tanh", Dense(3)), optimizer="adam")
    with on_disk(task_for(network)) as path:
        service.prepare(path)
    service.job.warm_up()
    called = set()
    sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_qualname))
    try:
        service.job.evidence(service.job.step(0))
        service.turn(2), service.turn(2)
    finally:
        sys.setprofile(None)
    assert "Service.run" in called
    assert "trainer.<locals>.step" not in called


def test_a_crowded_worker_is_timed_against_an_idle_one():
    with closing(Arena(["minidl"], Settings(1), {}, budget=0)) as arena:
        task = task_for(Network((6,), (Dense(3),)), "infer")
        with closing(Crowded(CONTENDERS["minidl"], arena.settings, {})) as crowded:
            sides = {"idle": (arena.worker("minidl"), task), "busy": (crowded, task)}
            row = compare(arena, "predict", sides)
    assert ratio(vars(row)) == row.values["idle"] / row.values["busy"]


def test_only_a_slow_and_costly_peer_is_cut_short():
    times = {"minidl": 9.0, "torch": 4.0, "torch-tuned": 1.2, "keras": 3.0}
    assert [name for name in times if hopeless(name, times)] == ["torch"]
    assert not hopeless("torch", {"torch": 0.5, "torch-tuned": 0.01})


def test_a_contender_that_fails_is_recorded_and_not_timed():
    broken = replace(task_for(NETWORK), weights=[np.zeros(1, np.float32)])
    with closing(Arena(["minidl"], Settings(1), {}, budget=0)) as arena:
        row = arena.race("broken", broken)
    assert "expected values of shape" in row.failed["minidl"]
    assert not row.values


def test_the_command_keeps_every_seed_in_one_file(tmp_path, capsys):
    path = tmp_path / "results.json"
    for seed in "121":
        main([*f"tiny -r on.1.values -c minidl --budget 0 --seed {seed} --json".split(), str(path)])
    rows = json.loads(path.read_text())["rows"]
    assert [(row["section"], row["seed"]) for row in rows] == [("tiny", 1), ("tiny", 2)]
    assert "60 ops on 1 values (µs per op): minidl " in capsys.readouterr().out
    with pytest.raises(SystemExit, match="no row matches"):
        main(["tiny", "-r", "nothing", "-c", "minidl", "--json", str(path)])
