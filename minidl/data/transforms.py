"""Image transforms. Each takes a (height, width, channels) array and leaves it unchanged.

`Resize`, `CenterCrop` and `Normalize` are deterministic, so a model can carry them. The others
are for `augment`, and draw from the generator that they are given.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance

from minidl.data import pixels as px
from minidl.data.pixels import Array, Size
from minidl.runtime import randomness

Rng = np.random.Generator
Step = Callable[[Array, Rng], Array]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Resize:
    """Stretch to `size` or, with `crop`, keep the aspect ratio and cut out the middle.

    `crop=1` keeps as much as fits, and `crop=0.875` that share of its height and width. "bilinear"
    and "bicubic" antialias; "nearest" and "bilinear_no_antialias" do not.
    """

    size: Size
    resample: str = "bilinear"
    _: KW_ONLY
    crop: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", size := px.check_size(self.size))
        object.__setattr__(self, "crop", px.check_crop(self.crop, size))
        px.check_choice("resample", self.resample, px.RESAMPLES)

    def __call__(self, image: Array, rng: Rng | None = None) -> Array:
        return px.resize(px.check_pixels(image), px.check_size(self.size), self.resample, self.crop)

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*px.check_size(self.size), shape[2])


@dataclass(frozen=True)
class CenterCrop:
    size: Size

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", px.check_size(self.size))

    def __call__(self, image: Array, rng: Rng | None = None) -> Array:
        image = px.check_pixels(image)
        height, width, _ = self.output_shape(image.shape)
        top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
        return px.crop(image, (top, left, height, width))

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        height, width = px.check_size(self.size)
        if height > shape[0] or width > shape[1]:
            raise ValueError(f"cannot crop {height}x{width} from a {shape[0]}x{shape[1]} image")
        return height, width, shape[2]


@dataclass(frozen=True)
class Normalize:
    """(value - mean) / std, on values in 0..1: one number for all channels, or one for each."""

    mean: float | Sequence[float]
    std: float | Sequence[float]

    def __post_init__(self) -> None:
        for name, low in ("mean", -1e6), ("std", 1e-6):
            given = getattr(self, name)
            values = np.atleast_1d(given)
            numeric = values.dtype.kind in "iuf" and values.ndim == 1
            if not (numeric and ((low <= values) & (values <= 1e6)).all()):
                raise ValueError(f"{name} must be numbers from {low} to 1e6, not {given!r:.60}")
            object.__setattr__(self, name, tuple(map(float, values)))

    def __call__(self, image: Array, rng: Rng | None = None, out: Array | None = None) -> Array:
        image = px.check_pixels(image)
        row = self.output_shape(image.shape)[1:]
        # Against whole rows, because NumPy broadcasts slowly along a last axis of 3.
        mean, std = (np.full(row, values, np.float32) for values in (self.mean, self.std))
        result = px.to_float(image, out)
        result -= mean
        result /= std
        return result

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if not {np.size(self.mean), np.size(self.std)} <= {1, shape[2]}:
            raise ValueError(f"{self!r:.200} does not fit an image with {shape[2]} channel(s)")
        return shape


class RandomTransform:
    def __call__(self, image: Array, rng: Rng | None = None) -> Array:
        rng = rng or np.random.default_rng(randomness.new_key())
        return self.apply(px.check_pixels(image), rng)

    def apply(self, image: Array, rng: Rng) -> Array:
        raise NotImplementedError


@dataclass(frozen=True)
class RandomFlip(RandomTransform):
    """Mirror left to right, or top to bottom if `vertical`."""

    probability: float = 0.5
    _: KW_ONLY
    vertical: bool = False

    def __post_init__(self) -> None:
        _check_range("probability", self.probability, 1)

    def apply(self, image: Array, rng: Rng) -> Array:
        if rng.random() >= self.probability:
            return image
        if self.vertical:
            return image[::-1]
        return image.take(np.arange(image.shape[1])[::-1], axis=1)  # a view would be slow to read


@dataclass(frozen=True)
class RandomResizedCrop(RandomTransform):
    """Cut out a random share of the area (`scale`) and width / height (`ratio`), and resize it."""

    size: Size
    _: KW_ONLY
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    resample: str = "bilinear"

    def __post_init__(self) -> None:
        Resize(self.size, self.resample)  # checks both
        if not (0 < self.scale[0] <= self.scale[1] <= 1 and 0 < self.ratio[0] <= self.ratio[1]):
            raise ValueError(f"scale (at most 1) and ratio are positive (low, high) pairs: {self}")

    def apply(self, image: Array, rng: Rng) -> Array:
        patch = px.crop(image, self._box(image.shape[0], image.shape[1], rng))
        return px.resize(patch, px.check_size(self.size), self.resample)

    def _box(self, rows: int, columns: int, rng: Rng) -> px.Box:
        for _ in range(10):
            area = rows * columns * rng.uniform(*self.scale)
            ratio = math.exp(rng.uniform(math.log(self.ratio[0]), math.log(self.ratio[1])))
            height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < height <= rows and 0 < width <= columns:
                top, left = rng.integers([rows - height + 1, columns - width + 1])
                return top, left, height, width
        # Nothing drawn fits: take the largest central box of an allowed ratio.
        height = max(1, min(rows, round(columns / self.ratio[0])))
        width = max(1, min(columns, round(rows * self.ratio[1])))
        return (rows - height) // 2, (columns - width) // 2, height, width


@dataclass(frozen=True)
class ColorJitter(RandomTransform):
    """Scale brightness, contrast and saturation by 1 +- their strength, and turn the hue by up to
    `hue` of a full circle. It works at 8 bits, and leaves alpha alone."""

    brightness: float = 0
    contrast: float = 0
    saturation: float = 0
    hue: float = 0

    def __post_init__(self) -> None:
        for name, strength in vars(self).items():
            _check_range(name, strength, 0.5 if name == "hue" else 1)

    def apply(self, image: Array, rng: Rng) -> Array:
        if not any(vars(self).values()):
            return image
        colours = image[..., :3] if image.shape[2] >= 3 else image[..., 0]
        if image.dtype != np.uint8:
            if not (colours.min() >= 0 and colours.max() <= 1):
                raise ValueError("ColorJitter needs values in 0..1, so it comes before Normalize")
            colours = np.rint(colours * 255).astype(np.uint8)
        picture = Image.fromarray(colours)
        for enhancer, strength in (
            (ImageEnhance.Brightness, self.brightness),
            (ImageEnhance.Contrast, self.contrast),
            (ImageEnhance.Color, self.saturation),
        ):
            if strength:
                picture = enhancer(picture).enhance(1 + rng.uniform(-strength, strength))
        if self.hue and picture.mode == "RGB":
            turn = round(rng.uniform(-self.hue, self.hue) * 255)
            hue, *rest = picture.convert("HSV").split()
            hue = hue.point([(value + turn) % 255 for value in range(256)])
            picture = Image.merge("HSV", [hue, *rest]).convert("RGB")
        result = px.from_pillow(picture)
        result = result if image.dtype == np.uint8 else px.to_float(result)
        alpha = image[..., result.shape[2] :]
        return np.dstack([result, alpha]) if alpha.size else result


def as_steps(steps: Any) -> tuple[Any, ...]:
    """None, one transform or a list of them, as a tuple."""
    steps = () if steps is None else steps if isinstance(steps, list | tuple) else (steps,)
    for step in steps:
        if isinstance(step, type) or not callable(step):
            raise TypeError(f"expected a transform, such as RandomFlip(), not {step!r:.60}")
    return tuple(steps)


def _check_range(name: str, value: float, high: float) -> None:
    if not 0 <= value <= high:
        raise ValueError(f"{name} must be from 0 to {high}, not {value}")
