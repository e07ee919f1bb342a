"""Time minidl beside other frameworks and runtimes, each in its own process, in turns."""

import argparse
import os
import re
import sys
import time
from contextlib import closing
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks import conditions, processes, results, sections
from benchmarks.contenders import AVX2_ONLY, CONTENDERS
from benchmarks.race import Arena
from benchmarks.tasks import Settings

SECTIONS = {
    "training": sections.training,
    "training-newer": sections.training_newer,
    "inference-32": partial(sections.inference, 32),
    "inference-1": partial(sections.inference, 1),
    "inference-newer": sections.inference_newer,
    "networks": sections.drawn_networks,
    "networks-newer": sections.drawn_newer_networks,
    "layers": sections.drawn_layers,
    "elementwise": sections.elementwise,
    "ops": sections.ops,
    "tiny": sections.tiny,
    "epochs": sections.epochs,
    "command": processes.command,
    "loading": sections.loading,
    "by-hand": conditions.by_hand,
    "threads": sections.threads,
    "workqueue": conditions.workqueue,
    "busy": conditions.busy,
    "cold-start": processes.cold_start,
    "warm-start": processes.warm_start,
    "demo": processes.demo,
    "memory": processes.peak_memory,
    "growth": processes.growth,
}
SEEDED = ("networks", "networks-newer", "layers", "elementwise", "tiny", "epochs")
ON_GPU = ("training", "inference-32", "inference-1", "networks")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    option = parser.add_argument
    option("sections", nargs="*", metavar="SECTION", help=f"default: all of {', '.join(SECTIONS)}")
    option("-r", "--rows", default="", metavar="REGEX", help="only rows whose name matches")
    option("-c", "--contenders", nargs="+", choices=CONTENDERS, help="default: all")
    option("--seed", type=int, default=0, help="draws the rows of " + ", ".join(SEEDED))
    option("--threads", type=int, default=len(os.sched_getaffinity(0)))
    option("--budget", type=float, default=1.5, help="seconds of timed steps per row")
    option("--avx2", action="store_true", help="hold every contender to AVX2")
    option("--device", choices=("cpu", "cuda"), default="cpu")
    option("--json", type=Path, default=Path("out/benchmarks.json"), help="rows are added to it")
    args = parser.parse_args(argv)

    offered = ON_GPU if args.device == "cuda" else tuple(SECTIONS)
    if unknown := [name for name in args.sections if name not in offered]:
        parser.error(f"no section {unknown[0]} on {args.device}; choose from {', '.join(offered)}")
    args.sections = args.sections or offered
    suitable = [name for name, c in CONTENDERS.items() if args.device in c.devices]
    args.contenders = args.contenders or suitable
    for name in args.contenders:
        if name not in suitable:
            parser.error(f"{name} is not timed on {args.device}; choose from {', '.join(suitable)}")
        if not find_spec(CONTENDERS[name].framework):
            parser.error(f"{name} is not installed: pip install '.[bench]', or pass --contenders")
    return args


def run(args: argparse.Namespace) -> list[results.Record]:
    found, measured = results.load(args.json), []
    environment = AVX2_ONLY if args.avx2 else {}
    arena = Arena(args.contenders, Settings(args.threads, args.device), environment, args.budget)
    with closing(arena):
        for section in args.sections:
            seed = args.seed if section in SEEDED else None
            group = dict(zip(results.GROUP, (section, seed, args.device, args.threads, args.avx2)))
            records, start = [], time.monotonic()
            for name, measure in SECTIONS[section](arena, args.seed):
                if re.search(args.rows, name):
                    if not records:
                        print(section, flush=True)
                    records.append(group | asdict(measure(name)))
                    print(results.line(records[-1]), flush=True)
                    found["versions"] |= arena.versions
                    results.add(found, records[-1], args.json)
            if summary := results.mean_and_worst(records):
                mean, worst, seconds = *summary, time.monotonic() - start
                print(f"{mean:6.2f}x  geometric mean; worst {worst:.2f}x; took {seconds:.0f} s")
            measured += records
    return measured


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    try:
        measured = run(args)
    except (ValueError, OSError, re.error) as error:
        sys.exit(f"error: {error}")
    if not measured:
        sys.exit(f"error: no row matches {args.rows!r} for these sections and contenders")
    if failed := [record["name"] for record in measured if record["failed"]]:
        sys.exit(f"error: a contender failed on {'; '.join(failed)}")


if __name__ == "__main__":
    main()
