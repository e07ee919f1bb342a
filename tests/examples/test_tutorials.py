"""Each example, run for a few steps on its real data, on the CPU and on a GPU."""

import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import minidl as md
from minidl import data
from minidl.data import catalog
from tests.conftest import on, require
from tests.test_models import imagenet_weights

EXAMPLES = Path(__file__).parents[2] / "examples"

on_hardware = pytest.mark.parametrize("device", on("cpu", "gpu"), indirect=True)
# The emulation is too slow for the convolutional networks at full size.
emulated_too = pytest.mark.parametrize("device", on("cpu", "emulated", "gpu"), indirect=True)


@pytest.fixture
def run(data_dir, device, tmp_path, monkeypatch):
    """Gives the script's variables, once it has drawn exactly the pictures named."""

    def run(name, pictures, *options):
        script = str(EXAMPLES / f"{name}.py")
        monkeypatch.syspath_prepend(EXAMPLES)
        options = "--out", tmp_path, "--device", device, *options
        monkeypatch.setattr(sys, "argv", [script, *map(str, options)])
        variables = runpy.run_path(script, run_name="__main__")
        models = [value for value in variables.values() if isinstance(value, md.nn.Module)]
        assert {weight.device for model in models for weight in model.parameters()} == {device}
        assert {path.stem for path in tmp_path.glob("*.png")} == set(pictures.split())
        for path in tmp_path.glob("*.png"):
            with Image.open(path) as picture:
                assert len(picture.convert("L").getcolors()) > 20, f"{path.name} is blank"
        return variables

    return run


def sizes(model):
    """The number of parameters, and the side of each convolution's and pool's output."""
    summary = md.summary(model)
    maps = [layer.shape[0] for layer in summary.layers if layer.kind in ("Conv2D", "MaxPool2D")]
    return summary.parameters, maps


def flower_pictures(*networks):
    kinds = ("curves", "confusion", "photo")
    return " ".join(["classes", *(f"{name}_{kind}" for name in networks for kind in kinds)])


@on_hardware
def test_horses(run, capsys):
    made = run("horses", "samples curves feature_maps", "--epochs", 1, "--steps", 1)
    assert sizes(made["model"]) == (40_165_409, [298, 149, 147, 73, 71, 35])
    assert [maps.shape[-1] for maps in made["maps"].values()] == [16, 16, 32, 32, 64, 64]
    assert made["model"].classes == ["horses", "humans"]
    printed = capsys.readouterr().out
    assert printed.count("% zeros") == 6
    assert all(path.name in printed for path in made["guess"].paths)


@on_hardware
def test_cards(run, capsys):
    pictures = "channels curves test_cards confusion_training confusion_test"
    made = run("cards", pictures, "--epochs", 1)
    assert sizes(made["model"]) == (510_964, [97, 94, 23, 20, 17, 4])
    counts = [np.bincount(made[part].labels).tolist() for part in ("train", "valid", "test")]
    assert counts == [[32] * 4, [8] * 4, [3] * 4]
    assert capsys.readouterr().out.count("true \\ predicted") == 2


@on_hardware
def test_flowers(run, capsys):
    made = run("flowers", flower_pictures("SimpleCNN", "ResNet-18"), "--epochs", 1, "--steps", 2)
    assert sizes(made["simple"]) == (46_070_373, [220, 106])
    assert made["simple"].dense1.weight.shape == (89_888, 512)
    assert sizes(made["resnet"])[0] == 11_179_077
    assert (len(made["train"]), len(made["valid"])) == (100, 50)
    assert capsys.readouterr().out.count("reloaded model gives the same") == 2


@on_hardware
def test_flowers_pretrained(run):
    imagenet_weights()
    made = run("flowers", flower_pictures("pretrained"), "--pretrained", "--epochs", 1)
    assert md.summary(made["resnet"]).trainable == 2_565
    assert made["history"]["val_loss"][-1] < np.log(5)  # better than a guess


@pytest.fixture
def fashion(data_dir):
    roots = (root / "fashion-mnist" for root in (data_dir, catalog.SYSTEM_DATA))
    folder = next((root for root in roots if any(root.glob("*-ubyte.gz"))), None)
    require(folder, "Fashion-MNIST's IDX files")
    return folder


@on_hardware
def test_fashion(run, fashion):
    made = run("fashion", "curves network predictions", "--epochs", 30, "--data", fashion)
    assert sizes(made["model"]) == (1_579, [])
    assert (len(made["train"]), len(made["test"])) == (18_900, 2_100)
    assert made["errors"][-1] < made["errors"][0] / 2


@emulated_too
def test_fashion_from_a_table_with_constant_columns(run, data_dir):
    table = data_dir / "fashion-mnist" / "fashion-mnist_test.csv"
    made = run("fashion", "curves network predictions", "--epochs", 5, "--data", table)
    assert (made["spread"] == 0).any()
    assert np.isfinite(made["errors"]).all()


@on_hardware
def test_faces(run, data_dir):
    require(find_spec("scipy"), "SciPy")
    made = run("faces", "curves test_faces", "--epochs", 2)
    assert sizes(made["model"]) == (446_110, [24, 12, 8, 4])
    published = data.read_csv(data_dir / "olivetti" / "test_28.csv", shape=(28, 28, 1), order="F")
    np.testing.assert_allclose(made["test"].arrays()[0], published.arrays()[0], atol=1e-5)
    assert made["test"].labels.tolist() == published.labels.tolist()
    assert len(made["train"]) == 360


@on_hardware
def test_faces_at_full_size(run):
    require(find_spec("scipy"), "SciPy")
    made = run("faces", "curves test_faces", "--epochs", 1, "--size", 64)
    assert sizes(made["model"])[1] == [60, 30, 26, 13]


@on_hardware
def test_denoise(run, fashion):
    made = run("more/denoise", "denoised", "--epochs", 4, "--count", 2000, "--data", fashion)
    assert made["model"].task == "regression"
    assert made["errors"]["autoencoder"] < made["errors"]["noisy input"] * 0.8


@on_hardware
def test_segment(run, fashion):
    made = run("more/segment", "masks", "--epochs", 2, "--count", 200, "--data", fashion)
    result, masks = made["result"], made["test"].labels
    assert result.confusion.sum() == (masks != 255).sum() < masks.size
    assert made["share"] == pytest.approx(np.mean(masks[masks != 255] == 0))
    assert result.mean_iou > 1.5 * made["share"] / 6
