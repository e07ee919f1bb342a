"""Pixel arrays: (height, width, channels), either uint8 in 0..255 or float32 in 0..1.

Pictures stay uint8 for as long as they can, which takes a quarter of the memory and time.
"""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Array = NDArray[Any]
Size = int | tuple[int, int]
Box = tuple[int, int, int, int]  # top, left, height, width

CHANNELS = {"L": 1, "RGB": 3, "RGBA": 4}
FILTERS = {name: Image.Resampling[name.upper()] for name in ("nearest", "bilinear", "bicubic")}
RESAMPLES = (*FILTERS, "bilinear_no_antialias")
MAX_SIDE = 4096  # of a network's input; it bounds what a model file can make us allocate
MAX_OVERHANG = 8  # a strip is cut to this many times the length needed before it is scaled up


def check_size(size: Any) -> tuple[int, int]:
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(
        isinstance(side, int | np.integer) and not isinstance(side, bool) and 0 < side <= MAX_SIDE
        for side in sides
    ):
        raise ValueError(f"a size is (height, width), each from 1 to {MAX_SIDE}, not {size!r:.60}")
    return int(sides[0]), int(sides[1])


def check_choice(name: str, value: Any, choices: Any) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r:.60}")


def check_crop(crop: Any, size: tuple[int, int]) -> float | None:
    if crop is None:
        return None
    if not (isinstance(crop, Real) and 0 < float(crop) <= 1):
        raise ValueError(f"crop is a share of the picture, above 0 and up to 1, not {crop!r:.60}")
    if max(size) / float(crop) > MAX_SIDE:
        raise ValueError(f"size / crop must be at most {MAX_SIDE}, not {max(size)} / {crop}")
    return float(crop)


def check_pixels(image: Any) -> Array:
    pixels = np.asarray(image)
    if pixels.ndim != 3 or pixels.size == 0:
        raise ValueError(f"an image has shape (height, width, channels), not {pixels.shape}")
    if pixels.dtype != np.uint8 and pixels.dtype.kind != "f":
        raise TypeError(f"an image holds uint8 or floats, not {pixels.dtype}")
    return pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32, copy=False)


def to_float(pixels: Array, out: Array | None = None) -> Array:
    white = 255 if pixels.dtype == np.uint8 else 1
    result: Array = np.divide(pixels, white, out=out, dtype=np.float32)
    return result


def from_pillow(image: Image.Image) -> Array:
    return np.atleast_3d(np.asarray(image))


class Framing(NamedTuple):
    """A resize: stretch `source` to `scaled`, then cut out `middle`."""

    source: Box
    scaled: tuple[int, int]
    middle: Box


def frame(shape: tuple[int, ...], size: tuple[int, int], share: float | None) -> Framing:
    """Just cover `size / share`, and keep the middle `size`. It rounds as torchvision does."""
    if not share:
        return Framing((0, 0, shape[0], shape[1]), size, (0, 0, *size))
    height, width = (int(side / share) for side in size)
    rows = min(shape[0], -(-MAX_OVERHANG * shape[1] * height // width))
    columns = min(shape[1], -(-MAX_OVERHANG * shape[0] * width // height))
    scaled = max(height, rows * width // columns), max(width, columns * height // rows)
    return Framing(_centred((rows, columns), shape), scaled, _centred(size, scaled))


def _centred(size: tuple[int, int], within: tuple[int, ...]) -> Box:
    return round((within[0] - size[0]) / 2), round((within[1] - size[1]) / 2), *size


def resize(
    pixels: Array, size: tuple[int, int], resample: str, share: float | None = None
) -> Array:
    """Stretch to `size`; or with a `share`, keep the aspect ratio and that much of the middle."""
    if share:
        source, scaled, middle = frame(pixels.shape, size, share)
        return crop(resize(crop(pixels, source), scaled, resample), middle).copy()
    if pixels.shape[:2] == size:
        return pixels
    if resample not in FILTERS:
        return _interpolate(_interpolate(to_float(pixels), 0, size[0]), 1, size[1])
    if pixels.dtype == np.uint8 and pixels.shape[2] in (3, 4):
        return from_pillow(Image.fromarray(pixels).resize(size[::-1], FILTERS[resample]))
    planes = (Image.fromarray(pixels[..., channel]) for channel in range(pixels.shape[2]))
    result = np.dstack([np.asarray(p.resize(size[::-1], FILTERS[resample])) for p in planes])
    if resample == "bicubic" and pixels.dtype != np.uint8:  # it overshoots black and white at edges
        result.clip(min(pixels.min(), 0), max(pixels.max(), 1), out=result)
    return result


class Original(NamedTuple):
    """The picture of which an image holds one pixel for each `scale` by `scale` block."""

    height: int
    width: int
    scale: int = 1
    top: int = 0  # how far the first blocks overhang the picture
    left: int = 0

    def corners(self, box: Box) -> tuple[float, ...]:
        """Where a box of the picture lies in the image."""
        moved = box[0] + self.top, box[1] + self.left, *box[2:]
        return tuple(side / self.scale for side in _corners(moved))


def resize_image(
    image: Image.Image,
    size: tuple[int, int],
    resample: str,
    share: float | None,
    original: Original | None = None,
) -> Image.Image:
    """`resize` for a Pillow image, which saves copying a large photo into an array."""
    original = original or Original(image.height, image.width)
    source, scaled, middle = frame(original[:2], size, share)
    box: Any = original.corners(source)
    if share:
        return image.resize(scaled[::-1], FILTERS[resample], box).crop(_corners(middle))
    # A picture over six times too large is first shrunk by averaging blocks: far quicker.
    return image.resize(size[::-1], FILTERS[resample], box, reducing_gap=3)


def _corners(box: Box) -> tuple[int, int, int, int]:
    top, left, height, width = box
    return left, top, left + width, top + height


def _interpolate(pixels: Array, axis: int, length: int) -> Array:
    """Blend the two pixels nearest to each new pixel's centre, however far the image shrinks."""
    old = pixels.shape[axis]
    centres = np.clip((np.arange(length) + 0.5) * old / length - 0.5, 0, old - 1)
    before = centres.astype(int)
    weight = (centres - before).astype(np.float32).reshape(-1, *[1] * (2 - axis))
    low, high = pixels.take(before, axis), pixels.take(np.minimum(before + 1, old - 1), axis)
    blended: Array = low + (high - low) * weight
    return blended


def crop(pixels: Array, box: Box) -> Array:
    top, left, height, width = box
    return pixels[top : top + height, left : left + width]
