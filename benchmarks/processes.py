"""Sections that measure whole processes: their start-up and their memory."""

import tempfile
from contextlib import closing
from dataclasses import replace

import numpy as np

from benchmarks import inputs
from benchmarks.contenders import CONTENDERS
from benchmarks.networks import NETWORKS, fresh_weights
from benchmarks.race import LEAST_TURNS, Arena, Row, each, on_disk
from benchmarks.sections import Rows, on_batches
from benchmarks.tasks import Task


def as_installed(arena: Arena) -> list[str]:
    """Tuning spends memory to speed up later steps, so peers are leanest and start best without."""
    return [name for name in arena.contenders if not CONTENDERS[name].tuned]


def start_up(arena: Arena, row: Row, names: list[str], times: int, **environment: str) -> Row:
    task = on_batches("train", "faces", 40)
    rounds = [
        each(row, names, lambda name: arena.to_first_step(name, task, **environment))
        for _ in range(times)
    ]
    for name in rounds[-1]:
        row.record(name, [seconds[name] for seconds in rounds])
    return row


def cold_start(arena: Arena, seed: int) -> Rows:
    def measure(name: str) -> Row:
        with tempfile.TemporaryDirectory() as empty:
            return start_up(arena, Row(name, "s"), as_installed(arena), 1, NUMBA_CACHE_DIR=empty)

    yield "faces, to the end of the first step", measure


def warm_start(arena: Arena, seed: int) -> Rows:
    def measure(name: str) -> Row:
        names = as_installed(arena)
        start_up(arena, Row(name), [n for n in names if n == "minidl"], 1)  # fills the cache
        return start_up(arena, Row(name, "s"), names, LEAST_TURNS)

    yield "faces, to the end of the first step", measure


def peak_memory(arena: Arena, seed: int) -> Rows:
    def measure(name: str) -> Row:
        def peak(contender: str) -> None:
            with closing(arena.start(contender)) as worker:
                worker.ask("prepare", path, False)
                worker.ask("run", 2)  # the second step runs beside the optimizer's state
                row.record(contender, [worker.ask("memory", "VmHWM") / 1e6])

        row, task = Row(name, "MB"), on_batches("train", "horses", 128)
        arena.close()  # to make room
        with on_disk(replace(task, batches=task.batches[:1])) as path:
            each(row, as_installed(arena), peak)
        return row

    yield "horses, batch 128", measure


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
