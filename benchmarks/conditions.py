"""Sections that time minidl against itself: written another way, or on a less kind machine."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.contenders import CONTENDERS
from benchmarks.newer_networks import NEWER, stable_weights
from benchmarks.race import Arena, Row, each, on_disk
from benchmarks.sections import Rows, newer_task, on_arrays, on_batches
from benchmarks.tasks import Task
from benchmarks.worker import Worker

# It ends by itself if the benchmark is killed.
SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**5))"


def compare(arena: Arena, name: str, sides: dict[str, tuple[Worker, Task]]) -> Row:
    def first_step(side: str) -> None:
        worker, task = sides[side]
        with on_disk(task) as path:
            worker.ask("prepare", path)
        worker.ask("first_step")

    row = Row(name)
    workers = {side: sides[side][0] for side in each(row, list(sides), first_step)}
    predicts = all(task.kind == "infer" for _, task in sides.values())
    arena.take_turns(row, workers, most_steps=1000 if predicts else 1)
    return row


def by_hand(arena: Arena, seed: int) -> Rows:
    """An epoch of a hand-written forward and loop, beside Sequential through fit."""

    def measure(network: str, batch: int, steps: int, name: str) -> Row:
        task = on_arrays("fit_arrays", network, batch, steps)
        with closing(arena.start("minidl")) as other:
            sides = {"by hand": (other, replace(task, kind="loop_by_hand"))}
            return compare(arena, name, sides | {"through fit": (arena.worker("minidl"), task)})

    if "minidl" in arena.contenders:
        for network, batch, steps in ("cards", 40, 4), ("flowers", 2, 8), ("faces", 40, 9):
            name = f"{network}, {steps} steps of batch {batch}"
            yield name, partial(measure, network, batch, steps)


def fit_and_predict(arena: Arena, workers: dict[str, Worker]) -> Rows:
    """A small network and a mid-sized one, on each of the workers."""

    def measure(make: Callable[[], Task], name: str) -> Row:
        task, patient = make(), replace(arena, budget=2 * arena.budget)
        return compare(patient, name, {side: (worker, task) for side, worker in workers.items()})

    def fit_mobile() -> Task:
        task = on_arrays("fit_arrays", "flowers", 4, 12, mobile)
        return replace(task, weights=stable_weights(mobile))

    mobile = NEWER["mobilenet_v2"]
    tasks = {
        "fit faces, 50 steps of batch 40": partial(on_arrays, "fit_arrays", "faces", 40, 50),
        "predict faces, batch 32": partial(on_batches, "infer", "faces", 32),
        "fit mobilenet_v2, 12 steps of batch 4": fit_mobile,
        "predict mobilenet_v2, batch 1": partial(newer_task, "infer", mobile, 1),
    }
    for name, make in tasks.items():
        yield name, partial(measure, make)


def workqueue(arena: Arena, seed: int) -> Rows:
    """Numba's own threading layer, which is all that a machine without OpenMP has."""
    if "minidl" in arena.contenders:
        with (
            closing(arena.start("minidl", NUMBA_THREADING_LAYER="omp")) as usual,
            closing(arena.start("minidl", NUMBA_THREADING_LAYER="workqueue")) as other,
        ):
            yield from fit_and_predict(arena, {"omp": usual, "workqueue": other})


@contextmanager
def one_core_busy() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-S", "-c", SPIN]) as process:
        try:
            os.sched_setaffinity(process.pid, {max(os.sched_getaffinity(0))})
            yield
        finally:
            process.kill()


class Crowded(Worker):
    """A worker that shares a core with another process whenever it has work to do."""

    def ask(self, request: str, *arguments: Any) -> Any:
        with one_core_busy():
            return super().ask(request, *arguments)


def busy(arena: Arena, seed: int) -> Rows:
    if "minidl" in arena.contenders:
        with closing(Crowded(CONTENDERS["minidl"], arena.settings, arena.environment)) as crowded:
            yield from fit_and_predict(arena, {"idle": arena.worker("minidl"), "busy": crowded})
