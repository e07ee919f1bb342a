import shutil

import numpy as np
import pytest
from PIL import Image

import minidl as md
from minidl import data, nn
from tests.cli.samples import assert_refused, make_folder


def folders(root, names):
    for name in names.split():
        make_folder(root, [name], 2)
    return root


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        ("train/cat train/dog val/cat val/dog test/cat", "use .*train$"),
        ("training_set/cats test_set/cats single_prediction", "use .*training_set"),
        ("images test", "by labels.csv"),
        ("seg_train/seg_train/sea seg_test/seg_test/sea seg_pred", "use .*seg_train"),
        ("horse-or-human/horses validation-horse-or-human/horses", "a folder per class"),
        ("TrainImages2017 ValImages2017", "use .*TrainImages2017"),
        ("trainset/a testset/a", "use .*trainset"),
        ("train/cat train/dog extra/cat extra/dog", "use .*train$"),
        ("images masks", "a folder per class"),
    ],
)
def test_the_parts_of_a_data_set_are_not_classes(cli, tmp_path, names, advice):
    root = folders(tmp_path / "d", names)
    if "csv" in advice:
        (root / "labels.csv").write_text("file,label")
    with pytest.raises(ValueError, match=f"parts of a data set and not classes: .*{advice}"):
        data.image_folder(root, 8)
    assert_refused(cli("train d -o model"), "not classes")


@pytest.mark.parametrize(
    "names",
    [
        "bus car train",
        "plane train",
        "invalid valid",
        "negative_test positive_test",
        "bullet_train cat dog fox test_tube",
        "face face_mask",
        "mask no_mask",
        "sun sunset",
        "0 1",
        "set1 set2",
        "cat/test cat/train dog/test dog/train",
    ],
)
def test_classes_that_only_sound_like_parts(tmp_path, names):
    classes = sorted({name.split("/")[0] for name in names.split()})
    assert data.image_folder(folders(tmp_path, names), 8).classes == classes


def sides(parts):
    return [{sample.tobytes() for sample in part.arrays()[0]} for part in parts]


@pytest.mark.parametrize("form", ["copied", "joined", "arrays", "other class"])
def test_copies_stay_on_one_side_of_a_split(tmp_path, form):
    make_folder(tmp_path)
    once = data.image_folder(tmp_path, 8)
    for path in once.paths:
        folder = tmp_path / "dog" if form == "other class" else path.parent
        shutil.copy(path, folder / f"{path.parent.name} {path.stem} (copy).png")
    twice = data.concatenate(once, once) if form == "joined" else data.image_folder(tmp_path, 8)
    for seed in range(5):
        parts = data.split(twice.arrays() if form == "arrays" else twice, 0.2, seed=seed)
        train, valid = sides(parts)
        assert train.isdisjoint(valid)
        assert (len(parts[0]), len(parts[1])) == (32, 8)


def test_one_picture_a_class_cannot_be_split(tmp_path):
    make_folder(tmp_path, count=1)
    once = data.image_folder(tmp_path, 8)
    for dataset in once, data.concatenate([once] * 5):
        with pytest.raises(ValueError, match="no class has 2 different samples"):
            data.split(dataset)


def table(count=40, labels=("bag", "shirt"), scale=255):
    pixels = np.random.default_rng(0).integers(0, 256, (count, 16)) * scale / 255
    return [[labels[i % len(labels)], *row] for i, row in enumerate(pixels.round(4).tolist())]


def read(rows, folder):
    lines = [["label", *(f"p{i}" for i in range(16))], *rows]
    (folder / "t.csv").write_text("\n".join(",".join(map(str, line)) for line in lines))
    return data.read_csv(folder / "t.csv")


@pytest.mark.parametrize(("scale", "cell"), [(255, 255255), (255, 2550), (255, -9999), (1, 128)])
@pytest.mark.parametrize("count", [6, 400])
def test_a_stray_cell_is_named(cli, tmp_path, scale, cell, count):
    rows = table(count, scale=scale)
    for row in rows[4::50]:
        row[3] = cell
    with pytest.raises(ValueError, match=rf"row 6, column 4 \('p2'\) is {cell}"):
        read(rows, tmp_path)
    assert_refused(cli("train t.csv -o model"), "row 6, column 4")


