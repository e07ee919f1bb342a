"""minidl predict MODEL IMAGE_OR_FOLDER..."""

import argparse
import csv
import json
import sys
from collections.abc import Iterator
from typing import Any

from minidl.cli.options import add_device, path
from minidl.cli.pictures import add_picture_model, open_picture_model
from minidl.data.batching import UnreadablePictures
from minidl.terminal import format_table, printable
from minidl.training import Prediction, predict
from minidl.training.prediction import as_inputs

Record = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_picture_model(parser)
    parser.add_argument("images", type=path, nargs="+", metavar="IMAGE_OR_FOLDER")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="with every class's probability")
    form.add_argument("--csv", action="store_true", help="columns: image, class, probability")
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    model = open_picture_model(args).to(args.device)
    pictures, problems = as_inputs(model, args.images), {}
    try:
        result = predict(model, pictures, verbose=True)
    except UnreadablePictures as error:
        if len(problems := error.problems) == len(pictures):
            raise
        rest = pictures.subset([n for n in range(len(pictures)) if n not in problems])
        result = predict(model, rest, verbose=True)
    if result.outputs.ndim > 2:
        raise ValueError(f"{args.model} gives more than one answer for each image: use md.predict")
    records = _records(result, several=model.task == "multilabel")
    if args.json:
        print(json.dumps(list(records), indent=2, allow_nan=False))
    else:
        (_print_csv if args.csv else _print_table)([row for r in records for row in _rows(r)])
    for problem in problems.values():
        print(f"minidl predict: {printable(problem)}", file=sys.stderr)
    return int(bool(problems))


def _records(result: Prediction, several: bool) -> Iterator[Record]:
    """What the JSON says of each image."""
    images = map(str, result.paths or ())
    if result.probabilities is None:
        for image, row in zip(images, result.outputs.reshape(len(result.outputs), -1)):
            yield {"image": image, "values": [float(str(value)) for value in row]}
        return
    chances = result.probabilities.astype(float).round(6).tolist()
    for image, row, name, tags in zip(images, chances, result.names, result.tags):
        answer = {"classes": tags} if several else {"class": name, "probability": max(row)}
        yield {"image": image, **answer, "probabilities": dict(zip(map(str, result.classes), row))}


def _rows(record: Record) -> list[Record]:
    """A record as a table has it: a column for each value, and a row for each class."""
    image = {"image": record["image"]}
    if values := record.get("values"):
        numbers = range(1, len(values) + 1) if len(values) > 1 else [""]
        return [image | {f"value{n}": value for n, value in zip(numbers, values)}]
    names = record.get("classes", [record.get("class")])
    pairs = [(name, record["probabilities"][str(name)]) for name in names] or [("", "")]
    return [image | {"class": name, "probability": chance} for name, chance in pairs]


def _print_table(rows: list[Record]) -> None:
    style = ".3f" if "class" in rows[0] else ".6g"
    cells = [[format(v, style) if isinstance(v, float) else v for v in r.values()] for r in rows]
    print(format_table(cells, text_columns=1 + ("class" in rows[0])))


def _print_csv(rows: list[Record]) -> None:
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(rows[0])
    for image, *cells in map(dict.values, rows):
        writer.writerow([_text(image, "./"), *(_text(cell, "'") for cell in cells)])


def _text(value: object, guard: str) -> object:
    """A spreadsheet would run a cell that starts like a formula. `./` keeps a path usable."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return guard + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
