"""minidl bench"""

import json
import subprocess
import sys

import pytest
from PIL import Image

import minidl as md
from minidl.cli import main
from minidl.cli.bench import convolutions
from minidl_kernels.lab import measure, roofline

QUICK = ["bench", "--batch", "1", "--milliseconds", "0", "--rungs", "numpy-im2col"]
KERNELS = """
import minidl as md
print("loading")

def conv(x, w, *, stride, padding, dilation, groups):
    return md.conv2d(x, w, stride=stride, padding=padding, dilation=dilation, groups=groups)

def flipped(x, w, **options):
    return md.conv2d(x, w[::-1], **options)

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


@pytest.fixture(autouse=True)
def _light(monkeypatch, tmp_path):
    monkeypatch.setattr(roofline, "STREAM_FLOATS", 1 << 16)
    monkeypatch.setattr(measure, "keep_freed_memory", lambda: None)  # it lasts for the process
    monkeypatch.chdir(tmp_path)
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


def test_a_named_network_gives_a_table_per_layer(capsys):
    assert main([*QUICK, "--passes", "forward", "--input", "16x16x3", "lenet"]) == 0
    text = capsys.readouterr().out
    assert "input 1x16x16x3, 20 filters of 5x5" in text
    assert "input 1x6x6x20, 50 filters of 5x5" in text
    assert text.count("numpy-im2col") == 2


def test_resnet18s_twenty_convolutions_have_eleven_shapes():
    found = convolutions(md.models.resnet18(), batch=1)
    assert (len(found), sum(map(len, found.values()))) == (11, 20)
    multiply_adds = sum(problem.flops * len(layers) for problem, layers in found.items()) / 2
    assert multiply_adds == pytest.approx(1.8e9, rel=0.01)  # He et al. (2015), table 1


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
        ("--plot absent/roof.png", "no folder absent"),
        ("--plot my.py", "must end in .png"),
    ],
)
def test_bad_arguments_get_one_line(arguments, message, capsys):
    assert main(["bench", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
