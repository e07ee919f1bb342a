"""What to tell the author of a kernel that raised an error."""

import re
import traceback
from types import FrameType


class KernelError(ValueError):
    """Its message may have many lines."""


def in_full(error: Exception) -> str:
    """The whole message, which for Numba names the types and quotes the line, then who called."""
    message = f"{type(error).__name__}: {error}".rstrip()
    calls = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not _module_of(frame).startswith(("numba.", "minidl_kernels."))
    ]
    callers = "".join(traceback.StackSummary.extract(calls).format())
    return re.sub(r"\x1b\[[\d;]*m", "", f"{message}\n{callers}").rstrip()  # Numba's colours


def is_refusal(error: Exception) -> bool:
    """Whether a kernel sits out a shape. Numba's compiler raises NotImplementedError too."""
    modules = (_module_of(frame) for frame, _ in traceback.walk_tb(error.__traceback__))
    compiling = any(name.startswith("numba.") for name in modules)
    return isinstance(error, NotImplementedError) and not compiling


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
