"""minidl bench"""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from minidl.cli import main
from minidl_kernels import threads
from minidl_kernels.lab import peers

QUICK = ["bench", "--batch", "1", "--milliseconds", "0", "--rungs", "numpy-im2col"]
KERNELS = """
import minidl as md, numpy as np
print("loading")

def conv(x, w, *, stride, padding, dilation, groups):
    return md.conv2d(x, w, stride=stride, padding=padding, dilation=dilation, groups=groups)

def flipped(x, w, **options):
    return md.conv2d(x, w[::-1], **options)

def input_grad(grad, w, x_shape, **options):
    x = md.Tensor(np.zeros(x_shape, np.float32), requires_grad=True)
    (md.conv2d(x, w, **options) * grad).sum().backward()
    return x.grad

def weight_grad(grad, x, w_shape, **options):
    w = md.Tensor(np.zeros(w_shape, np.float32), requires_grad=True)
    (md.conv2d(x, w, **options) * grad).sum().backward()
    return w.grad

def no_input_grad(grad, w, x_shape, **options):
    return np.zeros(x_shape)

def doubled(grad, x, w_shape, **options):
    return 2 * weight_grad(grad, x, w_shape, **options)

def dense(x, w):
    return x @ w

def dense_weight_grad(grad, x):
    return x.T @ grad

kept = {}

def first_answer(x, w, **options):
    return kept.setdefault("y", conv(x, w, **options))

def by_address(x, w, **options):
    return kept.setdefault((id(x), id(w)), conv(x, w, **options))

def old_weights(x, w, **options):
    return conv(x, kept.setdefault("w", w.copy()), **options)
"""
CACHED = """
import numba, numpy as np

@numba.njit(cache=True)
def conv(x, w, stride, padding, dilation, groups):
    return x * w[0, 0, 0, 0] + np.zeros(x.shape, np.float32)
"""
TYPO = """
import numba

@numba.njit({})
def dense(x, w):
    return x.transposed
"""
NO_LOWERING = """
import numba

def absent():
    pass

@numba.extending.type_callable(absent)
def typed(context):
    return lambda: numba.int64

@numba.njit
def dense(x, w):
    return absent()
"""
THREAD_SPY = """
import numba, torch

def dense(x, w):
    assert torch.get_num_threads() == numba.get_num_threads() == 1
    return x @ w
"""


@pytest.fixture(autouse=True)
def _files(light_bench, tmp_path):
    (tmp_path / "my.py").write_text(KERNELS)
    (tmp_path / "broken.py").write_text("def conv(:")


