"""Learning-rate schedules: functions from the epoch, counted from 0, to its learning rate."""

import math
from collections.abc import Callable

from minidl.checks import check_int
from minidl.optim import Optimizer

Schedule = Callable[[int], float]


def cosine(lr: float, epochs: int, *, warmup: int = 0) -> Schedule:
    """Half a cosine wave, from `lr` down to 0 just after the last epoch.

    Before the wave, the first `warmup` of the epochs climb towards `lr` in equal steps.
    """
    if check_int(epochs, "epochs") <= check_int(warmup, "warmup", 0):
        raise ValueError(f"warmup counts epochs, so it must be less than {epochs}, not {warmup}")

    def rate(epoch: int) -> float:
        if epoch < warmup:
            return lr * (epoch + 1) / (warmup + 1)
        return lr * (1 + math.cos(math.pi * min((epoch - warmup) / (epochs - warmup), 1))) / 2

    return rate


def step_decay(lr: float, every: int, factor: float = 0.1) -> Schedule:
    """`lr`, multiplied by `factor` after each `every` epochs."""
    check_int(every, "every")
    return lambda epoch: lr * factor ** (epoch // every)


def has_run_out(schedule: Schedule, rates: list[float], epochs: int) -> bool:
    """Whether, after these `rates` so far, it gives only 0 for the epochs to come."""
    return any(rates) and not any(map(schedule, range(len(rates), epochs)[:1000]))


def check_schedule(schedule: Schedule, optimizer: Optimizer, epochs: int) -> None:
    """A schedule sets the optimizer's rate. Given a group's instead, it would scale them all."""
    rates = [group.initial_lr for group in optimizer.by_group()]
    if (lr := optimizer.initial_lr) in rates:
        return
    if (peak := max(map(schedule, range(epochs)[:1000]))) in rates:
        raise ValueError(
            f"the schedule peaks at {peak:g} but the optimizer's lr is {lr:g}, so each group's "
            f"rate would be {peak / lr:g} times what it says: give the optimizer lr={peak:g}"
        )
