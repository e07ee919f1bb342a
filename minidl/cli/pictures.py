"""Open a model for pictures, with what a foreign file leaves out: their scale, and its classes."""

import argparse
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from minidl import tasks
from minidl.cli.options import add_model, open_model
from minidl.data import Preprocessing
from minidl.data.pixels import CHANNELS
from minidl.data.transforms import IMAGENET_MEAN, IMAGENET_STD, Normalize
from minidl.models import set_preprocessing
from minidl.models.pretrained import imagenet_classes
from minidl.nn import Graph, Module
from minidl.onnx.loading import is_onnx

FORMS = "imagenet, a range such as 0..1, -1..1 or 0..255, or MEAN/STD such as .5,.4,.3/.2,.2,.2"


def add_picture_model(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add("--normalize", type=normalization, metavar="HOW", help=f"for a foreign ONNX file: {FORMS}")
    add(
        "--crop", type=float, metavar="SHARE", help="with --normalize: take the middle, unstretched"
    )
    add("--classes", metavar="FILE", help="a text file with one name a line, or imagenet")
    # Before Python 3.14, argparse would take -1..1 for an option.
    parser._negative_number_matcher = re.compile(r"-\.?\d")


def open_picture_model(args: argparse.Namespace) -> Module:
    names = None if args.classes is None else read_classes(args.classes)
    model = open_model(args.model, args.size)
    program = model.program() if isinstance(model, Graph) else None
    if program and (program.inputs, len(program.results)) != (1, 1):
        raise ValueError(f"{args.model} has several inputs or outputs: open it with md.load")
    if model.preprocessing and (args.normalize or args.crop is not None):
        raise ValueError(f"{args.model} says how to prepare pictures: drop --normalize and --crop")
    if args.normalize:
        set_preprocessing(model, _preprocessing(model, args.normalize, args.crop))
    elif model.preprocessing is None and is_onnx(args.model):
        raise ValueError(
            f"{args.model} does not say how its pictures are prepared, and a guess would give "
            f"confident nonsense: add --normalize with {FORMS}"
        )
    if names is not None:
        _name_classes(model, names, args.classes)
    return model


def normalization(text: str) -> Normalize:
    """MEAN and STD are on the scale 0..1, as in torchvision."""
    if text.lower() == "imagenet":
        return Normalize(IMAGENET_MEAN, IMAGENET_STD)
    try:
        if "/" in text:
            mean, std = ([float(n) for n in half.split(",")] for half in text.split("/"))
        else:
            low, high = map(float, text.split(".."))
            mean, std = [-low / (high - low) + 0], [1 / (high - low)]
        step = Normalize(mean, std)
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(f"expected {FORMS}, not {text!r}") from None
    if "/" in text and max(mean) > 1:
        raise argparse.ArgumentTypeError(f"MEAN/STD are for pixels in 0..1: divide {text} by 255")
    return step


def _preprocessing(model: Module, step: Normalize, crop: float | None) -> Preprocessing:
    shape: Any = model.input_shape or ()
    modes = {count: mode for mode, count in CHANNELS.items()}
    if len(shape) != 3 or shape[2] not in modes:
        raise ValueError(f"the model takes examples of shape {shape}, which are not pictures")
    steps = [] if step == Normalize(0, 1) else [step]
    return Preprocessing(shape[:2], modes[shape[2]], transform=steps, crop=crop)


def read_classes(source: str) -> list[str]:
    if source == "imagenet" and not Path(source).is_file():
        return imagenet_classes()
    try:
        text = Path(source).expanduser().read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{source} is not UTF-8 text: save it again as UTF-8") from None
    names, seen = [], Counter[str]()
    for name in filter(None, map(str.strip, text.splitlines())):
        seen[name] += 1  # ImageNet itself has two cranes
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


def _name_classes(model: Module, names: list[str], source: str) -> None:
    if model.input_shape is None or model.task == "regression":
        raise ValueError("--classes needs a classifier that records the size of its input")
    with model.evaluating():
        count = tasks.class_count(model(np.zeros((1, *model.input_shape), np.float32)))
    if len(names) != count:
        raise ValueError(
            f"{source} has {len(names)} name(s), one a line, but the model has {count} classes"
        )
    model.classes = list(names)
