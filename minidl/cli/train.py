"""minidl train FOLDER_OR_CSV -o MODEL"""

import argparse
import itertools
import math
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

from minidl.cli.options import add_device, add_seed, dimensions, path, positive
from minidl.cli.recipe import FOR_PHOTOS, FROM_SCRATCH, Options, Recipe
from minidl.models.registry import READY_MADE
from minidl.saving import save
from minidl.saving.files import check_destination
from minidl.terminal import format_table, printable
from minidl.training.callbacks import Callback, Run
from minidl.training.history import History
from minidl.training.loop import INTERRUPTED
from minidl.training.progress import DeferredInterrupts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=path, metavar="FOLDER_OR_CSV", help="a folder per class, or a pixel table")
    add("-o", "--output", type=path, required=True, metavar="MODEL", help="the file to write")
    add("--overwrite", action="store_true", help="replace MODEL if it exists")
    add(
        "--model",
        choices=READY_MADE,
        help=f"default: {FOR_PHOTOS} for photos, otherwise {FROM_SCRATCH}",
    )
    group = parser.add_mutually_exclusive_group()
    start = partial(group.add_argument, dest="pretrained", action="store_const")
    start("--pretrained", const=True, help="a new head on frozen ImageNet weights")
    start("--from-scratch", const=False, help="random weights; needs no download")
    add(
        "--size",
        type=dimensions,
        metavar="N|HxW",
        help="of the network's input, or a table's images",
    )
    add("--epochs", type=positive, metavar="N", help="default: 10 to 30, more for less data")
    add("--batch-size", type=positive, default=32, metavar="N", help="default: 32")
    add("--lr", type=_rate, metavar="RATE", help="Adam's first learning rate")
    add("--validation", type=float, default=0.2, metavar="SHARE", help="held out (default: 0.2)")
    add("--label", type=_column, metavar="COLUMN", help="a table's labels: a name, or 0, 1, .. -1")
    add("--order", choices=("C", "F"), default="C", help="F if a table goes column by column")
    add_seed(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    _check_output(args.output, args.source, args.overwrite)
    recipe = Recipe(args.source, Options(**{f.name: vars(args)[f.name] for f in fields(Options)}))
    check_destination(args.output, recipe.model.state().values())
    print(format_table([("class", "training", "validation"), *recipe.counts()]), end="\n\n")
    how = "a new head on frozen pretrained {}" if recipe.pretrained else "{} from scratch"
    shape = " x ".join(map(str, recipe.dataset.shape))
    print(f"Training {how.format(recipe.name)}, on images of {shape}", flush=True)
    saver = _Saver(recipe, args.output, args.overwrite)
    try:
        history, result = recipe.fit(saver)
    finally:
        saver.save()  # in case Ctrl-C came just as its hook was due
    print(f"Validation accuracy {result.accuracy:.3f} on {len(recipe.validation)} images\n")
    print(result.table())
    return 130 if history.stopped == INTERRUPTED else 0


def _check_output(output: Path, source: Path, overwrite: bool) -> None:
    check_destination(output)
    if output.exists() and source.exists() and output.samefile(source):
        raise FileExistsError(f"{output} is the training data: choose another name for the model")
    if output.exists() and not overwrite:
        raise FileExistsError(f"{output} exists: choose another name, or pass --overwrite")


@dataclass
class _Saver(Callback):
    """Saves the model the moment that training ends, however it does, before anything else."""

    recipe: Recipe
    path: Path
    overwrite: bool
    unsaved: History | None = None

    def after_step(self, run: Run) -> None:
        self.unsaved = run.history

    def after_fit(self, run: Run) -> None:
        self.save()

    def save(self) -> None:
        history, interrupts = self.unsaved, DeferredInterrupts()
        if history is None or not (history.epochs or history.stopped):
            return  # nothing has been learnt
        with interrupts.listening(), interrupts:
            self.unsaved, path = None, self.free_path(history.epochs == self.recipe.epochs)
            save(self.recipe.model, path)
            print(f"\nSaved {printable(path)}")

    def free_path(self, finished: bool) -> Path:
        """Only a finished model may replace a file. Any other goes beside it."""
        if self.overwrite and finished:
            return self.path
        others = (self.path.with_stem(f"{self.path.stem}-{n}") for n in itertools.count(2))
        return next(path for path in itertools.chain([self.path], others) if not path.exists())


def _rate(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")


def _column(text: str) -> str | int:
    return int(text) if text.removeprefix("-").isdecimal() else text
