"""Checking contenders against each other, and timing them in turns."""

import pickle
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import CONTENDERS, PEERS
from benchmarks.tasks import Settings, Task
from benchmarks.worker import Worker, sample

LEAST_TURNS = 3
MOST_TRAINING_STEPS = 12  # in a turn: longer runs kill units, and their zeros can be skipped
SETTLE = 0.2  # seconds before a row's turns, for BLAS's threads, which spin after the check

# Relative errors allowed between contenders.
VALUE_TOLERANCE = 1e-3
# Rounding flips some near-ties in ReLU and max-pool, each of which reroutes a gradient.
GRADIENT_TOLERANCE = 0.03
# These rules first move each weight by the sign of its gradient: 0.1 is 1 sign flipped in 400.
SIGN_RULES, SIGN_TOLERANCE = ("adam", "rmsprop", "rprop"), 0.1


@dataclass
class Row:
    """One line of the results. Every value is in `unit`, and less is better."""

    name: str
    unit: str = "ms"
    values: dict[str, float] = field(default_factory=dict)
    samples: dict[str, list[float]] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # against the reference contender
    not_run: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    description: str = ""

    def repeat(self, names: list[str], measure: Callable[[str], float], times: int) -> "Row":
        """Measure each contender, in turns."""
        rounds = [each(self, names, measure) for _ in range(times)]
        for name in rounds[-1]:
            self.record(name, [values[name] for values in rounds])
        return self

    def record(self, contender: str, samples: list[float]) -> None:
        self.samples[contender] = [float(f"{value:.5g}") for value in samples]
        self.values[contender] = statistics.median(self.samples[contender])


def disagreement(task: Task, ours: list[np.ndarray], theirs: list[np.ndarray]) -> float:
    """The largest relative error between two contenders' evidence. Raises if it is too large."""
    if [a.shape for a in ours] != [b.shape for b in theirs]:
        raise RuntimeError("its results have other sizes than the reference's")
    checks = [(a, b, 0.0, GRADIENT_TOLERANCE) for a, b in zip(ours[1:], theirs[1:])]
    if task.kind == "train":
        before = list(map(sample, task.weights))
        ours_moved, moved = ([w - b for w, b in zip(new[1:], before)] for new in (ours, theirs))
        if task.network.optimizer in SIGN_RULES:  # together, or one flip would sink a small bias
            checks = [(np.concatenate(ours_moved), np.concatenate(moved), 0.0, SIGN_TOLERANCE)]
        else:  # an update far smaller than the others is mostly rounding
            floor = 0.01 * max(float(np.linalg.norm(update)) for update in moved)
            checks = [(a, b, floor, GRADIENT_TOLERANCE) for a, b in zip(ours_moved, moved)]
    checks[:0] = [(a, b, 0.0, VALUE_TOLERANCE) for a, b in zip(ours[:1], theirs)]
    worst = 0.0
    for index, (a, b, floor, allowed) in enumerate(checks):
        error = float(np.linalg.norm(a - b) / max(np.linalg.norm(b), floor, 1e-30))
        if not error <= allowed:
            raise RuntimeError(f"result {index} differs from the reference by {error:.1e}")
        worst = max(worst, error)
    return worst


def hopeless(name: str, times: dict[str, float]) -> bool:
    """Whether a peer is too slow to become the baseline, and too costly to time again."""
    peers = {n: seconds for n, seconds in times.items() if n in PEERS}
    return name in peers and peers[name] > max(3 * min(peers.values()), 1.0)


@contextmanager
def on_disk(task: Task) -> Iterator[Path]:
    with tempfile.NamedTemporaryFile() as file:
        pickle.dump(task, file, protocol=5)
        file.flush()
        yield Path(file.name)


