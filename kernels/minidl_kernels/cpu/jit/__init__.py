"""The compiler glue: from a Python function to cached vector code that runs on every thread."""

from minidl_kernels.cpu.jit.decorators import Pointer, Static, helper, inline, share, team_for
from minidl_kernels.cpu.jit.launch import Launch, Table, kernel

__all__ = [
    "Launch",
    "Pointer",
    "Static",
    "Table",
    "helper",
    "inline",
    "kernel",
    "share",
    "team_for",
]
