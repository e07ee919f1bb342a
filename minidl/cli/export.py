"""minidl export MODEL -o FILE.onnx"""

import argparse

from minidl.cli.options import add_model, open_model, path
from minidl.onnx.exporting.writing import export
from minidl.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add("-o", "--out", type=path, required=True, metavar="FILE", help="the .onnx file to write")


def run(args: argparse.Namespace) -> None:
    model = open_model(args.model, args.size)
    if model.input_shape is None:
        raise ValueError(f"{args.model} does not record its input's size: save with like=dataset")
    export(model, args.out)
    print(f"Wrote {printable(str(args.out))} ({args.out.stat().st_size / 1e6:.1f} MB)")