def each(row: Row, names: list[str], action: Callable[[str], Any]) -> dict[str, Any]:
    """Apply `action` to each contender that is still in the row, noting those that drop out."""
    answers = {}
    for name in names:
        if name in row.not_run or name in row.failed:
            continue
        try:
            answers[name] = action(name)
        except NotImplementedError as error:
            row.not_run[name] = str(error)
        except RuntimeError as error:
            print(f"{name} failed on {row.name}:\n{error}", file=sys.stderr)
            row.failed[name] = str(error).strip().splitlines()[-1]
    return answers


@dataclass
class Arena:
    """The chosen contenders, each with one process that serves row after row."""

    contenders: list[str]
    settings: Settings
    environment: dict[str, str]
    budget: float  # seconds of timed steps per row, once each contender has had LEAST_TURNS
    workers: dict[str, Worker] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)

    def start(self, name: str, **environment: str) -> Worker:
        return Worker(CONTENDERS[name], self.settings, self.environment | environment)

    def worker(self, name: str) -> Worker:
        if name in self.workers and self.workers[name].process.poll() is not None:
            self.workers.pop(name).close()
        if name not in self.workers:
            self.workers[name] = self.start(name)
            self.versions[CONTENDERS[name].framework] = self.workers[name].ask("version")
        return self.workers[name]

    def close(self) -> None:
        while self.workers:
            self.workers.popitem()[1].close()

    def entrants(self, kind: str) -> list[str]:
        names = [name for name in self.contenders if kind == "infer" or not CONTENDERS[name].frozen]
        # On the CPU, only a training step is wrapped in `md.capture` by the benchmark.
        differs = kind == "train" or self.settings.device != "cpu"
        return [name for name in names if name != "minidl-plain" or differs]

    def prepare(self, row: Row, names: list[str], task: Task) -> dict[str, list[np.ndarray]]:
        """Build the task everywhere and take its first step, which also compiles and warms up."""

        def first_step(name: str) -> Any:
            self.worker(name).ask("prepare", path)
            return self.worker(name).ask("first_step")

        with on_disk(task) as path:
            return each(row, names, first_step)

    def race(self, name: str, task: Task, names: list[str] | None = None) -> Row:
        """Check that the contenders compute the same thing, then time those that do."""
        row, names = Row(name), self.entrants(task.kind) if names is None else names
        # No two frameworks draw the same dropout masks.
        plain = task.network.without_dropout() if task.kind == "train" else task.network
        evidence = self.prepare(row, names, replace(task, network=plain))
        if len(evidence) > 1:
            reference = evidence[min(evidence, key=lambda name: name not in PEERS)]
            row.errors = each(row, names, lambda n: disagreement(task, evidence[n], reference))
        if plain != task.network:
            self.prepare(row, names, task)
        most = MOST_TRAINING_STEPS if task.kind == "train" else 1000
        self.take_turns(row, {name: self.workers[name] for name in evidence}, most)
        return row

    def take_turns(self, row: Row, workers: dict[str, Worker], most_steps: int) -> None:
        def turn(name: str) -> float:
            seconds = float(workers[name].ask("turn", steps))
            workers[name].ask("fall_quiet")
            return seconds

        time.sleep(SETTLE)
        names, steps, deadline = list(workers), 1, time.monotonic() + self.budget
        rounds: list[dict[str, float]] = []
        while names and (len(rounds) < LEAST_TURNS or time.monotonic() < deadline):
            times = each(row, names, turn)
            rounds.append(times)
            # Lengthen short turns, and start over: everyone is timed on the same number of steps.
            fit = int(min(self.budget / 6 / (sum(times.values()) or 1), most_steps))
            if fit >= 2 * steps and len(rounds) == 1:
                steps, rounds = fit, []
            else:
                names = [name for name in times if not hopeless(name, times)]
        for name in rounds[0] if rounds else ():
            if name not in row.failed:
                row.record(name, [1e3 * times[name] for times in rounds if name in times])
        each(row, list(workers), lambda name: workers[name].ask("forget"))
