"""How many threads the CPU kernels use."""

import math
import os
from functools import cache
from pathlib import Path

_chosen: int | None = None


def count() -> int:
    return _chosen or available()


def set_count(threads: int) -> None:
    """Use this many threads from now on, in the whole process."""
    global _chosen
    if not isinstance(threads, int) or not 1 <= threads <= 1024:
        raise ValueError(f"the thread count must be a whole number from 1 to 1024, not {threads!r}")
    _chosen = threads


@cache
def available() -> int:
    """The CPUs this process may run on, or its container's quota if that is less."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cpus or 1, quota(Path("/sys/fs/cgroup")) or 1 << 30)


def quota(cgroup: Path) -> int | None:
    """A container's CPU limit, as either version of Linux's control groups states it."""
    for names in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        try:
            time, period = " ".join((cgroup / name).read_text() for name in names).split()
        except OSError:
            continue
        return math.ceil(int(time) / int(period)) if time.isdigit() else None
    return None
