"""The compiler glue: from a Python function to cached vector code that runs on every thread."""

from minidl_kernels.cpu.jit.decorators import (
    Launch,
    Pointer,
    Static,
    helper,
    inline,
    kernel,
    share,
    team_for,
)

__all__ = ["Launch", "Pointer", "Static", "helper", "inline", "kernel", "share", "team_for"]
