"""The vector registers of the CPU that Numba compiles for."""

import platform

from numba.core import codegen, config

FEATURES: list[str] = (
    codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
).split(",")
X86 = platform.machine().lower() in ("x86_64", "amd64")

# A matmul keeps TILE_ROWS x TILE_VECTORS sums in registers, and needs a few more for its inputs.
TILE_ROWS = 6
if "+avx512f" in FEATURES:
    NAME, VECTOR_BYTES, TILE_VECTORS = "AVX-512", 64, 4  # 32 registers
elif "+avx" in FEATURES:
    NAME, VECTOR_BYTES, TILE_VECTORS = "AVX2" if "+avx2" in FEATURES else "AVX", 32, 2  # 16
elif X86:
    NAME, VECTOR_BYTES, TILE_VECTORS = "SSE", 16, 2  # 16
else:
    NAME, VECTOR_BYTES, TILE_VECTORS = "NEON", 16, 4  # 32
