"""Learning-rate schedules: functions from the epoch, counted from 0, to its learning rate."""

import math
from collections.abc import Callable

from minidl.checks import check_int

Schedule = Callable[[int], float]


def cosine(lr: float, epochs: int) -> Schedule:
    """Half a cosine wave, from `lr` down to 0 just after the last epoch."""
    check_int(epochs, "epochs")
    return lambda epoch: lr * (1 + math.cos(math.pi * min(epoch / epochs, 1))) / 2


def step_decay(lr: float, every: int, factor: float = 0.1) -> Schedule:
    """`lr`, multiplied by `factor` after each `every` epochs."""
    check_int(every, "every")
    return lambda epoch: lr * factor ** (epoch // every)


def has_run_out(schedule: Schedule, rates: list[float], epochs: int) -> bool:
    """Whether, after these `rates` so far, it gives only 0 for the epochs to come."""
    return any(rates) and not any(map(schedule, range(len(rates), epochs)[:1000]))
