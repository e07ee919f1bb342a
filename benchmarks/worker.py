"""A contender's process: it builds jobs and times them when the driver asks."""

import gc
import importlib
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import Contender, untuned_environment
from benchmarks.tasks import Job, Settings, Task

SAMPLE = 20_000  # values of each array that contenders are compared on
NAP = 0.02  # seconds over which a process must be idle to count as quiet
ROOT = Path(__file__).parent.parent


def sample(values: Any) -> np.ndarray:
    array = np.asarray(values)
    return array.flat[:: array.size // SAMPLE | 1].astype(np.float64)


class Service:
    """The requests that a worker answers."""

    def __init__(self, framework: str, settings: Settings) -> None:
        self.module = importlib.import_module(f"benchmarks.contenders.with_{framework}")
        self.module.configure(settings)
        self.settings, self.steps = settings, 0
        self.job: Job

    def version(self) -> str:
        return str(self.module.version)

    def prepare(self, path: Path, keep_weights: bool = True) -> None:
        """Build the task in the file, which spares sending large arrays down a pipe."""
        with path.open("rb") as file:
            task: Task = pickle.load(file)
        if not hasattr(self.module, task.kind):
            raise NotImplementedError(f"no {task.kind} task")
        self.job, self.steps = getattr(self.module, task.kind)(task, self.settings), 0
        if not keep_weights:
            self.job = replace(self.job, reset=lambda: None)

    def first_step(self) -> list[np.ndarray]:
        self.job.warm_up()
        return [sample(values) for values in self.job.evidence(self.job.step(0))]

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self.steps += 1
            self.job.step(self.steps)
        self.job.finish()

    def turn(self, steps: int) -> float:
        """Seconds per step, over `steps` steps from fresh weights."""
        self.job.reset()
        if self.settings.device != "cpu":
            return float(self.module.device_seconds(lambda: self.run(steps))) / steps
        start = time.perf_counter()
        self.run(steps)
        return (time.perf_counter() - start) / steps

    def fall_quiet(self) -> None:
        """Wait for thread pools to stop spinning, or they would slow the next contender's turn."""
        for _ in range(round(1 / NAP)):
            used = time.process_time()
            time.sleep(NAP)
            if time.process_time() - used < NAP / 10:
                return

    def memory(self, field: str) -> int:
        """Bytes of this process that are resident now (VmRSS) or were at the peak (VmHWM)."""
        status = Path("/proc/self/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) * 1024

    def forget(self) -> None:
        vars(self).pop("job", None)
        gc.collect()


def serve(connection: Connection) -> None:
    service = Service(*connection.recv())
    while True:
        request, arguments = connection.recv()
        try:
            connection.send((None, getattr(service, request)(*arguments)))
        except NotImplementedError as error:
            connection.send((NotImplementedError, str(error)))
        except Exception:
            connection.send((RuntimeError, traceback.format_exc()))


class Worker:
    """The driver's handle on a contender's process."""

    def __init__(self, contender: Contender, settings: Settings, extra: dict[str, str]) -> None:
        self.connection, theirs = Pipe()
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=untuned_environment() | contender.environment | extra,
                cwd=ROOT,
                stdout=self.log,
                stderr=self.log,
            )
        settings = replace(
            settings, tuned=contender.tuned, frozen=contender.frozen, captured=contender.captured
        )
        self.connection.send((contender.framework, settings))

    def ask(self, request: str, *arguments: Any) -> Any:
        try:
            self.connection.send((request, arguments))
            error, answer = self.connection.recv()
        except (EOFError, ConnectionError):
            status = self.process.wait()
            self.log.seek(0)
            raise RuntimeError(f"{self.log.read()}the process ended with status {status}") from None
        if error:
            raise error(answer)
        return answer

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()
        self.log.close()


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
