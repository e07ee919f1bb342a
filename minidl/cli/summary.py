"""minidl summary MODEL"""

import argparse

from minidl import scales
from minidl.cli.options import add_model, open_model
from minidl.terminal import printable
from minidl.training import summary

MAX_CLASSES = 50  # named in the output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)


def run(args: argparse.Namespace) -> None:
    model = open_model(args.model, args.size)
    if model.input_shape is None:
        raise ValueError(f"{args.model} does not record its input's size: save with like=dataset")
    print(summary(model), end="\n\n")
    if model.task:
        print(f"task: {model.task}")
    if model.input_range:
        print(f"trained on values in {scales.as_text(model.input_range)}")
    if model.classes:
        more = ["..."] * (len(model.classes) > MAX_CLASSES)
        names = ", ".join(map(printable, model.classes[:MAX_CLASSES] + more))
        print(f"{len(model.classes)} classes: {names}")
    if recipe := model.preprocessing:
        middle = f" of the middle {recipe.crop:.1%}" if recipe.crop else ""
        steps = [recipe.mode, f"{recipe.resample} resize{middle} to {recipe.size}"]
        steps += recipe.transform
        print(f"preprocessing: {', '.join(map(str, steps))}")
