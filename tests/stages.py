"""The tests run in two stages: `make test` takes the quick ones, and `make test-rest` the others.

This plugin remembers what the first stage passed, and ends a run by saying what it skipped.
"""

from collections import Counter

import pytest

from minidl import accel

PASSED = "minidl/passed"  # a key in pytest's cache
# Words in the reason for a skip, with what those tests need and how to get it.
REMEDIES = {
    "slow": "slow: make test-rest",
    "PyTorch": "need PyTorch: .venv/bin/pip install torch",
    "Keras": "need Keras: .venv/bin/pip install -e '.[bench]'",
    "ONNX": "need ONNX: .venv/bin/pip install -e '.[onnx]' onnxruntime onnxscript",
    "cuda device": "need an NVIDIA GPU: see docs/gpu.md",
    "CuPy": "emulate a GPU: install g++, and .venv/bin/pip install cupy-cuda13x nvidia-cuda-nvrtc",
    "MINIDL_DATA": "need real data: set MINIDL_DATA, as docs/data.md describes",
    "chromium": "need a browser: put chromium on the PATH",
    "SciPy": "need an extra: .venv/bin/pip install -e '.[heic,examples]'",
    "heic": "need an extra: .venv/bin/pip install -e '.[heic,examples]'",
    "ashion": "need Fashion-MNIST: apt-get install dataset-fashion-mnist",
    "ImageNet weights": "need to download ImageNet weights: go online",
}


def pytest_addoption(parser):
    parser.addoption("--skip-slow", action="store_true", help="the first stage")
    parser.addoption("--rest", action="store_true", help="what the first stage has not passed")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--rest"):
        passed = set(config.cache.get(PASSED, []))
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]
    for item in items:
        if config.getoption("--skip-slow") and item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.skip("slow"))
        if not accel.enabled and item.get_closest_marker("accel"):
            item.add_marker(pytest.mark.skip("test fusion or capture itself: unset MINIDL_ACCEL"))


def pytest_terminal_summary(terminalreporter, config):
    stats = terminalreporter.stats
    if config.getoption("--skip-slow"):
        config.cache.set(PASSED, [report.nodeid for report in stats.get("passed", [])])
    reasons = (report.longrepr[2].removeprefix("Skipped: ") for report in stats.get("skipped", []))
    counts = Counter(next((r for word, r in REMEDIES.items() if word in s), s) for s in reasons)
    if counts:
        terminalreporter.section("skipped, and how to run them")
    for remedy, count in counts.most_common():
        terminalreporter.line(f"{count:5} {remedy}")
