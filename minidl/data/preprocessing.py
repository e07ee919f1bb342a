"""What turns a picture into a network's input. It is saved with the model."""

from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any, Self

import numpy as np

from minidl.data import pixels as px
from minidl.data.images import Source, decode
from minidl.data.pixels import Array, Size
from minidl.data.transforms import CenterCrop, Normalize, Resize, as_steps

STEPS = {step.__name__: step for step in (Resize, CenterCrop, Normalize)}
MAX_STEPS = 16


@dataclass(frozen=True)
class Preprocessing:
    """Decode in `mode`, resize to `size`, then apply each step of `transform`.

    The picture is stretched, unless `crop` is given: see `transforms.Resize`.
    """

    size: Size
    mode: str = "RGB"
    resample: str = "bilinear"
    transform: Any = ()
    _: KW_ONLY
    crop: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", px.check_size(self.size))
        object.__setattr__(self, "transform", as_steps(self.transform))
        px.check_choice("mode", self.mode, px.CHANNELS)
        object.__setattr__(self, "crop", self.resize.crop)  # which checks `resample` too
        if len(self.transform) > MAX_STEPS:
            raise ValueError(f"a transform has at most {MAX_STEPS} steps")
        for step in self.transform:
            if type(step) not in STEPS.values():
                raise TypeError(
                    f"transform is saved with the model, so it takes only {', '.join(STEPS)}; "
                    f"random steps go in augment. Got {step!r}"
                )
        _ = self.shape  # raises if one step does not fit the one before

    @property
    def resize(self) -> Resize:
        """The first step, which is taken while decoding."""
        return Resize(self.size, self.resample, crop=self.crop)

    @property
    def shape(self) -> tuple[int, ...]:
        """(height, width, channels) of the result."""
        shape: tuple[int, ...] = (*px.check_size(self.size), px.CHANNELS[self.mode])
        for step in self.transform:
            shape = step.output_shape(shape)
        return shape

    def __call__(self, image: Source) -> Array:
        out = np.empty(self.shape, np.float32)
        self.finish(decode(image, self.mode, self.resize), out)
        return out

    def finish(self, pixels: Array, out: Array) -> None:
        """Transform decoded pixels into `out`; floats are made last, straight into their place."""
        steps, last = self.transform, px.to_float
        if steps and isinstance(steps[-1], Normalize):
            steps, last = steps[:-1], steps[-1]
        for step in steps:
            pixels = step(pixels)
        if pixels.shape != out.shape:
            raise ValueError(
                f"augment gives images of shape {pixels.shape}, but prediction will give "
                f"{out.shape}: make the sizes agree, or add a CenterCrop to transform"
            )
        last(pixels, out=out)

    def to_json(self) -> dict[str, Any]:
        """A description that `json.dumps` accepts."""
        steps = [{"type": type(step).__name__, **_settings(step)} for step in self.transform]
        return _settings(self) | {"transform": steps}

    @classmethod
    def from_json(cls, description: Any) -> Self:
        """The reverse of `to_json`. The description may come from anyone's file."""
        try:
            steps = [{**step} for step in description["transform"][: MAX_STEPS + 1]]
            transform = [STEPS[step.pop("type")](**step) for step in steps]
            return cls(**{**description, "transform": transform})
        except KeyError as error:
            raise ValueError(f"bad preprocessing: missing or unknown {error!s:.60}") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"bad preprocessing: {' '.join(str(error)[:300].split())}") from None


def _settings(step: Any) -> dict[str, Any]:
    return {name: value for name, value in asdict(step).items() if value is not None}


def normalize_steps(preprocessing: Preprocessing | None) -> list[Normalize]:
    steps = preprocessing.transform if preprocessing else ()
    return [step for step in steps if isinstance(step, Normalize)]


def pixel_range(preprocessing: Preprocessing | None) -> tuple[Array, Array]:
    """What the darkest and the brightest pixel become on their way to the model."""
    ends = np.array([[0.0], [1.0]])
    for step in normalize_steps(preprocessing):
        ends = (ends - step.mean) / step.std
    return ends[0], ends[1]
