"""Run the GPU tests and the GPU benchmark, within 8 minutes, and write what they gave as JSON."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

from minidl_kernels import get_backend

ROOT = Path(__file__).parents[3]
TESTS = ["pytest", "-q", "-m", "gpu", "-rf", "-n", "auto", "--maxprocesses", "8"]
BENCHMARK = ["benchmarks", "--device", "cuda"]
TESTS_LIMIT, LIMIT = 240, 460  # seconds
GRACE = 5  # seconds for a stopped program to write what it has


def run(arguments, limit):
    """Run a module. One that overruns is stopped as if by Ctrl-C."""
    start, timed_out = time.monotonic(), False
    with subprocess.Popen([sys.executable, "-m", *arguments], cwd=ROOT) as process:
        try:
            process.wait(limit)
        except subprocess.TimeoutExpired:
            timed_out = True
            os.kill(process.pid, signal.SIGINT)
            try:
                process.wait(GRACE)
            except subprocess.TimeoutExpired:
                process.kill()
    ok = process.returncode == 0 and not timed_out
    return {"ok": ok, "timed_out": timed_out, "seconds": round(time.monotonic() - start, 1)}


def outcomes(report):
    """How many tests of a JUnit file passed, and the names of the others."""
    found = {"passed": 0, "failed": [], "skipped": []}
    for case in ElementTree.parse(report).iterfind(".//testcase[@name]") if report.exists() else ():
        tags, name = {child.tag for child in case}, f"{case.get('classname')}.{case.get('name')}"
        if tags & {"failure", "error", "skipped"}:
            found["skipped" if "skipped" in tags else "failed"].append(name)
        else:
            found["passed"] += 1
    return found


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.kernels.cuda", description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("out/gpu.json"))
    path = parser.parse_args(argv).json
    try:
        found = {"device": get_backend("cuda").describe()}
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"error: {error}")
    with tempfile.TemporaryDirectory() as folder:
        report, rows = Path(folder, "tests.xml"), Path(folder, "benchmark.json")
        tests = run([*TESTS, f"--junitxml={report}"], TESTS_LIMIT) | outcomes(report)
        benchmark = run([*BENCHMARK, "--json", str(rows)], LIMIT - tests["seconds"])
        benchmark["results"] = json.loads(rows.read_text("utf-8")) if rows.exists() else None
    path.write_text(json.dumps(found | {"tests": tests, "benchmark": benchmark}, indent=1), "utf-8")
    print(f"wrote {path}")
    return 0 if tests["ok"] and benchmark["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
