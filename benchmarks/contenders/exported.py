"""A network exported from PyTorch to ONNX, for the inference runtimes."""

import io
import warnings
from dataclasses import replace

import torch

from benchmarks.contenders import with_torch
from benchmarks.networks import Array
from benchmarks.tasks import Settings, Task


def exported(task: Task, settings: Settings) -> tuple[bytes, list[Array]]:
    """The ONNX file, with its batch size fixed, and the batches as PyTorch lays them out."""
    plain = replace(settings, tuned=False)
    model, file = with_torch.build(task, plain).eval(), io.BytesIO()
    batches = [with_torch.tensor(x, plain) for x, _ in task.batches]
    with warnings.catch_warnings(action="ignore"):  # this exporter takes a tenth of the time
        torch.onnx.export(model, (batches[0],), file, input_names=["x"], dynamo=False)
    return file.getvalue(), [x.numpy() for x in batches]
