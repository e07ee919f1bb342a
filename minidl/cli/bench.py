"""minidl bench"""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from minidl import nn, plots
from minidl.cli.options import add_device, natural, positive
from minidl.files import check_writable
from minidl.models.registry import READY_MADE
from minidl.nn.module import observe
from minidl.runtime.devices import backend_for, use_backend
from minidl.terminal import printable
from minidl_kernels import Shape
from minidl_kernels.lab import ladder, measure, roofline
from minidl_kernels.lab.problem import Problem

DEFAULTS: dict[str, Any] = {"input": (28, 28, 64), "filters": 64, "size": (3, 3)}
OPTIONS = ("stride", "padding", "dilation", "groups")
COLUMNS = ("compile s", "median ms", "spread", "GFLOP/s", "of peak", "scratch MB", "error")


def lengths(text: str) -> Shape:
    return tuple(positive(part) for part in text.lower().replace(",", "x").split("x"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("network", nargs="?", choices=READY_MADE, help="time each of its convolutions")
    option("--batch", type=positive, default=8, help="default: 8")
    option("--input", type=lengths, metavar="HxWxC", help="default: 28x28x64, or the network's")
    option("--filters", type=positive, help="default: 64")
    option("--size", type=lengths, metavar="N|HxW", help="of a filter (default: 3)")
    for name in OPTIONS:
        kind, default = (natural, 0) if name == "padding" else (positive, 1)
        option(f"--{name}", type=kind, help=f"default: {default}")
    option("--passes", nargs="+", choices=ladder.PASSES, default=ladder.PASSES, help="default: all")
    option("--rungs", nargs="+", metavar="RUNG", help="default: the whole ladder")
    option("--kernel", action="append", default=[], metavar="FILE:FUNCTION", help="add your own")
    option("--milliseconds", type=natural, default=300, help="to time each for (default: 300)")
    option("--json", action="store_true", help="print JSON instead of tables")
    option("--plot", type=Path, metavar="PICTURE", help="draw a roofline plot")
    add_device(parser)


def convolutions(model: nn.Module, batch: int) -> dict[Problem, list[str]]:
    """The distinct convolutions in a built model, each with the layers that do it."""
    names = {module: name for name, module in model.named_modules()}
    found: dict[Problem, list[str]] = {}

    def note(layer: nn.Module, inputs: tuple[Any, ...], forward: Any) -> Any:
        if isinstance(layer, nn.Conv2D):
            shape, size = (batch, *inputs[0].shape[1:]), layer.kernel_size
            window = layer.window_on(shape)
            options = window.stride[0], window.before[0], window.dilation[0], layer.groups
            found.setdefault(Problem(shape, layer.filters, size, *options), []).append(names[layer])
        return forward(*inputs)

    with model.evaluating(), use_backend("reference"), observe(note):
        model(np.zeros((1, *(model.input_shape or ())), np.float32))
    return found


def problems(args: argparse.Namespace) -> dict[Problem, list[str]]:
    given = {name: v for name in (*DEFAULTS, *OPTIONS) if (v := getattr(args, name)) is not None}
    if len(args.input or "HWC") != 3 or len(args.size or "") > 2:
        raise ValueError("--input is HEIGHTxWIDTHxCHANNELS, and --size is N or HEIGHTxWIDTH")
    if args.network is None:
        given = DEFAULTS | given
        shape, size = (args.batch, *given.pop("input")), given.pop("size")
        return {Problem(shape, size=(size[0], size[-1]), **given): []}
    if clash := [name for name in given if name != "input"]:
        raise ValueError(f"{args.network} sets its own --{clash[0]}: leave out one or the other")
    options: dict[str, Any] = {"input_shape": args.input} if args.input else {}
    return convolutions(READY_MADE[args.network].build(**options), args.batch)


def chosen_rungs(args: argparse.Namespace) -> dict[str, ladder.Rung]:
    backend = backend_for(args.device)
    offered = ladder.rungs(backend)
    if unknown := [name for name in args.rungs or () if name not in offered]:
        if unknown[0] == "torch":
            raise ValueError("the rung 'torch' needs PyTorch: pip install torch")
        raise ValueError(f"there is no rung {unknown[0]!r} here: choose from {', '.join(offered)}")
    if args.kernel and "forward" not in args.passes:
        raise ValueError("a --kernel is a forward pass: add forward to --passes")
    rungs = {name: offered[name] for name in args.rungs or offered}
    return rungs | {target: ladder.custom_rung(target, backend) for target in args.kernel}


def cells(row: dict[str, Any]) -> str:
    if row["status"] != "ok":
        return f"  {row['status']}: {printable(row['note'])}"
    scratch = "-" if row["scratch_bytes"] is None else f"{row['scratch_bytes'] / 1e6:.2f}"
    times = f"{row['compile_seconds']:.2f}", f"{row['median_seconds'] * 1e3:.3f}"
    speed = f"{row['spread']:.0%}", f"{row['gflops']:.1f}", f"{row['share_of_peak']:.0%}"
    return aligned(*times, *speed, scratch, f"{row['error']:.0e}")


def aligned(*texts: str) -> str:
    return "".join(text.rjust(len(title) + 2) for text, title in zip(texts, COLUMNS))


def check_plot(path: Path) -> None:
    """Fail before the measurements, not after them."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"the plot's name must end in .png, .svg or .pdf, not {path.name!r}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent} for the plot")
    check_writable(path)


def run(args: argparse.Namespace) -> int:
    if args.plot:
        check_plot(args.plot)
    # With --json the tables are progress, and neither they nor a user's prints may spoil the JSON.
    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        limits, rows = print_tables(args)
    if args.json:
        machine = backend_for(args.device).describe() | limits._asdict()
        print(json.dumps({"machine": machine, "results": rows}, indent=1))
    if args.plot:
        figure = plots.figure(2.6 + 3 * len({row["pass"] for row in rows}), 4.2)
        roofline.plot(figure, rows, limits)
        figure.savefig(args.plot)
    return int(any(row["status"] in ("wrong", "failed") for row in rows))


def print_tables(args: argparse.Namespace) -> tuple[roofline.Limits, list[dict[str, Any]]]:
    backend, seconds = backend_for(args.device), args.milliseconds / 1e3
    todo, rungs, rows = problems(args), chosen_rungs(args), []
    measure.keep_freed_memory()
    limits = roofline.measure_limits(backend, seconds)
    print("; ".join(f"{name}: {value}" for name, value in backend.describe().items()))
    print(f"peak: {limits.gflops:.0f} GFLOP/s; memory: {limits.gigabytes_per_second:.0f} GB/s")
    width = 2 + max(map(len, [*rungs, *args.passes]))
    for problem, layers in todo.items():
        print(f"\n{problem} ({problem.flops / 1e9:.3g} GFLOP)", *layers, sep="\n  layer ")
        about = asdict(problem) | {"layers": layers, "flops": problem.flops, "bytes": problem.bytes}
        for which in args.passes:
            print(f"\n{which:{width}}{aligned(*COLUMNS)}")
            for result in measure.measure_rungs(problem, which, rungs, backend, seconds):
                share = result.gflops and result.gflops / limits.gflops
                rows.append(about | {"pass": which} | asdict(result) | {"share_of_peak": share})
                print(f"  {printable(result.rung):{width - 2}}{cells(rows[-1])}", flush=True)
    return limits, rows
