import pytest

from minidl_kernels.lab import measure, roofline


@pytest.fixture
def light_bench(monkeypatch, tmp_path):
    """Lets `minidl bench` run quickly, in an empty folder."""
    monkeypatch.setattr(roofline, "STREAM_FLOATS", 1 << 16)
    monkeypatch.setattr(measure, "keep_freed_memory", lambda: None)  # it lasts for the process
    monkeypatch.chdir(tmp_path)
