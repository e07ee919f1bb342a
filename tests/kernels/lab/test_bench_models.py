"""minidl bench MODEL"""

import json
from pathlib import Path

import numpy as np
import pytest

import minidl as md
from minidl import nn
from minidl.cli import main
from minidl.cli.bench_problems import layers_of
from minidl_kernels.lab import roofline

pytestmark = pytest.mark.usefixtures("light_bench")
QUICK = ["--batch", "2", "--milliseconds", "0", "--rungs", "numpy-im2col", "blas"]
KERNEL = """
import numpy as np
from minidl_kernels import Window, get_backend

def conv(x, w, *, stride, padding, dilation, groups):
    assert {type(stride), type(padding), type(dilation)} == {int}
    window = Window(w.shape[:2], *[(n, n) for n in (stride, dilation, padding, padding)])
    backend = get_backend("reference" if isinstance(x, np.ndarray) else "cuda")
    return backend.conv2d(x, w, None, window, groups)
"""


class HandWritten(nn.Module):
    def __init__(self):
        self.stem = nn.Conv2D(8, 3, stride=2, padding="same")
        self.taps = md.Tensor(np.ones((3, 3, 1, 8), np.float32), requires_grad=True)
        self.wide = nn.Conv2D(8, (1, 7), stride=(1, 2), padding=(0, 3))
        self.up = nn.ConvTranspose2D(4, 2, stride=2)
        self.mix = md.Tensor(np.ones((4, 6), np.float32), requires_grad=True)
        self.head = nn.Dense(5)

    def forward(self, x):
        x = self.stem(x)
        for _ in range(2):
            x = md.conv2d(x, self.taps, padding=1, groups=8)
        return self.head((self.up(self.wide(x)) @ self.mix).mean(axis=(1, 2)))


HAND_WRITTEN = {  # each problem, and how often it occurs
    "input 2x16x16x3, 8 filters of 3x3, stride 2, padding ((0, 1), (0, 1))": 1,
    "input 2x8x8x8, 8 depthwise filters of 3x3, padding 1": 2,
    "input 2x8x8x8, 8 filters of 1x7, stride (1, 2), padding ((0, 0), (3, 3))": 1,
    "input 2x8x4x8, 4 transposed filters of 2x2, output 2x16x8x4, stride 2": 1,
    "input 256x4, dense with 6 units": 1,
    "input 2x6, dense with 5 units": 1,
}


@pytest.fixture
def saved():
    model = HandWritten()
    model.build((16, 16, 3))
    md.save(model, "net.safetensors")
    return model


def results_of(capsys, model, *arguments):
    assert main(["bench", model, *QUICK, *arguments, "--passes", "forward", "--json"]) == 0
    return json.loads(capsys.readouterr().out)["results"]


@pytest.mark.parametrize("file", ["net.safetensors", "net.onnx"])
def test_each_shape_in_a_file_is_timed_once(file, saved, capsys, request):
    if file.endswith("onnx"):
        request.getfixturevalue("onnx")
        md.export(saved, file)
    rows = results_of(capsys, file)
    assert [(row["problem"], len(row["layers"])) for row in rows] == [*HAND_WRITTEN.items()]
    assert {row["status"] for row in rows} == {"ok"}
    assert (rows[0]["layers"], rows[-1]["layers"]) == (["stem"], ["head"])


def test_a_users_kernel_gets_integers_whatever_the_model_does(saved, capsys):
    Path("my.py").write_text(KERNEL)
    rows = results_of(capsys, "net.safetensors", "--kernel", "my.py:conv")
    mine = [(row["layers"][0], row["status"]) for row in rows if row["rung"] == "my.py:conv"]
    assert mine == [("stem", "ok"), ("taps", "ok"), ("wide", "unsupported")]


def test_a_sweep_runs_the_model_at_each_size(saved, capsys):
    rows = results_of(capsys, "net.safetensors", "--only", "depthwise", "--sweep", "side=8,24")
    assert [row["x_shape"] for row in rows] == [[2, 4, 4, 8], [2, 12, 12, 8]]


def test_a_models_layers_climb_the_gpu_ladder(saved, cuda, capsys, monkeypatch):
    monkeypatch.setattr(roofline, "measure_limits", lambda *_: roofline.Limits(1, 1))  # it is slow
    Path("my.py").write_text(KERNEL)
    options = ["--device", "cuda", "--rungs", "cuda", "blas", "--input", "8x8x3"]
    rows = results_of(capsys, "net.safetensors", *options, "--kernel", "my.py:conv")
    assert [row["status"] for row in rows if row["rung"] == "cuda"] == ["ok"] * 6


def test_a_named_network_gives_a_table_per_layer_and_their_sum(capsys):
    assert main(["bench", "lenet", *QUICK, "--passes", "forward", "--input", "16x16x3"]) == 0
    tables, _, summed = capsys.readouterr().out.partition("summed over the layers")
    assert "input 2x16x16x3, 20 filters of 5x5" in tables
    assert "input 2x6x6x20, 50 filters of 5x5" in tables
    assert (tables.count("numpy-im2col"), tables.count("blas")) == (2, 2)
    assert summed.split()[:4] == ["forward", "convolution", "dense", "all"]


def test_resnet18s_twenty_convolutions_and_its_head_have_twelve_shapes():
    found = layers_of(md.models.resnet18(), [(1, 224, 224, 3)])
    assert (len(found), sum(map(len, found.values()))) == (12, 21)
    multiply_adds = sum(problem.flops * len(layers) for problem, layers in found.items()) / 2
    assert multiply_adds == pytest.approx(1.8e9, rel=0.01)  # He et al. (2015), table 1