@pytest.mark.parametrize("labels", [(0, 1), ("bag", "shirt")])
@pytest.mark.parametrize(
    ("name", "summary"), [("Total", np.sum), ("Summe", np.sum), (20, np.sum), ("Average", np.mean)]
)
def test_a_summary_row_is_named(tmp_path, labels, name, summary):
    rows = table(labels=labels)
    rows.append([name, *summary([row[1:] for row in rows], axis=0)])
    with pytest.raises(ValueError, match=f"row 42, column 1 .*{name}"):
        read(rows, tmp_path)


def test_tables_that_are_only_unusual_are_read(tmp_path):
    dark = table(scale=30)
    dark[7][5] = 255
    for rows in dark, table(scale=65535), table(scale=0), table(labels=("sum", "product")):
        assert len(read(rows, tmp_path)) == 40
    tails = np.exp(np.random.default_rng(0).normal(0, 1.5, (40, 16)))
    tails[3, 3] = 10 * tails.max()
    assert len(read([[i % 2, *row] for i, row in enumerate(tails)], tmp_path)) == 40
    assert read(table(labels="aA"), tmp_path).classes == ["A", "a"]
    assert len(read(table(labels=("A", "A-", "-A", "A+")), tmp_path).classes) == 4


@pytest.mark.parametrize(
    "names", [("Shirt", "shirt"), ("Ankle boot", "ankle_boot"), ("hat", "hat.")]
)
def test_one_class_in_two_spellings_names_both(tmp_path, names):
    x, both = np.zeros((2, 3)), f"{names[0]!r} and {names[1]!r}"
    for attempt in (
        lambda: read(table(labels=(*names, "bag")), tmp_path),
        lambda: data.as_dataset((x, names)),
        lambda: data.concatenate((x, [names[0], "bag"]), (x, [names[1], "bag"])),
    ):
        with pytest.raises(ValueError, match=both):
            attempt()


@pytest.fixture
def damaged(tmp_path):
    """Forty photos, of which a PNG and a JPEG are cut short."""
    make_folder(tmp_path / "d", count=19, size=(70, 80))
    for name in "cat/half.png", "dog/short.jpg":
        Image.open(tmp_path / "d/cat/0.png").save(path := tmp_path / "d" / name)
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    return tmp_path / "d"


def test_train_names_every_damaged_picture_before_any_heavy_work(cli, damaged, monkeypatch):
    monkeypatch.setattr(data, "download", lambda *_: pytest.fail("the weights were fetched"))
    for name in "half.png", "short.jpg":
        assert_refused(cli("train d -o model"), name)


@pytest.mark.parametrize("memory", [0, 2**20])
def test_the_library_names_every_damaged_picture(damaged, memory):
    pictures, steps = data.image_folder(damaged, 8, memory=memory), []
    model = nn.Sequential(nn.Flatten(), nn.Dense(2), input_shape=(8, 8, 3))
    cats, dogs = (pictures.subset(pictures.labels == label) for label in (0, 1))
    watching = nn.observe(lambda _, x, forward: steps.append(1) or forward(*x))
    with watching, pytest.raises(ValueError, match=r"half\.png.*short\.jpg"):
        md.fit(model, cats, validation=dogs, batch_size=2)
    assert not steps
    for use in md.evaluate, md.predict:
        with pytest.raises(ValueError, match=r"half\.png.*short\.jpg"):
            use(model, pictures, batch_size=2)


def test_predict_prints_the_rest_and_names_the_damaged(cli, damaged):
    md.save(md.models.small_cnn(2, input_shape=(8, 8, 3)), "model", like=data.image_folder("d", 8))
    status, out, err = cli("predict model d missing.png")
    assert (status, len(out.splitlines()), len(err.splitlines())) == (1, 38, 3)
    assert all(name in err and name not in out for name in ("half", "short", "missing"))
