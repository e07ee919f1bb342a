"""minidl explain MODEL IMAGE -o PAGE"""

import argparse

from minidl.cli.options import path, positive
from minidl.cli.pictures import add_picture_model, open_picture_model
from minidl.explain import write_page
from minidl.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_picture_model(parser)
    add = parser.add_argument
    add("image", type=path, metavar="IMAGE")
    add("-o", "--out", type=path, required=True, metavar="PAGE", help="the .html file to write")
    add("--channels", type=positive, default=8, metavar="N", help="of each layer (default: 8)")


def run(args: argparse.Namespace) -> None:
    page = write_page(open_picture_model(args), args.image, args.out, channels=args.channels)
    print(f"Wrote {printable(str(page))}: open it in a browser")
