import io
import pickle
import struct
import sys
import zlib
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

from minidl import data
from minidl.data import transforms as T
from tests.conftest import require

NOISE = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)


def encoded(kind="PNG", pixels=NOISE):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def write(folder, names, content=None):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encoded() if content is None else content)
    return folder


def test_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise, so the left side becomes the top
    stored = Image.fromarray(np.array([[255, 255, 0, 0]] * 2, np.uint8))
    stored.save(tmp_path / "a.jpg", exif=exif, quality=100)
    with Image.open(tmp_path / "a.jpg") as opened:
        for source in tmp_path / "a.jpg", opened, opened:
            upright = data.load_image(source, mode="L")[..., 0]
            assert upright.round().tolist() == [[1, 1], [1, 1], [0, 0], [0, 0]]


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
def test_sixteen_bit_grey(tmp_path, suffix):
    (tmp_path / "a").mkdir()
    path = tmp_path / "a" / f"deep.{suffix}"
    Image.fromarray(np.array([[0, 32768, 65535]], np.uint16)).save(path)
    for image in data.load_image(path), data.image_folder(tmp_path, (1, 3))[0][0]:
        np.testing.assert_allclose(image, [[[0] * 3, [0.5] * 3, [1] * 3]], atol=1e-4)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_shows_white(tmp_path, mode):
    drawing = Image.fromarray(np.array([[[0, 0, 0, 255], [0, 0, 0, 0]]], np.uint8))
    drawing.convert(mode).save(tmp_path / "a.png")
    assert data.load_image(tmp_path / "a.png").tolist() == [[[0, 0, 0], [1, 1, 1]]]
    assert data.load_image(tmp_path / "a.png", mode="L").tolist() == [[[0], [1]]]
    assert data.load_image(tmp_path / "a.png", mode="RGBA")[0, :, 3].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("name", "mode"),
    [(f"a.{suffix}", "RGB") for suffix in ("JPG", "Png", "webp", "bmp", "gif", "tif", "tga", "ico")]
    + [("a.jpg", "CMYK"), ("a.png", "P"), ("a.tif", "LAB")],
)
def test_formats_and_modes(tmp_path, name, mode):
    Image.new("RGB", (16, 16), (204, 102, 51)).convert(mode).save(tmp_path / name)
    (path,) = data.image_files(tmp_path)
    np.testing.assert_allclose(data.load_image(path, (1, 1)), [[[0.8, 0.4, 0.2]]], atol=0.02)


def test_heic_loads_with_its_extra_and_names_it_otherwise(tmp_path, monkeypatch):
    require(find_spec("pillow_heif"), "the heic extra")
    import pillow_heif as heif

    heif.from_pillow(Image.new("RGB", (64, 32), (204, 102, 51))).save(tmp_path / "IMG_1.HEIC")
    image = data.load_image(tmp_path / "IMG_1.HEIC")
    np.testing.assert_allclose(image, np.full((32, 64, 3), [0.8, 0.4, 0.2]), atol=0.03)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ValueError, match=r"IMG_1.HEIC.*minidl\[heic\]"):
        data.load_image(*data.image_files(tmp_path))


def test_clutter_is_passed_over_and_no_picture_is(tmp_path):
    pictures = ["a/1.PNG", "a/deep/er/2.png", "a/no suffix", "b/photo.jpg_large", "b/猫 (1).jpg"]
    write(tmp_path, [*pictures, "a/._x.png", ".ipynb_checkpoints/x.png", "__MACOSX/a/x.png"])
    write(tmp_path, [".DS_Store", "LICENSE.txt", "a/Thumbs.db", "notes/x.txt"], b"some words")
    write(tmp_path, ["a/cars.txt"], b"BMW photos, taken in the spring of that year")
    write(tmp_path, ["a/plan.txt"], b"P1 is the first of the pictures")
    dataset = data.image_folder(tmp_path, 4)
    assert dataset.paths == [tmp_path / name for name in pictures]
    assert (dataset.classes, dataset.labels.tolist()) == (["a", "b"], [0, 0, 0, 1, 1])


