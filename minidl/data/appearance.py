"""What a viewer does to a file's stored pixels, and Pillow leaves undone."""

import io
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from minidl.data.pixels import Array

ORIENTATION, BITS_PER_SAMPLE, PHOTOMETRIC = 274, 258, 262  # tags of TIFF, and so of EXIF
WHITE_IS_ZERO = 0
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow brings these PNG samples to 8 bits, but not the value that stands for "transparent".
TO_8_BITS = {"L;2": 85, "L;4": 17, "RGB;16B": 1 / 256}
PROFILE_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}


def load(image: Image.Image) -> None:
    tiles = getattr(image, "tile", None)  # they are gone once it is loaded
    scale = TO_8_BITS.get(str(tiles[0][3])) if tiles and image.format == "PNG" else None
    image.load()
    if scale and "transparency" in image.info:
        value = (np.array(image.info["transparency"]) * scale).astype(int).tolist()
        if np.max(value) <= 255:  # or it is a grey that a newer Pillow has already scaled
            image.info["transparency"] = tuple(value) if image.mode == "RGB" else value


def turn_of(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # a viewer shows a picture whose EXIF cannot be read as it is
        return EXIF_TRANSPOSES.get(int(image.getexif()[ORIENTATION]))
    return None


def upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also rewrites the other tags, and fails on a malformed one."""
    turn = turn_of(image)
    return image if turn is None else image.transpose(turn)


def high_depth_grey(image: Image.Image) -> Array:
    """(height, width, 2): grey and alpha in 0..1, of a picture with over 8 bits a pixel."""
    tags, values = getattr(image, "tag_v2", {}), np.asarray(upright(image))
    white = 1 if image.mode == "F" else 4095 if tags.get(BITS_PER_SAMPLE) == (12,) else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"its values run from {values.min()} to {values.max()}, not 0 to {white}")
    grey = values.astype(np.float32) / white
    alpha = values != image.info.get("transparency", -1)
    return np.dstack([1 - grey if tags.get(PHOTOMETRIC) == WHITE_IS_ZERO else grey, alpha])


def srgb_transform(image: Image.Image) -> Any:
    """From the picture's colour profile to sRGB. None if there is nothing to change."""
    profile = image.info.get("icc_profile")
    transform = _transform(profile) if isinstance(profile, bytes) else None
    mode = {"LA": "L", "1": "L", "P": "RGB", "RGBA": "RGB"}.get(image.mode, image.mode)
    return transform if transform and transform.input_mode == mode else None


@lru_cache(maxsize=32)  # a camera writes the same profile into every photo
def _transform(profile: bytes) -> Any:
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = PROFILE_MODES[source.profile.xcolor_space.strip()]
        flags = ImageCms.Flags.NOCACHE  # so that threads can share it
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(source, srgb, mode, "RGB", flags=flags)
    except (OSError, KeyError, ValueError, ImageCms.PyCMSError):  # a viewer ignores it too
        return None
    # Most profiles are sRGB under one name or another, and those pictures keep their exact pixels.
    colours = (np.indices((6, 6, 6)).reshape(3, 1, -1).T * 51).astype(np.uint8)
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if abs(change).max() > 2 else None