def test_a_users_kernels_join_the_ladder(capsys):
    shape = [
        "--input",
        "9x8x4",
        "--filters",
        "6",
        "--size",
        "3x2",
        "--stride",
        "2",
        "--groups",
        "2",
    ]
    kernels = ["--kernel", "my.py:conv", "--kernel", "my.py:flipped"]
    assert main([*QUICK, *shape, *kernels, "--json", "--plot", "roof.png"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [(row["pass"], row["rung"], row["status"]) for row in report["results"]] == [
        ("forward", "numpy-im2col", "ok"),
        ("forward", "my.py:conv", "ok"),
        ("forward", "my.py:flipped", "wrong"),
        ("input-grad", "numpy-im2col", "ok"),
        ("weight-grad", "numpy-im2col", "ok"),
    ]
    row = report["results"][1]
    assert row["gflops"] == pytest.approx(2 * (4 * 4 * 6) * 12 / row["median_seconds"] / 1e9)
    assert row["share_of_peak"] == pytest.approx(row["gflops"] / report["machine"]["gflops"])
    with Image.open("roof.png") as picture:
        assert picture.width > 500


@pytest.mark.parametrize("name", ["first_answer", "by_address", "old_weights"])
def test_a_kernel_that_keeps_its_work_is_wrong(name, capsys):
    assert main([*QUICK, "--input", "6x6x2", "--kernel", f"my.py:{name}", "--json"]) == 1
    row = json.loads(capsys.readouterr().out)["results"][1]
    assert (row["status"], row["gflops"]) == ("wrong", None)
    assert "once its inputs changed" in row["note"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mine.py", "numpy.py"])
def test_a_kernel_that_numba_caches_runs_twice(name, tmp_path):
    (file := tmp_path / "kernels" / name).parent.mkdir()
    file.write_text(CACHED)
    shape = ["--input", "4x4x1", "--filters", "1", "--size", "1", "--passes", "forward"]
    command = [sys.executable, "-m", "minidl", *QUICK, *shape, "--kernel", f"{file}:conv", "--json"]
    for _ in range(2):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["results"][1]["status"] == "ok"


def results_of(capsys, *arguments, status=0):
    assert main([*QUICK, *arguments, "--json"]) == status
    return json.loads(capsys.readouterr().out)["results"]


def test_a_users_gradients_are_checked_and_timed(capsys):
    right = ["--input-grad", "my.py:input_grad", "--weight-grad", "my.py:weight_grad"]
    wrong = ["--input-grad", "my.py:no_input_grad", "--weight-grad", "my.py:doubled"]
    shape = ["--input", "7x6x4", "--filters", "6", "--stride", "2", "--padding", "1"]
    assert main([*QUICK, *shape, *right, *wrong, "--json"]) == 1
    out, err = capsys.readouterr()
    rows = [row for row in json.loads(out)["results"] if row["rung"] != "numpy-im2col"]
    assert [(r["pass"], r["rung"], r["status"], bool(r["gflops"])) for r in rows] == [
        ("input-grad", "my.py:input_grad", "ok", True),
        ("input-grad", "my.py:no_input_grad", "wrong", False),
        ("weight-grad", "my.py:weight_grad", "ok", True),
        ("weight-grad", "my.py:doubled", "wrong", False),
    ]
    assert err.count("loading") == 1


def test_a_dense_layer_takes_kernels_of_two_arrays(capsys):
    kernels = ["--kernel", "my.py:dense", "--weight-grad", "my.py:dense_weight_grad"]
    rows = results_of(capsys, "--dense", "7x5", "--batch", "3", "--rungs", "blas", *kernels)
    assert [row["rung"] for row in rows] == [
        *("blas", "my.py:dense", "blas", "blas", "my.py:dense_weight_grad")
    ]
    assert {(row["status"], row["flops"]) for row in rows} == {("ok", 2 * 3 * 7 * 5)}


def test_a_sweep_is_timed_tabled_and_plotted(capsys):
    sweep = ["--depthwise", "--input", "5x5x3", "--sweep", "channels=2,16", "--passes", "forward"]
    assert main([*QUICK, "numpy-taps", *sweep, "--json", "--plot", "sweep.svg"]) == 0
    out, err = capsys.readouterr()
    rows = [row for row in json.loads(out)["results"] if row["rung"] == "numpy-taps"]
    assert [(r["sweep"], r["x_shape"][3], r["groups"]) for r in rows] == [(2, 2, 2), (16, 16, 16)]
    times = [f"{row['median_seconds'] * 1e3:.3f}" for row in rows]
    assert err.splitlines()[-1].split() == ["numpy-taps", *times]
    assert all(text in Path("sweep.svg").read_text() for text in ("channels", "numpy-taps"))


def test_threads_bind_pytorch_too_and_only_for_the_command(torch, capsys):
    before, theirs = threads.count(), torch.get_num_threads()
    Path("spy.py").write_text(THREAD_SPY)
    arguments = ["--dense", "2x2", "--rungs", "torch", "--kernel", "spy.py:dense", "--threads", "1"]
    assert main([*QUICK, *arguments, "--json"]) == 0
    torch.set_num_threads(theirs)
    assert json.loads(capsys.readouterr().out)["machine"]["threads"] == "1"
    assert threads.count() == before


def test_a_missing_peer_is_skipped_with_the_reason(capsys, monkeypatch):
    monkeypatch.setattr(peers, "find_spec", lambda name: name == "onnx")
    arguments = ["bench", "--dense", "2x2", "--milliseconds", "0", "--passes", "forward"]
    assert main(arguments) == 0
    text = capsys.readouterr().out
    assert "skipped: onnxruntime needs onnxruntime: pip install onnxruntime\n" in text
    assert "  blas" in text and "  onnxruntime" not in text
    assert main([*arguments, "--rungs", "onnxruntime"]) == 1
    assert "pip install onnxruntime" in capsys.readouterr().err


@pytest.mark.parametrize("signature", ["", "'f4[:, :](f4[:, :], f4[:, :])'"], ids=["lazy", "eager"])
def test_numbas_whole_error_is_shown_once(signature, capsys):
    Path("typo.py").write_text(TYPO.format(signature))
    arguments = ["--dense", "2x2", "--sweep", "units=1,2", "--kernel", "typo.py:dense"]
    assert main([*QUICK, *arguments]) == 1
    lines = [line.strip() for line in "".join(capsys.readouterr()).splitlines()]
    assert sum(line.startswith("Unknown attribute 'transposed'") for line in lines) == 1
    assert 'File "typo.py", line 6:' in lines and "return x.transposed" in lines


def test_what_numba_cannot_lower_is_a_failure_and_not_a_refusal(capsys):
    Path("lowering.py").write_text(NO_LOWERING)
    (row,) = results_of(capsys, "--dense", "2x2", "--kernel", "lowering.py:dense", status=1)
    assert row["status"] == "failed" and "No definition for lowering" in row["note"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--input 2x2x3", "do not fit"),
        ("--input 28x28", "HEIGHTxWIDTHxCHANNELS"),
        ("--groups 5", "divide into 5 groups"),
        ("--stride 99999999999", "stride must be from 1"),
        ("lenet --filters 3", "lenet sets its own --filters"),
        ("--rungs fast", "choose from naive"),
        ("--kernel my.py", "FILE.py:FUNCTION"),
        ("--kernel absent.py:conv", "no file absent.py"),
        ("--kernel my.py:absent", "no function absent"),
        ("--kernel broken.py:conv", "SyntaxError"),
        ("--kernel my.py:conv --passes input-grad", "forward pass"),
        ("--input-grad my.py:input_grad --passes forward", "add input-grad to --passes"),
        ("--input-grad my.py:conv", "must take (grad, w, x_shape, *, stride"),
        ("--kernel my.py:dense", "is for dense layers"),
        ("--dense 4x4 --kernel my.py:conv", "is for convolutions"),
        ("--dense 4", "INPUTSxUNITS"),
        ("--dense 4x4 --stride 2", "--dense sets its own --stride"),
        ("--dense 4x4 --rungs winograd", "units are naive, blas"),
        ("--depthwise --rungs numba-3x3 --passes input-grad", "forward only"),
        ("--depthwise --sweep groups=1,2", "--depthwise sets its own groups"),
        ("--sweep units=1,2", "needs --dense"),
        ("--sweep side=8,2", "do not fit"),
        ("lenet --sweep channels=1,2", "sweep over batch or side"),
        ("lenet --only depthwise", "no depthwise layer"),
        ("lenet5", "neither a file nor one of"),
        ("absent.safetensors", "No such file"),
        ("--threads 1000", "--threads is at most"),
        ("--threads 1 --device cuda", "for the CPU"),
        ("--plot absent/roof.png", "no folder absent"),
        ("--plot my.py", "must end in .png"),
    ],
)
def test_bad_arguments_get_one_line(arguments, message, capsys):
    assert main(["bench", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
