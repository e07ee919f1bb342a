"""A picture is read as a viewer shows it."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from minidl import data

CORNER = np.zeros((16, 32), np.uint8)
CORNER[:8, :8] = 255
# The XYZ of each primary, under the D50 white that ICC profiles use.
ADOBE_RGB = [(0.60974, 0.31111, 0.01947), (0.20528, 0.62567, 0.06087), (0.14919, 0.06322, 0.74457)]
DISPLAY_P3 = [(0.51512, 0.2412, -0.00105), (0.29198, 0.69225, 0.04189), (0.1571, 0.06657, 0.78407)]
SRGB = [(0.43607, 0.22249, 0.01392), (0.38515, 0.71687, 0.09708), (0.14307, 0.06061, 0.7141)]
GREEN = 110, 190, 60


def loaded(tmp_path, contents, name="x.png", **options):
    (tmp_path / name).write_bytes(contents)
    return data.load_image(tmp_path / name, **options)


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def exif(orientation, *entries):
    """Each entry is (tag, type, count, four bytes of value)."""
    rows = [(274, 3, 1, struct.pack("<I", orientation)), *entries]
    table = b"".join(struct.pack("<HHI4s", *row) for row in rows)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(rows)) + table + bytes(4)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("odd", [(282, 2, 3, b"72"), (296, 2, 4, b"dpi"), (34665, 2, 2, b"x")])
def test_no_tag_but_the_orientation_matters(tmp_path, orientation, odd):
    stored = Image.fromarray(CORNER)
    clean = Image.open(io.BytesIO(encoded(stored, "JPEG", exif=exif(orientation))))
    shown = loaded(tmp_path, encoded(stored, "JPEG", exif=exif(orientation, odd)), mode="L")
    np.testing.assert_allclose(shown[..., 0] * 255, ImageOps.exif_transpose(clean), atol=1e-3)


def test_exif_that_cannot_be_read_is_passed_over(tmp_path):
    shown = loaded(
        tmp_path, encoded(Image.fromarray(CORNER), "PNG", exif=b"Exif\0\0junk"), mode="L"
    )
    np.testing.assert_array_equal(shown[..., 0] * 255, CORNER)


def profile(primaries, gamma=563 / 256):
    """The least that an ICC profile needs: three primaries, a white, and a curve for each."""

    def xyz(values):
        return b"XYZ " + struct.pack(">4i", 0, *(round(value * 65536) for value in values))

    white, curve = xyz((0.9642, 1, 0.8249)), b"curv" + struct.pack(">IIH2x", 0, 1, int(gamma * 256))
    tags = {b"wtpt": white, b"kTRC": curve}
    for letter, primary in zip(b"rgb", primaries):
        tags |= {b"%cXYZ" % letter: xyz(primary), b"%cTRC" % letter: curve}
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, value in tags.items():
        table, body = (
            table + struct.pack(">4sII", name, start + len(body), len(value)),
            body + value,
        )
    space = b"RGB " if primaries else b"GRAY"
    header = struct.pack(
        ">I4xI4s4s4s12x4s", start + len(body), 2 << 24, b"mntr", space, b"XYZ ", b"acsp"
    )
    return header.ljust(68, b"\0") + white[8:].ljust(60, b"\0") + table + body


def in_srgb(colour, primaries, gamma=563 / 256):
    light = np.linalg.solve(np.transpose(SRGB), (np.divide(colour, 255) ** gamma) @ primaries)
    light = light.clip(0, 1)
    return 255 * np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def test_adobe_rgb_becomes_srgb(tmp_path):
    file = encoded(Image.new("RGB", (8, 8), GREEN), "PNG", icc_profile=profile(ADOBE_RGB))
    np.testing.assert_allclose(loaded(tmp_path, file)[0, 0] * 255, [28, 191, 40], atol=1.5)


@pytest.mark.parametrize("primaries", [ADOBE_RGB, DISPLAY_P3])
@pytest.mark.parametrize(
    ("kind", "stored"), [("JPEG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("TIFF", "RGB")]
)
def test_a_profile_is_applied_in_every_format_and_mode(tmp_path, primaries, kind, stored):
    colour = 200, 90, 120
    image = Image.new("RGB", (32, 32), colour).convert(stored, palette=Image.Palette.ADAPTIVE)
    file = encoded(image, kind, icc_profile=profile(primaries))
    expected = in_srgb(colour, primaries)
    assert abs(expected - colour).max() > 8
    for mode, pixel in {
        "RGB": expected,
        "RGBA": [*expected, 255],
        "L": [expected @ [0.299, 0.587, 0.114]],
    }.items():
        np.testing.assert_allclose(
            loaded(tmp_path, file, size=4, mode=mode)[1, 1] * 255, pixel, atol=3
        )


def test_a_grey_profile_is_applied_and_a_broken_one_ignored(tmp_path):
    linear = encoded(Image.new("L", (2, 2), 55), "PNG", icc_profile=profile([], gamma=1))
    np.testing.assert_allclose(loaded(tmp_path, linear) * 255, 128, atol=1.5)
    for wrong in b"junk", profile(ADOBE_RGB)[:150], profile([]):
        file = encoded(Image.new("RGB", (2, 2), GREEN), "PNG", icc_profile=wrong)
        np.testing.assert_allclose(loaded(tmp_path, file)[0, 0] * 255, GREEN, atol=1e-3)


@pytest.mark.parametrize(("dtype", "white"), [("uint8", 255), ("uint16", 65535), ("float32", 1)])
def test_white_is_zero(tmp_path, dtype, white):
    file = encoded(Image.fromarray(np.array([[0, white]], dtype)), "TIFF")
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    shown = loaded(tmp_path, file.replace(black_is_zero, white_is_zero), "x.tif", mode="L")
    assert shown.ravel().tolist() == [1, 0]


def png(depth, colour_type, row, transparent):
    """Two pixels."""
    chunks = {
        b"IHDR": struct.pack(">IIBB3x", 2, 1, depth, colour_type),
        b"tRNS": transparent,
        b"IDAT": zlib.compress(b"\0" + row),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in chunks.items()
    )


@pytest.mark.parametrize(
    "file",
    [
        png(16, 0, struct.pack(">2H", 1000, 21845), struct.pack(">H", 1000)),
        png(
            16, 2, struct.pack(">6H", 900, 2000, 0, *[21845] * 3), struct.pack(">3H", 900, 2000, 0)
        ),
        png(4, 0, b"\x35", b"\0\x03"),
        png(2, 0, b"\x90", b"\0\x02"),
    ],
    ids=["16-bit grey", "16-bit colour", "4-bit grey", "2-bit grey"],
)
def test_a_transparent_value_shows_white(tmp_path, file):
    np.testing.assert_allclose(loaded(tmp_path, file)[0], [[1] * 3, [1 / 3] * 3], atol=1e-6)
    assert loaded(tmp_path, file, mode="RGBA")[0, :, 3].tolist() == [0, 1]


@pytest.mark.parametrize("lacking", [None, "AVIF", "QOI"])
def test_other_files_are_passed_over_whichever_formats_pillow_has(tmp_path, monkeypatch, lacking):
    """Pillow 11.0 has no AVIF."""
    Image.init()
    monkeypatch.delitem(Image.OPEN, lacking, raising=False)
    (tmp_path / "desktop.ini").write_text("[.ShellClassInfo]\r\n", "utf-16")
    (tmp_path / "Thumbs.db").write_bytes(b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(500))
    Image.fromarray(CORNER).save(tmp_path / "no suffix", "PNG")
    assert data.image_files(tmp_path) == [tmp_path / "no suffix"]
