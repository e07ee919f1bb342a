"""Threads, forks and the kernel cache, each in a fresh interpreter."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import minidl_kernels

pytestmark = pytest.mark.slow

TRAIN_EVERYWHERE = """
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import minidl as md
from minidl import nn, optim

def init(shape, _):
    return np.random.default_rng(0).standard_normal(shape) / 10

def train(_=None):
    md.set_threads(2)
    x, y = np.random.default_rng(1).random((32, 20, 20, 3)), np.arange(32) % 4
    model = nn.Sequential(
        nn.Conv2D(16, 3, activation="relu", init=init), nn.MaxPool2D(2), nn.Flatten(),
        nn.Dense(4, init=init), input_shape=(20, 20, 3),
    )
    md.fit(model, (x, y), optimizer=optim.SGD(model.parameters()), epochs=5, shuffle=False)
    return md.predict(model, x).probabilities.tobytes()

if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")  # importing has not fixed it yet
    results = [train()]
    with ThreadPoolExecutor(4) as pool:
        results += pool.map(train, range(4))
    for method in "fork", "spawn":
        with multiprocessing.get_context(method).Pool(2) as pool:
            results += pool.map_async(train, range(2)).get(300)
    print(len(results), len(set(results)))
"""

DOUBLE = """
import numpy as np
from minidl_kernels import get_backend, threads
threads.set_count(1)
x = np.ones(10000, "{dtype}")
print(get_backend("cpu").map(np.add, x, x).sum())
"""


def start(*arguments, **environment):
    variables = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    pipe = subprocess.PIPE
    return subprocess.Popen(
        [sys.executable, *arguments], env=variables, stdout=pipe, stderr=pipe, text=True
    )


def finish(process):
    out, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return out.strip(), errors


def double(dtype="float32", **environment):
    return start("-c", DOUBLE.format(dtype=dtype), **environment)


def test_threads_forks_and_spawns_train_to_the_same_bits(tmp_path):
    (tmp_path / "script.py").write_text(TRAIN_EVERYWHERE)
    out, _ = finish(start(tmp_path / "script.py"))
    assert out == "9 1"


PREDICT_AFTER_A_FORK = """
import os, signal
import numpy as np
import minidl as md
from minidl import nn
from minidl.accel.capturing import automatic

md.set_threads(2)
x = np.random.default_rng(1).random((32, 20, 20, 3))
model = nn.Sequential(nn.Conv2D(16, 3, activation="relu"), nn.Flatten(), input_shape=(20, 20, 3))
predictions = lambda: {md.predict(model, x).outputs.tobytes() for _ in range(4)}
expected = predictions()
for in_use in False, True:  # by a thread that the child does not have
    if in_use:
        automatic._kept[model].lock.acquire()
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(predictions() != expected)
    print(len(expected), os.waitpid(child, 0)[1])
"""


@pytest.mark.accel
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_predicts_with_its_parents_graphs():
    assert finish(start("-c", PREDICT_AFTER_A_FORK))[0].split() == ["1", "0"] * 2


def test_processes_fill_a_cold_cache_at_once_and_only_once(tmp_path):
    dtypes = ["float32", "float64"] * 2
    cold = [finish(process) for process in [double(d, NUMBA_CACHE_DIR=tmp_path) for d in dtypes]]
    assert {out for out, _ in cold} == {"20000.0"}
    assert any("only once" in errors for _, errors in cold)
    assert [finish(double(d, NUMBA_CACHE_DIR=tmp_path)) for d in dtypes[:2]] == [
        ("20000.0", "")
    ] * 2


@pytest.fixture
def installed(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(
        Path(minidl_kernels.__file__).parent, tmp_path / "minidl_kernels", ignore=ignore
    )


def test_an_upgrade_never_runs_stale_code(tmp_path, installed):
    where = {"PYTHONPATH": tmp_path, "NUMBA_CACHE_DIR": tmp_path / "cache"}
    assert finish(double(**where))[0] == "20000.0"
    before = set((tmp_path / "cache").rglob("*_minidl_*"))
    source = installed / "cpu" / "jit" / "formulas.py"  # not the file that the kernel is in
    source.write_text(source.read_text().replace('"add": "fadd"', '"add": "fmul"'))
    assert finish(double(**where))[0] == "10000.0"
    assert before and not any(path.exists() for path in before)


def test_an_upgrade_prunes_the_caches_of_folders_that_it_does_not_compile_in(tmp_path, installed):
    stale = [
        installed / folder / "__pycache__/f_minidl_0.nbc" for folder in ("cpu", "cpu/products")
    ]
    for path in stale:
        path.parent.mkdir()
        path.touch()
    finish(double(PYTHONPATH=tmp_path, NUMBA_CACHE_DIR=""))
    assert not any(path.exists() for path in stale)


def test_an_edit_outside_the_back_end_also_compiles_again(tmp_path, installed):
    where = {"PYTHONPATH": tmp_path, "NUMBA_CACHE_DIR": tmp_path / "cache"}
    finish(double(**where))
    source = installed / "noise.py"  # the dropout kernel compiles a function from it
    source.write_text(source.read_text() + "\n")
    assert "only once" in finish(double(**where))[1]


@pytest.mark.parametrize("home_is_writable", [True, False])
def test_a_read_only_install_works(tmp_path, installed, home_is_writable):
    for package in (installed / "cpu").rglob("__init__.py"):
        blocked = package.with_name("__pycache__")
        blocked.touch()  # a file in a folder's place stops even root, which permissions do not
    home = tmp_path / "home" if home_is_writable else blocked
    out, errors = finish(
        double(PYTHONPATH=tmp_path, NUMBA_CACHE_DIR="", HOME=home, XDG_CACHE_HOME=home)
    )
    assert out == "20000.0"
    assert ("NUMBA_CACHE_DIR" in errors) != home_is_writable


@pytest.mark.parametrize(("pattern", "kept"), [("*.nbi", 0), ("*.nbc", 0.5)])
def test_a_damaged_cache_is_compiled_again(tmp_path, pattern, kept):
    finish(double(NUMBA_CACHE_DIR=tmp_path))
    sizes = {path: path.stat().st_size for path in tmp_path.rglob(pattern)}
    for path, size in sizes.items():
        os.truncate(path, int(size * kept))
    assert finish(double(NUMBA_CACHE_DIR=tmp_path))[0] == "20000.0"
    assert sizes and all(path.stat().st_size > 0.9 * size for path, size in sizes.items())


def test_a_cache_on_a_full_disk_is_done_without(tmp_path):
    pytest.importorskip("resource")
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))\n"
    code = full + DOUBLE.format(dtype="float32")
    out, errors = finish(start("-B", "-c", code, NUMBA_CACHE_DIR=tmp_path))
    assert out == "20000.0"
    assert "free some space" in errors
