"""The `minidl` command. A subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from minidl.terminal import printable

COMMANDS = {
    "demo": "train a small CNN on the images that come with minidl",
    "train": "train a classifier on a folder of pictures or a pixel table",
    "predict": "classify pictures with a saved or pretrained model",
    "summary": "list a model's layers, classes and preprocessing",
    "explain": "write a web page that follows a picture through a model",
    "export": "write a saved or pretrained model as an ONNX file",
    "bench": "time a layer or a model's layers on a ladder of kernels, from naive to fast",
    "info": "show versions, CPU features, threads and GPU",
}
EXPECTED = (ValueError, OSError, FloatingPointError, MemoryError, ModuleNotFoundError)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="minidl", description="Train, use and inspect convolutional networks.")
    parser.add_argument("--version", action="version", version=f"minidl {version('minidl')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        module = importlib.import_module(f"minidl.cli.{name}")
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 2
    try:
        status: int | None = args.run(args)
        sys.stdout.flush()
        return status or 0
    except KeyboardInterrupt:
        print(f"minidl {args.command}: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except EXPECTED as error:
        print(f"minidl {args.command}: {printable(_cause(error))}", file=sys.stderr)
        return 1


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__
