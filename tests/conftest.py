"""Fixtures that every test may use."""

import importlib
import importlib.util
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import minidl as md
from minidl.accel.capturing.recording import Recording
from minidl.cli import main
from tests.kernels.cuda import devices

pytest_plugins = ["tests.stages"]

# Each back end, with the device whose tensors it computes. The shared tests run on all of them.
BACKENDS = {"reference": "cpu", "im2col": "cpu", "cpu": "cpu", "emulated": "cuda", "gpu": "cuda"}

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,  # a kernel's first call compiles it
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=400)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def require(present, what):
    """Skip the test if something optional is missing. CI provides everything, so there it fails."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="session")
def torch():
    """PyTorch, as an outside oracle."""
    require(importlib.util.find_spec("torch"), "PyTorch")
    module = importlib.import_module("torch")
    module.set_num_threads(1)
    return module


@pytest.fixture(scope="session")
def onnx():
    require(importlib.util.find_spec("onnx"), "ONNX")
    return importlib.import_module("onnx")


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real data sets."""
    require(os.environ.get("MINIDL_DATA"), "MINIDL_DATA, the folder of data sets")
    return Path(os.environ["MINIDL_DATA"])


@pytest.fixture
def emulated():
    """The CUDA back end with its kernels built for the host, in place as the "cuda" device."""
    require(devices.can_emulate(), "g++ and CuPy, to emulate a GPU")
    with devices.emulating() as backend:
        yield backend


@pytest.fixture
def gpu():
    """The CUDA back end on a real GPU. With none the test is skipped, in CI too."""
    return devices.real_backend()


@pytest.fixture
def replays(monkeypatch):
    """Has an item for each launch of a captured graph, on either device."""
    launched, replay = [], Recording.replay

    def counted(recording, arguments):
        launched.append(recording.backend.device)
        return replay(recording, arguments)

    monkeypatch.setattr(Recording, "replay", counted)
    return launched


def on(*names):
    """Back ends as a fixture's parameters, so that `-m gpu` selects the tests that need one."""
    return [pytest.param(name, marks=[pytest.mark.gpu] * (name == "gpu")) for name in names]


@pytest.fixture(params=on("emulated", "gpu"))
def cuda(request):
    """Run the test on both. Gives the back end."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=on(*BACKENDS))
def device(request):
    """Run the test once on each back end. Gives the device to make tensors on."""
    device = BACKENDS[request.param]
    if device == "cuda":
        request.getfixturevalue(request.param)
    with md.use_backend(request.param if device == "cpu" else "cpu"):
        yield device


@pytest.fixture(autouse=True)
def _seeded():
    md.seed(0)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder. Gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more):
        try:
            with md.use_backend("reference"):
                status = main([*line.split(), *map(str, more)])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
