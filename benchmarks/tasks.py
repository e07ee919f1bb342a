"""What the driver asks of a framework, and what the framework builds in answer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from benchmarks.networks import Array, Network

WARM_UP = 5  # steps before a graph is in use. They are undone, so the checked step is a replay


@dataclass(frozen=True)
class Task:
    """One piece of work, the same for every contender. `kind` names the function that builds it."""

    kind: str
    network: Network = field(default=Network((), ()))
    weights: list[Array] = field(default_factory=list)
    batches: list[tuple[Any, ...]] = field(default_factory=list)  # steps rotate through these
    expression: str = ""
    folder: str = ""
    batch_size: int = 0
    epochs: int = 1
    held_out: float = 0.0  # the share of a folder that is evaluated after each epoch


@dataclass(frozen=True)
class Settings:
    threads: int
    device: str = "cpu"
    tuned: bool = False
    frozen: bool = False
    captured: bool = False


@dataclass(frozen=True)
class Job:
    """A task, built in one framework."""

    step: Callable[[int], Any]  # the timed call, given the number of the step
    # From what the first step returned: arrays in minidl's layout, on which contenders must agree.
    evidence: Callable[[Any], list[Any]]
    reset: Callable[[], object] = lambda: None  # untimed, before each turn
    finish: Callable[[], object] = lambda: None  # timed, after each turn: forces deferred work
    warm_up: Callable[[], object] = lambda: None  # untimed, before the checked step
