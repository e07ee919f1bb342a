"""A JPEG that is decoded at reduced scale shows what the whole one shows, in the same place."""

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from minidl import data
from minidl.data import reduced
from minidl.data import transforms as T

# One pixel more than a multiple of 8, so the last block of an eighth is nearly all overhang.
WIDTH, HEIGHT = 1201, 913


def photo(path, mode="RGB", **options):
    """Steep enough that a shift by a few of its pixels shows."""
    colours = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)
    image = Image.fromarray(colours).resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR)
    image.convert(mode).save(path, quality=95, **options)
    return path


def levels_apart(a, b):
    return np.abs(a - b).mean() * 255


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_lands_where_pillow_puts_it(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = photo(tmp_path / "a.jpg", exif=exif)
    with Image.open(path) as image:
        whole = np.asarray(ImageOps.exif_transpose(image))
    for resample, crop in ("bilinear", None), ("bicubic", None), ("bicubic", 0.875):
        prepare = data.Preprocessing((16, 20), resample=resample, crop=crop)
        assert levels_apart(prepare(path), prepare.resize(whole) / 255) < 0.7


@pytest.mark.parametrize(
    ("resize", "scale"),
    [
        (T.Resize(76), 8),
        (T.Resize(77), 4),
        (T.Resize(76, "bicubic"), 4),
        (T.Resize(76, crop=0.5), 4),
        (T.Resize((10, 300)), 2),
        (T.Resize(305), 1),
        (T.Resize(10, "nearest"), 1),
        (T.Resize(10, "bilinear_no_antialias"), 1),
        (None, 1),
    ],
)
def test_the_scale_leaves_room_to_antialias(tmp_path, resize, scale):
    with Image.open(photo(tmp_path / "a.jpg")) as image:
        reduced.draft(image, resize)
        assert np.asarray(image).shape[:2] == (-(-HEIGHT // scale), -(-WIDTH // scale))


def swapped_primaries():
    """sRGB with red and blue exchanged, so that ignoring the profile is plain to see."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
@pytest.mark.parametrize("stored", ["L", "CMYK", "progressive", "profile"])
def test_colours_are_those_of_the_whole_picture(tmp_path, stored, mode):
    options = {
        "progressive": {"progressive": True},
        "profile": {"icc_profile": swapped_primaries()},
    }
    path = photo(tmp_path / "a.jpg", **options.get(stored, {"mode": stored}))
    with Image.open(path) as image:
        whole = data.load_image(image, 32, mode=mode)
        assert image.size == (WIDTH, HEIGHT)  # the caller's image is left whole
    assert levels_apart(data.load_image(path, 32, mode=mode), whole) < 1
    if stored == "profile" and mode == "RGB":
        plain = data.load_image(photo(tmp_path / "b.jpg"), 32)
        assert levels_apart(data.load_image(path, 32), plain[..., ::-1]) < 1


def test_first_passes_cached_passes_and_prediction_see_the_same_pixels(tmp_path):
    (tmp_path / "a").mkdir()
    path = photo(tmp_path / "a" / "a.jpg")
    for memory in 0, 2**20:
        dataset = data.image_folder(tmp_path, 32, memory=memory)
        for _ in range(2):
            ((x, _),) = data.batches(dataset, 1)
            np.testing.assert_array_equal(x.numpy()[0], dataset.preprocessing(path))


def test_half_a_large_jpeg_is_still_an_error(tmp_path):
    path = photo(tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ValueError, match=r"cannot read .*a\.jpg"):
        data.load_image(path, 32)
