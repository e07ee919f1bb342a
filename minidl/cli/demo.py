"""minidl demo"""

import argparse

from minidl.cli.options import add_device, add_seed, path, positive
from minidl.demo import EPOCHS, run_demo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--out", type=path, default="demo", metavar="FOLDER", help="default: ./demo")
    add("--epochs", type=positive, default=EPOCHS, metavar="N", help=f"default: {EPOCHS}")
    add_seed(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    run_demo(args.out, epochs=args.epochs, seed=args.seed, device=args.device)
