import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import minidl as md
from minidl import data, demo
from minidl.cli import COMMANDS, main, recipe
from tests.cli.samples import assert_refused, make_folder, make_table, striped
from tests.test_models import as_timm_saves


def test_train_predict_and_summary_on_a_folder(cli, tmp_path):
    make_folder(tmp_path / "pets")
    status, out, _ = cli("train pets -o new/model")
    lines = [line.split() for line in out.splitlines()]
    assert status == 0
    assert lines[1:3] == [["cat", "8", "2"], ["dog", "8", "2"]]
    assert "small_cnn from scratch, on images of 8 x 8 x 3" in out
    assert lines[-2:] == [["cat", "2", "0"], ["dog", "0", "2"]]

    lines = [
        line.split() for line in cli("predict new/model pets/dog pets/cat/3.png")[1].splitlines()
    ]
    assert [line[1] for line in lines] == ["dog"] * 10 + ["cat"]
    (record,) = json.loads(cli("predict new/model pets/cat/3.png --json")[1])
    assert [record["image"], record["class"], f"{record['probability']:.3f}"] == lines[-1]
    assert sum(record["probabilities"].values()) == pytest.approx(1, abs=1e-5)
    assert "2 classes: cat, dog" in cli("summary new/model")[1]

    (tmp_path / "pets/dog/half.png").write_bytes((tmp_path / "pets/dog/0.png").read_bytes()[:70])
    assert_refused(cli("predict new/model pets"), "half.png")
    assert_refused(cli("predict new/model nothing.png"), "nothing.png")
    assert_refused(cli("train pets -o other"), "half.png")


@pytest.mark.parametrize(
    ("table", "flags", "second"),
    [
        ({}, "", 1),
        ({"labels": (3, 7)}, "", 7),
        ({"labels": (-1, 1)}, "", "1"),
        ({"labels": ("up", "down")}, "--label label", "down"),
        ({"size": (6, 10), "order": "F"}, "--size 6x10 --order F", 1),
        ({"scale": lambda pixels: pixels / 255}, "", 1),
        ({"scale": lambda pixels: pixels / 127.5 - 1}, "", 1),
    ],
)
def test_a_table_model_takes_rows_as_written_and_pictures(cli, tmp_path, table, flags, second):
    make_table(tmp_path / "t.csv", **table)
    assert "accuracy 1.000 on 4" in cli(f"train t.csv -o model {flags}")[1]
    size, model = table.get("size", (8, 8)), md.load("model")
    rows = data.read_csv("t.csv", shape=(*size, 1), order=table.get("order", "C"))
    with md.use_backend("reference"):
        from_row = md.predict(model, rows[1][0])
        from_picture = md.predict(model, Image.fromarray(striped(1, 0, size)))
    assert from_row.names == [second]
    np.testing.assert_allclose(from_picture.outputs, from_row.outputs, atol=1e-3)


def test_a_seed_repeats_a_run(cli, tmp_path):
    make_table(tmp_path / "t.csv")
    for name, seed in ("a", 1), ("b", 1), ("c", 2):
        cli(f"train t.csv -o {name} --epochs 1 --seed {seed}")
    a, b, c = ((tmp_path / name).read_bytes() for name in "abc")
    assert a == b != c


@pytest.mark.parametrize(("name", "crop"), [("resnet18", 0.95), ("efficientnet_b0", 0.875)])
def test_photos_get_a_head_on_features_computed_once(cli, tmp_path, monkeypatch, name, crop):
    make_folder(tmp_path / "photos", count=3, size=(70, 80))
    monkeypatch.setattr(md.models.pretrained, "_load", lambda *_: None)
    choice = [] if name == "resnet18" else ["--model", name]
    forward, images = md.models.Normalize.forward, []

    def counting(layer, x):
        images.extend(x.shape[1:2] * len(x))
        return forward(layer, x)

    monkeypatch.setattr(md.models.Normalize, "forward", counting)
    status, out, _ = cli("train photos -o model --size 40 --epochs 3", *choice)
    assert (status, images.count(40)) == (0, 6)
    assert f"frozen pretrained {name}" in out
    _, validation = data.split(data.image_folder("photos", 40, resample="bicubic", crop=crop))
    with md.use_backend("reference"):
        loss = md.evaluate(md.load("model"), validation).loss
    assert float(out.split("val_loss")[-1].split()[0]) == pytest.approx(loss, abs=2e-4)


def test_a_network_is_known_by_name_unless_a_file_has_that_name(cli, tmp_path, monkeypatch):
    """Offline, with weights under MINIDL_DATA that always answer with class 517."""
    arrays = as_timm_saves("mobilenet_v2")
    arrays["classifier.bias"][517] = 100
    save_file(arrays, tmp_path / "mobilenetv2_100.ra_in1k.safetensors")
    monkeypatch.setenv("MINIDL_DATA", str(tmp_path))
    monkeypatch.setattr("pooch.retrieve", lambda url, *_: pytest.fail(f"it downloads {url}"))
    make_folder(tmp_path / "mobilenet_v2", count=2)  # a folder is no model
    (record,) = json.loads(cli("predict mobilenet_v2 mobilenet_v2/cat/0.png --json")[1])
    assert (record["class"], len(record["probabilities"])) == ("crane (machine)", 1000)
    out = cli("summary mobilenet_v2")[1]
    assert "1000 classes: tench, goldfish," in out
    assert "bicubic resize of the middle 87.5% to (224, 224)" in out
    cli("train mobilenet_v2 -o resnet50 --epochs 1")
    assert "2 classes: cat, dog" in cli("summary resnet50")[1]


