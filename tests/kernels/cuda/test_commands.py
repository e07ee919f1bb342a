"""The commands that take a GPU."""

import json
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

from benchmarks.networks import Dense, Network, fresh_weights
from benchmarks.race import on_disk
from benchmarks.tasks import Settings, Task
from benchmarks.worker import Service
from minidl import cli
from minidl_kernels.lab import roofline
from tests.arrays import normal
from tests.kernels.cuda import __main__ as check

SAMPLE_TESTS = """
import pytest
def test_good(): pass
def test_bad(): assert False
def test_absent(): pytest.skip()
"""
SLOW_BENCHMARK = """
import pathlib, sys, time
pathlib.Path(sys.argv[-1]).write_text('{"rows": [1]}')
time.sleep(600)
"""


def test_train_predict_and_info(cuda, tmp_path, capsys):
    pixels = np.random.default_rng(0).integers(0, 60, (10, 16, 16, 3), np.uint8)
    for name, level in {"dark": 0, "light": 190}.items():
        (tmp_path / "pictures" / name).mkdir(parents=True)
        for number, picture in enumerate(pixels):
            Image.fromarray(picture + level).save(tmp_path / "pictures" / name / f"{number}.png")
    model, picture = str(tmp_path / "model.safetensors"), str(tmp_path / "pictures/dark/0.png")
    options = ["-o", model, "--size", "16", "--epochs", "1", "--device", "cuda"]
    assert not cli.main(["train", str(tmp_path / "pictures"), *options])
    printed = []
    for device in "cuda", "cpu":
        capsys.readouterr()
        assert not cli.main(["predict", model, picture, "--device", device])
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] and "0.png" in printed[0]
    assert not cli.main(["info"])
    assert cuda.describe()["gpu"] in capsys.readouterr().out


def test_bench_climbs_the_gpu_ladder(cuda, capsys, monkeypatch):
    monkeypatch.setattr(roofline, "measure_limits", lambda *_: roofline.Limits(1, 1))  # it is slow
    if find_spec("torch") and "emulated" in cuda.describe()["gpu"]:  # it cannot read those arrays
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    problem = ["--batch", "1", "--input", "6x6x4", "--filters", "4", "--milliseconds", "1"]
    assert not cli.main(["bench", "--device", "cuda", *problem])
    printed = capsys.readouterr().out
    assert "cuda-im2col" in printed and "weight-grad" in printed and "failed" not in printed


def test_the_gpu_check_reports_failures_and_overruns(emulated, tmp_path, monkeypatch):
    (tmp_path / "test_sample.py").write_text(SAMPLE_TESTS)
    (tmp_path / "slow.py").write_text(SLOW_BENCHMARK)
    run = check.run
    monkeypatch.setattr(check, "ROOT", tmp_path)
    monkeypatch.setattr(check, "TESTS", ["pytest", "-p", "no:hypothesispytest"])
    monkeypatch.setattr(check, "BENCHMARK", ["slow"])
    monkeypatch.setattr(check, "run", lambda what, limit: run(what, 2 if "slow" in what else limit))
    assert check.main(["--json", str(tmp_path / "out/gpu.json")]) == 1
    found = json.loads((tmp_path / "out/gpu.json").read_text())
    assert found["device"] == emulated.describe() and found["tests"]["passed"] == 1
    assert found["tests"]["failed"] == ["test_sample.test_bad"]
    assert found["tests"]["skipped"] == ["test_sample.test_absent"]
    assert found["benchmark"]["timed_out"] and found["benchmark"]["results"] == {"rows": [1]}


def test_the_gpu_check_does_not_pass_for_want_of_a_gpu(monkeypatch, tmp_path):
    def no_gpu(name):
        raise OSError("no GPU")

    monkeypatch.setattr(check, "get_backend", no_gpu)
    with pytest.raises(SystemExit, match="no GPU"):
        check.main(["--json", str(tmp_path / "gpu.json")])


@pytest.mark.parametrize("kind", ["train", "infer"])
def test_the_benchmark_checks_a_replay_from_the_same_start_and_times_it(cuda, monkeypatch, kind):
    monkeypatch.setattr("minidl.set_threads", lambda count: None)  # it would outlast the test
    network = Network((6,), (Dense(4), "tanh", Dense(3)), optimizer="rprop", lr=0.1)
    task = Task(kind, network, fresh_weights(network), [(normal(5, 6), np.arange(5) % 3)])
    services = [Service("minidl", Settings(1, "cuda", captured=c)) for c in (False, True)]
    with on_disk(task) as path:
        for service in services:
            service.prepare(path)
    for plain, replayed in zip(*(service.first_step() for service in services), strict=True):
        np.testing.assert_array_equal(replayed, plain)
    assert all(service.turn(2) > 0 for service in services)
