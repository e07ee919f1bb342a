"""The one place from which a computation is watched."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import minidl as md
from minidl import nn, optim
from minidl.core import hooks
from tests.arrays import leaf, normal

PACKAGE = Path(md.__file__).parent


def logger(names, tag=""):
    return lambda run, op, inputs: (names.append(tag + op.name), run(op, inputs))[1]


def test_a_whole_training_step_passes_through_it_as_written():
    layers = nn.Conv2D(2, 3, activation="relu"), nn.MaxPool2D(2), nn.Flatten(), nn.Dense(3)
    model, names = nn.Sequential(*layers, input_shape=(6, 6, 1)), []
    with hooks.attached(logger(names)):
        md.cross_entropy(model(normal(2, 6, 6, 1)), [0, 1]).backward()
        optim.SGD(model.parameters()).step()
    expected = [
        "Conv2d",
        "relu",
        "MaxPool2d",
        "Reshape",
        "Dense",
        "FromHost",
        "CrossEntropy",
        "Step",
    ]
    assert names[: len(expected)] == expected


def test_wrappers_nest_belong_to_one_thread_and_survive_an_error():
    x, names = leaf(1.0), []
    with pytest.raises(KeyError), hooks.attached(logger(names, "outer ")):
        with hooks.attached(logger(names, "inner ")), ThreadPoolExecutor(1) as pool:
            pool.submit(x.exp).result()
            x.log()
        x.sqrt()
        raise KeyError
    abs(x)
    assert names == ["inner Log", "outer Log", "outer Sqrt"]
    assert not hooks.any_attached()


@pytest.mark.parametrize("setting, op", [("0", "Conv2d"), ("1", "Link")])
def test_fusion_can_be_switched_off(setting, op):
    code = (
        "import minidl as md; x = md.Tensor([[[[1.0]]]], requires_grad=True);"
        "print(type(md.conv2d(x, x).node.op).__name__)"
    )
    env = os.environ | {"MINIDL_ACCEL": setting}
    assert subprocess.check_output([sys.executable, "-c", code], text=True, env=env).strip() == op


def files_with(pattern, *places):
    files = [file for place in places for file in PACKAGE.glob(place)]
    assert files
    return [f.name for f in files if re.search(pattern, f.read_text("utf-8"), re.IGNORECASE)]


def test_what_a_student_reads_knows_nothing_of_the_hooks_users():
    words = "accel|fusion|fused|replay|captur|explain|deferred"
    assert not files_with(words, "core/*.py", "ops/*.py", "optim/*.py")


def test_references_are_counted_in_one_place():
    assert files_with("getrefcount", "**/*.py") == ["sharing.py"]