def test_without_the_weights_it_names_from_scratch(cli, tmp_path, monkeypatch):
    def offline(*_):
        raise OSError("cannot download")

    make_folder(tmp_path / "photos", count=3, size=(70, 80))
    monkeypatch.setattr(data, "download", offline)
    assert_refused(cli("train photos -o model"), "--from-scratch")
    assert cli("train photos -o model --from-scratch --size 16 --epochs 1")[0] == 0


def test_no_file_is_destroyed(cli, tmp_path, monkeypatch):
    make_table(tmp_path / "t.csv")
    (model := tmp_path / "model").write_text("mine")
    assert_refused(cli("train t.csv -o model"), "--overwrite")
    assert_refused(cli("train t.csv -o t.csv --overwrite"), "is the training data")
    assert_refused(cli("train t.csv -o model/inside"), "cannot write")
    assert_refused(cli("train t.csv -o . --overwrite"), "cannot write")

    def interrupting(lr, epochs):
        def schedule(epoch):
            if epoch == 2:
                raise KeyboardInterrupt
            return lr

        return schedule

    with monkeypatch.context() as patch:
        patch.setattr(recipe, "cosine", interrupting)
        status, out, _ = cli("train t.csv -o model --overwrite")
    assert (status, model.read_text()) == (130, "mine")
    assert "Saved model-2" in out
    assert md.load("model-2").input_shape == (8, 8, 1)
    assert cli("train t.csv -o model --overwrite --epochs 1")[0] == 0
    assert md.load(model).input_shape == (8, 8, 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train missing -o m", "missing: No such file"),
        ("train t.csv", "-o/--output"),
        ("train t.csv -o m --epochs 0", "--epochs"),
        ("train t.csv -o m --size big", "--size"),
        ("train t.csv -o m --size 5", "64 values"),
        ("train t.csv -o m --lr fast", "--lr"),
        ("train t.csv -o m --lr 1e30", "NaN"),
        ("train t.csv -o m --validation 20", "between 0 and 1"),
        ("train t.csv -o m --model lenet", "layer"),
        (
            "train t.csv -o m --model lenet --pretrained",
            "resnet50 have pretrained weights, not lenet",
        ),
        ("train t.csv -o m --pretrained --from-scratch", "not allowed"),
        ("train oblong.csv -o m", "--size"),
        ("train prices.csv -o m", "1.5"),
        ("train one -o m", "only 'cat'"),
        ("train single -o m", "at least 2 images"),
        ("train parts -o m", "not classes"),
        ("predict t.csv one", "not a safetensors file"),
        ("summary missing", "No such file"),
        ("predict lenet one", "only efficientnet_b0, mobilenet_v2, resnet18, resnet50 have"),
        ("summary ./resnet18", "No such file"),
        ("frobnicate", "invalid choice"),
    ],
)
def test_a_mistake_is_one_line(cli, tmp_path, line, message):
    make_table(tmp_path / "t.csv")
    make_table(tmp_path / "oblong.csv", size=(6, 8))
    make_table(tmp_path / "prices.csv", labels=(1.5, 2))
    make_folder(tmp_path / "one", ["cat"], 2)
    make_folder(tmp_path / "single", count=1)
    make_folder(tmp_path / "parts", ["train", "test"], 2)
    assert_refused(cli(line), message)
    assert not (tmp_path / "m").exists()


def test_names_stay_text(cli, tmp_path):
    make_folder(tmp_path / "=sums", ["=1+1", "@a,\x1b[2J"], 3)
    assert "\x1b" not in cli("train =sums -o model")[1]
    rows = list(csv.reader(io.StringIO(cli("predict model =sums --csv")[1])))
    assert rows[0] == ["image", "class", "probability"]
    assert {row[1] for row in rows[1:]} == {"'=1+1", "'@a,\\x1b[2J"}
    assert rows[1][0] == "./=sums/=1+1/0.png"


def test_info(cli):
    status, out, _ = cli("info")
    assert status == 0
    assert ["numpy", np.__version__] in [line.split() for line in out.splitlines()]


def test_python_dash_m_lists_the_commands():
    result = subprocess.run([sys.executable, "-m", "minidl", "-h"], capture_output=True, text=True)
    assert result.returncode == 0
    assert all(name in result.stdout for name in COMMANDS)


def test_the_packaged_images_start_as_fashion_mnist_does():
    train, test = demo.fashion("train"), demo.fashion("test")
    assert (len(train), len(test), train.shape) == (5000, 1000, (28, 28, 1))
    assert train.labels[:8].tolist() == [9, 0, 0, 3, 0, 2, 7, 2]
    assert test.labels[:8].tolist() == [9, 2, 1, 1, 6, 1, 4, 6]


def test_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--epochs", "1"]) == 0
    accuracy = md.evaluate(md.load("demo/fashion.safetensors"), demo.fashion("test")).accuracy
    assert accuracy > 0.75
    assert f"Test accuracy {accuracy:.3f}" in capsys.readouterr().out
    assert Image.open("demo/fashion.png").width == 1200
