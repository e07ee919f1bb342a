"""minidl bench"""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from minidl import plots
from minidl.cli import bench_problems
from minidl.cli.bench_tables import COLUMNS, aligned, cells, indented, print_totals
from minidl.cli.options import add_device, natural, positive
from minidl.files import check_writable
from minidl.models.registry import READY_MADE
from minidl.runtime.devices import backend_for
from minidl.terminal import printable
from minidl_kernels import Backend, Shape, threads
from minidl_kernels.lab import custom, ladder, measure, peers, results, roofline
from minidl_kernels.lab.failures import KernelError
from minidl_kernels.lab.problem import KINDS, PASSES, PLAIN, Problem
from minidl_kernels.lab.results import Row
from minidl_kernels.lab.rung import Rung

KERNEL_OPTIONS = dict(zip(PASSES, ("--kernel", "--input-grad", "--weight-grad")))


class Job(NamedTuple):
    problem: Problem
    layers: list[str]
    sweep: int | None  # the swept size's value
    rungs: dict[str, dict[str, Rung]]  # by pass


def lengths(text: str) -> Shape:
    return tuple(positive(part) for part in text.lower().replace(",", "x").split("x"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option, names = parser.add_argument, ", ".join(sorted(READY_MADE))
    about = f"time each of its layers: a saved or ONNX file, or one of {names}"
    option("model", nargs="?", metavar="MODEL", help=about)
    option("--only", nargs="+", choices=KINDS, default=KINDS, help="of the model's layers")
    option("--batch", type=positive, default=8, help="default: 8")
    option("--input", type=lengths, metavar="HxWxC", help="default: 28x28x64, or the model's")
    option("--filters", type=positive, help="default: 64")
    option("--size", type=lengths, metavar="N|HxW", help="of a filter (default: 3)")
    for name, default in PLAIN.items():
        option(f"--{name}", type=positive if default else natural, help=f"default: {default}")
    option("--depthwise", action="store_true", default=None, help="one filter for each channel")
    option("--dense", type=lengths, metavar="INPUTSxUNITS", help="time a dense layer")
    about = f"repeat for each value of one of {', '.join(bench_problems.SWEEPS)}"
    option("--sweep", type=bench_problems.sweep, metavar="NAME=N,N,...", help=about)
    option("--passes", nargs="+", choices=PASSES, default=PASSES, help="default: all")
    option("--rungs", nargs="+", metavar="RUNG", help="default: the whole ladder")
    for name, flag in KERNEL_OPTIONS.items():
        about = f"add your own kernel for the {name} pass"
        option(flag, dest=name, action="append", default=[], metavar="FILE:FUNCTION", help=about)
    option("--threads", type=positive, help="for every rung (default: all cores)")
    option("--milliseconds", type=natural, default=300, help="to time each for (default: 300)")
    option("--json", action="store_true", help="print JSON instead of tables")
    option("--plot", type=Path, metavar="PICTURE", help="draw a roofline, or the sweep")
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    if args.plot:
        check_plot(args.plot)
    # With --json the tables are progress, and neither they nor a user's prints may spoil the JSON.
    with thread_count(args), redirect_stdout(sys.stderr if args.json else sys.stdout):
        backend = backend_for(args.device)
        try:
            jobs = plan(args, backend)
        except KernelError as error:
            print(f"minidl bench: {indented(str(error).splitlines())}", file=sys.stderr)
            return 1
        measure.keep_freed_memory()
        machine, limits = (
            backend.describe(),
            roofline.measure_limits(backend, args.milliseconds / 1e3),
        )
        print("; ".join(f"{name}: {value}" for name, value in machine.items()))
        print(f"peak: {limits.gflops:.0f} GFLOP/s; memory: {limits.gigabytes_per_second:.0f} GB/s")
        for name, reason in (skipped := skipped_rungs(args, backend)).items():
            print(f"skipped: {name} {reason}")
        rows = time_jobs(jobs, backend, limits, args.milliseconds / 1e3)
        swept = args.sweep and args.sweep[0]
        if swept or args.model is not None:
            print_totals(rows, swept)
    if args.json:
        report: dict[str, Any] = {"machine": machine | limits._asdict(), "skipped": skipped}
        print(json.dumps(report | {"swept": swept, "results": rows}, indent=1))
    if args.plot:
        save_plot(args.plot, rows, limits, swept)
    return int(any(row["status"] in ("wrong", "failed") for row in rows))


def check_plot(path: Path) -> None:
    """Fail before the measurements, not after them."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"the plot's name must end in .png, .svg or .pdf, not {path.name!r}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent} for the plot")
    check_writable(path)


def save_plot(path: Path, rows: list[Row], limits: roofline.Limits, swept: str | None) -> None:
    figure = plots.figure(3 + 3 * len(results.distinct(rows, "pass")), 6 if swept else 4.2)
    if swept:
        results.plot_sweep(figure, rows, limits, swept)
    else:
        results.plot_roofline(figure, rows, limits)
    figure.savefig(path)


@contextmanager
def thread_count(args: argparse.Namespace) -> Iterator[None]:
    """Set minidl's count. The lab holds the other libraries to it."""
    if args.threads and args.device != "cpu":
        raise ValueError(f"--threads is for the CPU, not for --device {args.device}")
    if args.threads and args.threads > threads.available():
        raise ValueError(
            f"--threads is at most {threads.available()}, the cores that are available"
        )
    previous = threads.count()
    threads.set_count(args.threads or previous)
    try:
        yield
    finally:
        threads.set_count(previous)


def plan(args: argparse.Namespace, backend: Backend) -> list[Job]:
    """All that is to be timed. Whatever is wrong with the options shows before any timing."""
    check_rungs(args.rungs or [], backend)
    todo = [
        (problem, layers, value)
        for value, found in bench_problems.problems(args).items()
        for problem, layers in found.items()
        if problem.kind in args.only
    ]
    if not todo:
        raise ValueError(f"there is no {' or '.join(args.only)} layer to time")
    kernels = custom.load([(name, t) for name in PASSES for t in vars(args)[name]], backend)
    for kernel in kernels:
        check_kernel(kernel, [problem for problem, _, _ in todo], args.passes)
    jobs = [Job(*item, rungs_for(item[0], args, backend, kernels)) for item in todo]
    if not (jobs := [job for job in jobs if job.rungs]):
        offered = ladder.rungs(backend, todo[0][0].kind)
        if set(offered) & set(args.rungs):
            raise ValueError(f"{', '.join(args.rungs)}: forward only, so add forward to --passes")
        raise ValueError(f"the rungs for {todo[0][0]} are {', '.join(offered)}")
    return jobs


def check_rungs(names: list[str], backend: Backend) -> None:
    offered = dict.fromkeys(name for kind in KINDS for name in ladder.rungs(backend, kind))
    for name in names:
        if name not in offered:
            raise ValueError(f"there is no rung {name!r} here: choose from {', '.join(offered)}")
        if reason := peers.missing().get(name):
            raise ValueError(f"the rung {name!r} {reason}")


def check_kernel(kernel: custom.Kernel, problems: list[Problem], passes: list[str]) -> None:
    if not any(kernel.takes(problem, name) for problem in problems for name in PASSES):
        sort = "dense layers" if kernel.is_dense else "convolutions"
        raise ValueError(
            f"{kernel.name} is for {sort}, and there are none to time: only a convolution's kernel "
            f"takes {', '.join(PLAIN)}"
        )
    if not any(kernel.takes(problem, name) for problem in problems for name in passes):
        name = kernel.pass_name
        raise ValueError(f"{KERNEL_OPTIONS[name]} is for the {name} pass: add {name} to --passes")


def skipped_rungs(args: argparse.Namespace, backend: Backend) -> dict[str, str]:
    wanted = args.rungs or ladder.rungs(backend)
    return {name: reason for name, reason in peers.missing().items() if name in wanted}


def rungs_for(
    problem: Problem, args: argparse.Namespace, backend: Backend, kernels: list[custom.Kernel]
) -> dict[str, dict[str, Rung]]:
    """By pass, leaving out a pass that has none."""
    offered, missing = ladder.rungs(backend, problem.kind), peers.missing()
    wanted = args.rungs or ladder.usual_rungs(backend, problem.kind)
    names, found = [name for name in wanted if name in offered and name not in missing], {}
    for pass_name in args.passes:
        is_forward = pass_name == "forward"
        rungs = {n: offered[n] for n in names if is_forward or n not in ladder.FORWARD_ONLY}
        rungs |= {kernel.name: kernel for kernel in kernels if kernel.takes(problem, pass_name)}
        if rungs:
            found[pass_name] = rungs
    return found


def time_jobs(
    jobs: list[Job], backend: Backend, limits: roofline.Limits, seconds: float
) -> list[Row]:
    """Print each result as it comes."""
    rows: list[Row] = []
    names = [*PASSES, *(name for job in jobs for rungs in job.rungs.values() for name in rungs)]
    width = 2 + max(map(len, names))
    for problem, layers, value, by_pass in jobs:
        print(
            f"\n{problem} ({problem.flops / 1e9:.3g} GFLOP)",
            *map(printable, layers),
            sep="\n  layer ",
        )
        about = {"problem": str(problem), "kind": problem.kind, **vars(problem), "layers": layers}
        about |= {"sweep": value, "flops": problem.flops, "bytes": problem.bytes}
        for which, rungs in by_pass.items():
            print(f"\n{which:{width}}{aligned(*COLUMNS)}")
            for result in measure.measure_rungs(problem, which, rungs, backend, seconds):
                share = result.gflops and result.gflops / limits.gflops
                row = about | {"pass": which} | asdict(result) | {"share_of_peak": share}
                print(f"  {printable(result.rung):{width - 2}}{cells(row, rows)}", flush=True)
                rows.append(row)
    return rows
