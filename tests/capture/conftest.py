import pytest

from tests.capture import steps
from tests.conftest import BACKENDS, on


@pytest.fixture(params=on("cpu", "emulated", "gpu"))
def either(request, monkeypatch):
    """Run the test on each back end that has graphs. Gives the device."""
    if request.param != "cpu":
        request.getfixturevalue(request.param)
    monkeypatch.setattr(steps, "device", BACKENDS[request.param])
    return steps.device


@pytest.fixture
def on_gpu(cuda, monkeypatch):
    monkeypatch.setattr(steps, "device", "cuda")
    return cuda
