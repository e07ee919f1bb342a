"""Inference in OpenVINO."""

import openvino as ov

from benchmarks.contenders.exported import exported
from benchmarks.networks import Array
from benchmarks.tasks import Job, Settings, Task

version = ov.__version__.partition("-")[0]


def configure(settings: Settings) -> None:
    """Each compiled model has threads of its own."""


def infer(task: Task, settings: Settings) -> Job:
    model, batches = exported(task, settings)
    options = {
        "INFERENCE_PRECISION_HINT": "f32",  # the default is bfloat16, where the CPU has it
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": settings.threads,
        "CPU_DENORMALS_OPTIMIZATION": True,
    }
    core = ov.Core()
    request = core.compile_model(core.read_model(model), "CPU", options).create_infer_request()

    def step(i: int) -> Array:
        return request.infer([batches[i % len(batches)]], share_inputs=True, share_outputs=True)[0]

    return Job(step, lambda scores: [scores])
