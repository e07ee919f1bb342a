"""Sections that measure whole processes: commands, start-up and memory."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import inputs
from benchmarks.contenders import CONTENDERS, untuned_environment
from benchmarks.networks import NETWORKS, SMALL_CNN, fresh_weights
from benchmarks.newer_networks import NEWER
from benchmarks.race import LEAST_TURNS, Arena, Row, each, on_disk
from benchmarks.sections import Rows, captured_only, fastest_peers, newer_task, on_batches
from benchmarks.tasks import WARM_UP, Task


def as_installed(arena: Arena) -> list[str]:
    """Tuning spends memory to speed up later steps, so peers are leanest and start best without."""
    return [name for name in captured_only(arena).contenders if not CONTENDERS[name].tuned]


def to_first_step(arena: Arena, task: Task, name: str, **environment: str) -> float:
    """Seconds from the start of a new process to the end of its first step."""
    with on_disk(task) as path:
        start = time.perf_counter()
        with closing(arena.start(name, **environment)) as worker:
            worker.ask("prepare", path)
            worker.ask("run", 1)
            return time.perf_counter() - start


def command_seconds(arena: Arena, *arguments: str, **environment: str) -> float:
    """How long a `minidl` command takes, in a scratch folder."""
    if arena.settings.threads != len(os.sched_getaffinity(0)):
        raise NotImplementedError("the minidl command uses every core")
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "minidl", *arguments],
            env=untuned_environment() | arena.environment | environment,
            cwd=folder,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(done.stderr or f"the command ended with status {done.returncode}")
        return time.perf_counter() - start


def cold_start(arena: Arena, seed: int) -> Rows:
    def measure(name: str) -> Row:
        with tempfile.TemporaryDirectory() as empty:
            task = on_batches("train", "faces", 40)
            start = partial(to_first_step, arena, task, NUMBA_CACHE_DIR=empty)
            return Row(name, "s").repeat(as_installed(arena), start, 1)

    yield "faces, to the end of the first step", measure


def once_warm(row: Row, names: list[str], seconds: Callable[[str], float]) -> Row:
    each(row, [name for name in names if name == "minidl"], seconds)  # fills the kernel cache
    return row.repeat(names, seconds, LEAST_TURNS)


def warm_start(arena: Arena, seed: int) -> Rows:
    def measure(name: str) -> Row:
        start = partial(to_first_step, arena, on_batches("train", "faces", 40))
        return once_warm(Row(name, "s"), as_installed(arena), start)

    yield "faces, to the end of the first step", measure


def demo(arena: Arena, seed: int) -> Rows:
    def measure(name: str) -> Row:
        def seconds(_: str) -> float:
            return command_seconds(arena, "demo", "--epochs", "1", NUMBA_CACHE_DIR=cache)

        with tempfile.TemporaryDirectory() as cache:
            row = Row(name, "s").repeat(["cold cache", "warm cache"], seconds, 1)
        if len(row.values) == 2:
            row.record("compiling", [row.values["cold cache"] - row.values["warm cache"]])
        return row

    if "minidl" in arena.contenders:
        yield "`minidl demo --epochs 1`", measure


def command(arena: Arena, seed: int) -> Rows:
    def measure(name: str) -> Row:
        folder, epochs = str(inputs.folder("flowers").resolve()), 2
        task = Task("fit_folder", SMALL_CNN, fresh_weights(SMALL_CNN), folder=folder)
        task = replace(task, batch_size=32, epochs=epochs, held_out=0.2)

        def seconds(contender: str) -> float:
            if contender != "minidl":
                return to_first_step(arena, task, contender)  # whose one step is all of it
            options = f"--model small_cnn --size 64 --epochs {epochs} -o model.safetensors"
            return command_seconds(arena, "train", folder, *options.split())

        return once_warm(Row(name, "s"), fastest_peers(arena), seconds)

    yield "`minidl train` on the flowers folder, small_cnn, 2 epochs", measure


def peak_memory(arena: Arena, seed: int) -> Rows:
    def measure(make: Callable[[], Task], name: str) -> Row:
        def peak(contender: str) -> float:
            with closing(arena.start(contender)) as worker:
                worker.ask("prepare", path, False)
                # The second step runs beside the optimizer's state, a replay in its own buffers.
                worker.ask("run", 2 + WARM_UP * CONTENDERS[contender].captured)
                return float(worker.ask("memory", "VmHWM")) / 1e6

        task = make()
        arena.close()  # to make room
        with on_disk(replace(task, batches=task.batches[:1])) as path:
            return Row(name, "MB").repeat(as_installed(arena), peak, 1)

    yield "horses, batch 128", partial(measure, partial(on_batches, "train", "horses", 128))
    for name, network in NEWER.items():
        yield f"{name}, batch 16", partial(measure, partial(newer_task, "train", network, 16))


def growth(arena: Arena, seed: int) -> Rows:
    def measure(name: str) -> Row:
        row, network = Row(name, "MB resident"), NETWORKS["faces"]
        x, y = inputs.examples("faces", network.input_shape, 64)
        sizes = np.random.default_rng(0).integers(1, 65, 1000)
        task = Task("train", network, fresh_weights(network), [(x[:n], y[:n]) for n in sizes])
        with closing(arena.start("minidl")) as worker, on_disk(task) as path:
            worker.ask("prepare", path)
            for done in 250, 500, 750, 1000:
                worker.ask("run", 250)
                row.record(f"step {done}", [worker.ask("memory", "VmRSS") / 1e6])
        return row

    if "minidl" in arena.contenders:
        yield "faces, batches of 1 to 64", measure
