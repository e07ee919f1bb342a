"""minidl summary MODEL"""

import argparse

from minidl import scales
from minidl.cli.options import path
from minidl.saving import load
from minidl.terminal import printable
from minidl.training import summary

MAX_CLASSES = 50  # named in the output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=path, metavar="MODEL")


def run(args: argparse.Namespace) -> None:
    model = load(args.model)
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
        steps = [f"{recipe.mode}, {recipe.resample} resize to {recipe.size}", *recipe.transform]
        print(f"preprocessing: {', '.join(map(str, steps))}")
