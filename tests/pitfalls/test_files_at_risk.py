import builtins
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import minidl as md
from minidl import data, explain, saving
from minidl.cli import recipe
from tests.cli.samples import assert_refused, make_folder, make_table
from tests.test_models import as_timm_saves
from tests.training.toys import assert_same, blobs, convnet, passthrough, weights


@contextmanager
def room_for(size):
    """As on a nearly full disk, no file can grow past `size` bytes."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_flipped_bit_anywhere_in_a_file_is_refused(tmp_path):
    model, path = passthrough(2), tmp_path / "model"
    model.classes = ["cat", "dog"]
    md.save(model, path)
    whole = path.read_bytes()
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << position % 8
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged" if position >= len(whole) - 24 else "load"):
            md.load(path)


def test_a_damaged_checkpoint_is_not_resumed(tmp_path):
    path = tmp_path / "run"
    md.fit(convnet(), blobs(), checkpoint=path)
    moment = saving.read_file(path)[0]["/optimizer/0/0"].tobytes()
    path.write_bytes(path.read_bytes().replace(moment, moment[:-1] + bytes([moment[-1] ^ 64])))
    with pytest.raises(ValueError, match="damaged"):
        md.fit(convnet(), blobs(), epochs=2, checkpoint=path, resume=True)


@pytest.fixture(scope="module")
def timm_weights():
    """Random ones for 5 classes, by timm's names and in PyTorch's layout."""
    rng, arrays = np.random.default_rng(0), as_timm_saves("resnet18", 5)
    return {"bn1.num_batches_tracked": np.array(7)} | {
        name: rng.random(array.shape, np.float32) for name, array in arrays.items()
    }


def test_pretrained_takes_a_file(timm_weights, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "download", lambda *_: pytest.fail("ImageNet's were fetched"))
    save_file(timm_weights, path := tmp_path / "mine.safetensors")
    model, other = (
        md.models.resnet18(n, pretrained=file) for n, file in [(5, str(path)), (2, path)]
    )
    last = timm_weights["layer4.1.conv2.weight"].transpose(2, 3, 1, 0)
    np.testing.assert_array_equal(model.backbone[8][1].main[3].weight, last)
    np.testing.assert_array_equal(model.head.weight, timm_weights["fc.weight"].T)
    assert_same(weights(other.backbone), weights(model.backbone))
    with pytest.raises(ValueError, match="pass classes=5"):
        md.models.resnet18(pretrained=path)
    with pytest.raises(FileNotFoundError, match="absent"):
        md.models.resnet18(pretrained=tmp_path / "absent.safetensors")
    save_file(timm_weights | {"layer1.2.conv1.weight": np.ones(1)}, path)  # as a ResNet-34 has
    with pytest.raises(ValueError, match=r"layer1\.2\.conv1\.weight' too many"):
        md.models.resnet18(5, pretrained=path)


def interrupt(*_, **__):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("moment", ["last line", "saving", "evaluating", "closed pipe"])
def test_a_finished_model_is_saved_whatever_comes_next(cli, tmp_path, monkeypatch, moment):
    make_table(tmp_path / "t.csv")
    cli("train t.csv -o expected --epochs 2")
    (tmp_path / "model").write_text("an earlier one")
    write, show = saving.model_files.write_file, print

    def printing(*parts, **options):
        show(*parts, **options)
        if str(parts[0]).startswith("epoch 2/2"):
            if moment == "closed pipe":
                raise OSError("nobody is reading")
            interrupt()

    if moment == "saving":
        monkeypatch.setattr(saving.model_files, "write_file", lambda *a: interrupt() or write(*a))
    elif moment == "evaluating":
        monkeypatch.setattr(recipe, "evaluate", interrupt)
    else:
        monkeypatch.setattr(builtins, "print", printing)
    status = cli("train t.csv -o model --epochs 2 --overwrite")[0]
    assert status == (1 if moment == "closed pipe" else 130)
    assert Path("model").read_bytes() == Path("expected").read_bytes()


@pytest.mark.parametrize("room", [0, 4000])
def test_a_full_disk_is_found_before_training(cli, tmp_path, room):
    make_table(tmp_path / "t.csv")
    model, epochs = md.models.small_cnn(3, input_shape=(6, 6, 1)), []
    with room_for(room):
        results = cli("train t.csv -o model"), cli("demo")
        with pytest.raises(OSError, match="cannot write there"):
            md.fit(model, blobs(), checkpoint="run", callbacks=[epochs.append])
    for result in results:
        assert_refused(result, "cannot write there")
    assert (epochs, [path.name for path in tmp_path.iterdir()]) == ([], ["t.csv"])


def test_a_model_never_replaces_a_picture(cli, tmp_path):
    make_folder(tmp_path / "d", count=3)
    Path("d/cat/2.png").rename("d/cat/no suffix")
    Path("link").symlink_to("d/dog/0.png")
    before = {path: path.read_bytes() for path in data.image_files("d")}
    for target in "d/cat/1.png", "d/cat/no suffix", "link":
        assert_refused(cli("train d --overwrite -o", target), "is a picture")
        with pytest.raises(OSError, match="is a picture"):
            md.save(convnet(), target)
    assert {path: path.read_bytes() for path in data.image_files("d")} == before


@pytest.mark.parametrize("name", ["page.html", "curves.png", "heat.svg"])
def test_a_full_disk_leaves_the_old_page_or_figure(tmp_path, name):
    model, (x, y), path = convnet(), blobs(), tmp_path / name
    write = {
        "page.html": lambda: explain.write_page(model, x[0], path),
        "curves.png": lambda: md.plots.curves({"loss": y}).savefig(path),
        "heat.svg": lambda: explain.grad_cam(model, x[0]).plot(path),
    }[name]
    write()
    before = path.read_bytes()
    with room_for(1000), pytest.raises(OSError, match=f"cannot save .*{name}"):
        write()
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])
