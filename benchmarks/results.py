"""The results file, and the ratios that are read from it."""

import json
import os
import platform
import statistics
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.contenders import CONTENDERS, PEERS

Record = dict[str, Any]  # a Row, with the section and settings that it was measured under
EAGER = [name for name in PEERS if not CONTENDERS[name].captured]
GROUP = ("section", "seed", "device", "threads", "avx2")
# Where minidl runs against itself: the usual way, and the way that is measured against it.
PAIRS = (("through fit", "by hand"), ("omp", "workqueue"), ("idle", "busy"))


def this_machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    flags = cpu.get("flags", cpu.get("Features", "")).split()
    return {
        "cpu": cpu.get("model name", platform.machine()),
        "vectors": [name for name in ("avx2", "avx512f", "asimd") if name in flags],
        "cores": len(os.sched_getaffinity(0)),
        "system": f"{platform.system()} {platform.machine()}",
    }


def load(path: Path) -> dict[str, Any]:
    """The results so far, to be added to. One file holds one machine's."""
    if not path.exists():
        versions = {name: metadata.version(name) for name in ("numpy", "numba")}
        versions["python"] = platform.python_version()
        return {"machine": this_machine(), "versions": versions, "rows": []}
    results: dict[str, Any] = json.loads(path.read_text())
    if results["machine"] != this_machine():
        raise ValueError(f"{path} was measured on another machine; name a new file with --json")
    return results


def group(record: Record) -> tuple[Any, ...]:
    return tuple(record[key] for key in GROUP)


def add(results: dict[str, Any], record: Record, path: Path) -> None:
    """Add a row, in place of an earlier measurement of it, and save."""
    rows = {(group(row), row["name"]): row for row in [*results["rows"], record]}
    results["rows"] = list(rows.values())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")


def ratio(record: Record, peers: Sequence[str] = PEERS) -> float | None:
    """The best peer's value over minidl's: above 1, minidl is ahead."""
    values = record["values"]
    theirs = [values[name] for name in values if name in peers]
    for usual, other in PAIRS:
        if usual in values and other in values:
            return float(values[usual] / values[other])
    return min(theirs) / values["minidl"] if theirs and "minidl" in values else None


def mean_and_worst(records: list[Record]) -> tuple[float, float] | None:
    """The geometric mean and the least of the ratios. A row that minidl failed leaves no mean."""
    ratios = [found for record in records if (found := ratio(record))]
    if not ratios or any("minidl" in record["failed"] for record in records):
        return None
    return statistics.geometric_mean(ratios), min(ratios)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def line(record: Record) -> str:
    cells = [f"{name} {figure(value)}" for name, value in record["values"].items()]
    cells += [f"{name} FAILED" for name in record["failed"]]
    found = ratio(record)
    lead = f"{found:5.2f}x" if found else ""
    if record["device"] != "cpu" and (eager := ratio(record, EAGER)):
        cells.append(f"{eager:.2f}x the eager peers")
    return f"{lead:>7}  {record['name']} ({record['unit']}): {', '.join(cells)}"