@pytest.mark.skipif(sys.platform == "win32", reason="links need privileges")
def test_links_are_followed_but_not_in_circles(tmp_path):
    write(tmp_path, ["set/a/1.png", "elsewhere/2.png"])
    (tmp_path / "set/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/a/up").symlink_to(tmp_path / "set")
    assert data.image_folder(tmp_path / "set", 4).labels.tolist() == [0, 1]


def test_a_validation_folder_takes_the_training_numbers(tmp_path):
    write(tmp_path, ["t/a/1.png", "t/b/1.png", "t/c/1.png", "v/a/1.png", "v/c/1.png"])
    train, valid = (data.image_folder(tmp_path / name, 4) for name in "tv")
    assert train[2][1] == valid.with_classes(train.classes)[1][1] == 2
    assert data.concatenate(valid, train).subset([1, 3]).labels.tolist() == [2, 1]


def test_bad_folders(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        data.image_folder(tmp_path / "nowhere", 4)
    with pytest.raises(ValueError, match="no pictures"):
        data.image_folder(tmp_path, 4)
    with pytest.raises(ValueError, match=r"loose\.png, have no class"):
        data.image_folder(write(tmp_path, ["a/1.png", "loose.png"]), 4)


@pytest.mark.parametrize("name", ["half.jpg", "half"])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP"])
def test_half_a_picture_is_an_error_that_names_it(tmp_path, kind, name):
    whole = encoded(kind)
    write(tmp_path, [f"a/{name}"], whole[: len(whole) // 2])
    with pytest.raises(ValueError, match=r"cannot read .*half"):
        list(data.batches(data.image_folder(write(tmp_path, ["a/good.png"]), 4), 1))


def test_a_picture_that_claims_to_be_huge_is_refused(tmp_path):
    png = bytearray(encoded())
    png[16:24] = struct.pack(">II", 60_000, 60_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    with pytest.raises(ValueError, match=r"huge\.png.*exceeds limit"):
        data.load_image(write(tmp_path, ["huge.png"], png) / "huge.png")


@pytest.mark.parametrize("size", [(3, 4), (20, 20), (24, 32)])
@pytest.mark.parametrize("crop", [None, 0.9])
def test_prediction_sees_the_pixels_that_training_saw(tmp_path, size, crop):
    path = write(tmp_path, ["a/1.jpg"], encoded("JPEG")) / "a/1.jpg"
    steps = [T.CenterCrop(3), T.Normalize(0.5, 2)]
    dataset = data.image_folder(tmp_path, size, crop=crop, transform=steps)
    ((x, _),) = data.batches(dataset, 1, shuffle=True)
    assert x.preprocessing == dataset.preprocessing
    with Image.open(path) as opened:
        for source in path, str(path), opened, opened.copy():
            assert np.array_equal(dataset.preprocessing(source), x.numpy()[0])


def test_a_folder_can_be_prepared_as_a_model_says(tmp_path):
    path = write(tmp_path, ["a/1.png"]) / "a/1.png"
    prepare = data.Preprocessing(5, "L", "bicubic", crop=0.5)
    assert np.array_equal(data.image_folder(tmp_path, prepare)[0][0], prepare(path))
    with pytest.raises(ValueError, match="has its own"):
        data.image_folder(tmp_path, prepare, transform=T.CenterCrop(2))


def test_pictures_are_kept_up_to_the_budget_and_streamed_beyond(tmp_path):
    write(tmp_path, [f"a/{i}.png" for i in range(5)])
    dataset = data.image_folder(tmp_path, 4, memory=2 * 4 * 4 * 3)
    dataset.subset(range(5)).arrays()
    write(tmp_path, [f"a/{i}.png" for i in range(5)], encoded(pixels=0 * NOISE))
    assert [bool(image.any()) for image, _ in dataset] == [True, True, False, False, False]
    assert not pickle.loads(pickle.dumps(dataset)).arrays()[0].any()
