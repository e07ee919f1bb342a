"""The same kernels at every vector width, each compiled in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from minidl_kernels.cpu.jit import target

# name: (what the host needs to run it, Numba's CPU name and features, bytes and vectors of a tile)
TARGETS = {
    "SSE": ("+sse2", "x86-64", "+sse2", "16 2"),
    "AVX2": ("+avx2", "haswell", "+avx,+avx2,+fma", "32 2"),
    "AVX-512": ("+avx512bw", "skylake-avx512", "+avx,+avx2,+fma,+avx512f,+avx512bw", "64 4"),
    "NEON": ("+neon", "generic", "+neon", "16 4"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_width(name):
    """With that instruction set if the host has it, and otherwise with its tile shape."""
    needed, cpu, features, tile = TARGETS[name]
    command, environment = [sys.executable, "-m", "tests.kernels.cpu.checks"], dict(os.environ)
    if needed not in target.FEATURES:
        command += tile.split()
    elif name != target.NAME:
        environment |= {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    root = Path(__file__).parents[3]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, tile), done.stderr
