"""Options that several commands share."""

import argparse
from pathlib import Path

from minidl.models.registry import READY_MADE, pretrained_names
from minidl.nn import Module
from minidl.onnx.loading import load
from minidl.runtime.devices import DEVICES


def add_model(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(pretrained_names())
    parser.add_argument("model", metavar="MODEL", type=_name, help=f"a file, or one of {names}")
    parser.add_argument(
        "--size",
        type=dimensions,
        metavar="N|HxW",
        help="of pictures, if an ONNX file leaves it free",
    )


def open_model(name: str, size: tuple[int, int] | None = None) -> Module:
    """The model in that file or, if there is none, the network of that name trained on ImageNet."""
    offered = pretrained_names()
    if name in offered and not Path(name).is_file():
        if size:
            raise ValueError(f"a size can be given only for an ONNX file, which {name} is not")
        return READY_MADE[name].build(pretrained=True).eval()
    if name.isidentifier() and not Path(name).exists():
        raise FileNotFoundError(
            f"{name}: No such file, and only {', '.join(offered)} have pretrained weights"
        )
    return load(path(name), input_shape=size)  # type: ignore[no-any-return]


def _name(text: str) -> str:
    path(text)  # checks it; but as a Path, "./resnet18" would become the network's name
    return text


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


def dimensions(text: str) -> tuple[int, int]:
    height, _, width = text.lower().replace(",", "x").partition("x")
    return positive(height.strip()), positive(width.strip() or height.strip())
