"""Inference in ONNX Runtime."""

import onnxruntime as ort

from benchmarks.contenders.exported import exported
from benchmarks.tasks import Job, Settings, Task

version = ort.__version__


def configure(settings: Settings) -> None:
    """Each session has threads of its own."""


def infer(task: Task, settings: Settings) -> Job:
    model, batches = exported(task, settings)
    options = ort.SessionOptions()
    options.intra_op_num_threads = settings.threads
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return Job(lambda i: session.run(None, {"x": batches[i % len(batches)]}), list)
