"""Which parts of a picture speak for a class, and which picture a filter likes best."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.arity import check_one_input
from minidl.checks import check_int
from minidl.core.tensor import Tensor
from minidl.data.preprocessing import pixel_range
from minidl.explain.centres import placement
from minidl.explain.inputs import as_rgb, one_picture
from minidl.explain.results import Picture
from minidl.explain.trace import Step, Target, Trace, inspecting
from minidl.nn import Module
from minidl.ops.probabilities import final_logits
from minidl_kernels import Array

OCCLUSION_BATCH = 16


def saliency(model: Module, x: Any, target: Target = None) -> Picture:
    """How fast a class's score changes with each pixel: the largest slope among its channels."""
    x = one_picture(model, x)
    trace = Trace(model, x)
    return Picture(
        _title("Saliency", trace, target), pixel_gradients(trace, target), as_rgb(model, x)
    )


def pixel_gradients(trace: Trace, target: Target) -> Array:
    return np.abs(trace.gradients(target)[trace.input][0]).max(2)  # type: ignore[no-any-return]


def grad_cam(
    model: Module,
    x: Any,
    target: Target = None,
    *,
    layer: str | int | None = None,
    by_position: bool = True,
) -> Picture:
    """Grad-CAM (Selvaraju and others, 2017) at a layer's own resolution; by default the last's.

    Each value is weighed by its own gradient. `by_position=False` is the paper's form, which
    weighs a channel by its mean gradient: the same before global average pooling, but before
    Flatten and Dense the mean can cancel out.
    """
    x = one_picture(model, x)
    trace = Trace(model, x)
    step = last_map(trace) if layer is None else trace.layer(layer)
    if step is None or not step.is_map:
        raise ValueError("Grad-CAM needs a layer whose output has rows and columns")
    values = class_activation(trace, step, target, by_position)
    title = _title("Grad-CAM", trace, target)
    return Picture(title, values, as_rgb(model, x), placement(trace, step))


def last_map(trace: Trace) -> Step | None:
    maps = [s for s in trace.layers.values() if s.is_map and s.value[0, ..., 0].size > 1]
    return maps[-1] if maps else None


def class_activation(trace: Trace, step: Step, target: Target, by_position: bool) -> Array:
    """Weigh the channels by their gradients, add them up, and keep what is positive."""
    grad = trace.gradients(target, until=step).get(step)
    if grad is None:
        raise ValueError(f"no gradient leads from the model's output back to layer {step.name}")
    weights = grad[0] if by_position else grad[0].mean((0, 1))
    return np.maximum((step.value[0] * weights).sum(2), 0)  # type: ignore[no-any-return]


def occlusion(
    model: Module,
    x: Any,
    target: Target = None,
    *,
    size: int | None = None,
    stride: int | None = None,
) -> Picture:
    """How far a class's score falls when a square is painted in the picture's mean colour.

    Each pixel gets the mean fall over the squares that cover it.
    """
    x = one_picture(model, x)
    trace, image = Trace(model, x), x.numpy()[0].astype(np.float32)
    size = max(min(image.shape[:2]) // 6, 1) if size is None else check_int(size, "size")
    stride = max(size // 2, 1) if stride is None else check_int(stride, "stride")
    if not stride <= size <= min(image.shape[:2]):
        raise ValueError(f"size must be from the stride, {stride}, to {min(image.shape[:2])}")
    rows, columns = ([*range(0, n - size, stride), n - size] for n in image.shape[:2])
    squares = [np.s_[top : top + size, left : left + size] for top in rows for left in columns]
    weights = trace.score_weights(target).ravel()
    before, colour = final_logits(trace.output).numpy().ravel() @ weights, image.mean((0, 1))
    falls, counts = np.zeros((2, *image.shape[:2]), np.float32)
    for start in range(0, len(squares), OCCLUSION_BATCH):
        some = squares[start : start + OCCLUSION_BATCH]
        covered = np.repeat(image[None], len(some), axis=0)
        for copy, square in zip(covered, some):
            copy[square] = colour
        batch = Tensor(covered, device=model.device)
        batch.preprocessing = x.preprocessing
        with inspecting(model):
            scores = final_logits(model(batch)).numpy().reshape(len(some), -1) @ weights
        for score, square in zip(scores, some):
            falls[square] += before - score
            counts[square] += 1
    return Picture(_title("Occlusion", trace, target), falls / counts, as_rgb(model, x))


def excite(
    model: Module,
    layer: str | int,
    channel: int,
    *,
    steps: int = 60,
    input_shape: Sequence[int] | None = None,
    seed: int = 0,
) -> Picture:
    """The picture that most excites a channel, found by gradient ascent from grey noise."""
    shape = picture_shape(model, input_shape)
    black, white = pixel_range(model.preprocessing)
    pixels = np.random.default_rng(seed).uniform(0.45, 0.55, (1, *shape))
    for rate in np.linspace(0.08, 0.01, check_int(steps, "steps")):
        trace = Trace(model, Tensor(black + pixels * (white - black)))
        step = trace.layer(layer)
        while step.op and step.op.monotone:  # a ReLU that is off shows no way up
            step = step.sources[0]
        if check_int(channel, "channel", 0) >= step.value.shape[-1]:
            raise ValueError(f"layer {layer} has {step.value.shape[-1]} channels, so no {channel}")
        wanted = np.zeros_like(step.value)
        wanted[..., channel] = 1
        grad = trace.backward(trace.node(step), wanted)[trace.input] * (white - black)
        pixels = np.clip(pixels + rate * grad / (np.sqrt(np.mean(grad**2)) or 1), 0, 1)
    x = Tensor(black + pixels * (white - black))
    return Picture(f"layer {layer}, channel {channel}", x.numpy()[0], as_rgb(model, x))


def picture_shape(model: Module, given: Sequence[int] | None) -> tuple[int, ...]:
    check_one_input(model)
    shape = model.input_shape if given is None else given
    if shape is None or len(shape) != 3:
        raise ValueError(f"pass input_shape=(height, width, channels); it cannot be {shape}")
    return tuple(check_int(length, "input_shape") for length in shape)


def _title(method: str, trace: Trace, target: Target) -> str:
    return f"{method} for {trace.label(trace.choose(target)[0])}"
