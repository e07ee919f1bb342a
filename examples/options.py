"""The command-line options that the examples share."""

import argparse
from pathlib import Path

import minidl as md


def parser(name, description, *, epochs):
    options = argparse.ArgumentParser(description=description)
    add = options.add_argument
    add("--epochs", type=positive, default=epochs, help="default: %(default)s")
    add("--data", type=Path, help="a copy of the data set; default: MINIDL_DATA, or a download")
    add("--out", type=Path, default=Path("out", name), help="for pictures; default: %(default)s")
    add("--seed", type=int, default=0)
    add("--device", choices=("cpu", "cuda"), default="cpu")
    return options


def parse(options):
    """Read the options, make the output folder and seed the run."""
    args = options.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    md.seed(args.seed)
    print(f"Pictures go to {args.out}")
    return args


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)
