"""minidl predict MODEL IMAGE_OR_FOLDER..."""

import argparse
import csv
import json
import sys

from minidl.cli.options import add_device, path
from minidl.saving import load
from minidl.training import predict
from minidl.training.tables import format_table, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=path, metavar="MODEL")
    parser.add_argument("images", type=path, nargs="+", metavar="IMAGE_OR_FOLDER")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="with every class's probability")
    form.add_argument("--csv", action="store_true", help="columns: image, class, probability")
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    result = predict(load(args.model).to(args.device), args.images, verbose=True)
    if result.probabilities.ndim != 2:
        raise ValueError(f"{args.model} does not give one class for each image")
    chances = result.probabilities.astype(float).round(6).tolist()
    rows = list(zip(map(str, result.paths or ()), result.names, map(max, chances)))
    header = ("image", "class", "probability")
    if args.json:
        tables = (dict(zip(map(str, result.classes), row)) for row in chances)
        records = [dict(zip(header, row), probabilities=table) for row, table in zip(rows, tables)]
        print(json.dumps(records, indent=2, allow_nan=False))
    elif args.csv:
        writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerow(header)
        writer.writerows((_text(file, "./"), _text(name, "'"), p) for file, name, p in rows)
    else:
        print(format_table([(file, name, f"{p:.3f}") for file, name, p in rows], text_columns=2))


def _text(value: object, guard: str) -> object:
    """A spreadsheet would run a cell that starts like a formula. `./` keeps a path usable."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return guard + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
