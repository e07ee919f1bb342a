"""Options that several commands share."""

import argparse
from pathlib import Path

from minidl.runtime.devices import DEVICES


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=DEVICES, default="cpu", help="default: cpu")


def add_seed(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=natural, default=0, help="of all randomness (default: 0)")


def path(text: str) -> Path:
    if not text:  # an unset shell variable would mean the current folder
        raise argparse.ArgumentTypeError("expected a path, not an empty string")
    return Path(text).expanduser()


def natural(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number from {least}, not {text!r}")
    return int(text)


def positive(text: str) -> int:
    return natural(text, 1)
