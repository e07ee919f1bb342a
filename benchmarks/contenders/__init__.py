"""The contenders, and the environment that each one's process gets.

A framework's module has `configure`, `version`, and one function per kind of task, which takes
(task, settings) and returns a Job, or raises NotImplementedError if the framework cannot do it.
"""

import os
from dataclasses import dataclass, field

# Keep freed memory in the process, so that no step pays for page faults again.
KEEP_HEAP = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "64000000000",
    "MALLOC_TOP_PAD_": "268435456",
}

AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "OPENBLAS_CORETYPE": "Haswell",
}


def untuned_environment() -> dict[str, str]:
    return {key: value for key, value in os.environ.items() if key not in KEEP_HEAP}


@dataclass(frozen=True)
class Contender:
    framework: str
    environment: dict[str, str] = field(default_factory=dict)
    tuned: bool = False
    frozen: bool = False  # inference only, from a graph whose weights are constants
    captured: bool = False  # the step is recorded once, and replayed
    devices: tuple[str, ...] = ("cpu", "cuda")


ONEDNN = KEEP_HEAP | {"TF_ENABLE_ONEDNN_OPTS": "1"}
# Both runtimes would otherwise report their use to their makers.
RUNTIME = KEEP_HEAP | {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
CPU, GPU = ("cpu",), ("cuda",)

CONTENDERS = {
    "minidl": Contender("minidl", captured=True),
    "minidl-plain": Contender("minidl"),
    "torch": Contender("torch"),
    "torch-tuned": Contender("torch", KEEP_HEAP, tuned=True),
    "torch-frozen": Contender("torch", KEEP_HEAP, tuned=True, frozen=True, devices=CPU),
    "torch-graph": Contender("torch", KEEP_HEAP, tuned=True, captured=True, devices=GPU),
    "keras": Contender("keras", devices=CPU),
    "keras-tuned": Contender("keras", ONEDNN, tuned=True, devices=CPU),
    "onnxruntime": Contender("onnxruntime", RUNTIME, tuned=True, frozen=True, devices=CPU),
    "openvino": Contender("openvino", RUNTIME, tuned=True, frozen=True, devices=CPU),
}
PEERS = [name for name, contender in CONTENDERS.items() if contender.framework != "minidl"]
