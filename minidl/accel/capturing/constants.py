"""The values that a step's Python hands to its ops, which a replay would repeat for good."""

import hashlib
import random
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from minidl.accel.capturing.surroundings import VALUES, random_state
from minidl.core.graph import Op
from minidl.core.hooks import Run
from minidl.core.tensor import Tensor
from minidl.ops.function import Function
from minidl.ops.host import HostCall
from minidl.runtime import randomness


class Constants:
    """Two calls of a step may be replayed as one only if their digests are equal."""

    def __init__(self) -> None:
        self.hash, self.draws = hashlib.sha256(), False
        self.states = _random_states()

    def note_op(self, run: Run, op: Op, inputs: Sequence[Any]) -> Tensor:
        """For the hook. An op's attributes that are arrays were computed on its device."""
        self.add([type(op), *inputs, *(x for x in vars(op).values() if not hasattr(x, "strides"))])
        if not isinstance(op, HostCall):
            return run(op, inputs)
        self.check_draws()
        result = run(op, inputs)
        self.states = _random_states()  # a replay repeats this call, and so its draws
        return result

    def add(self, value: Any) -> None:
        if isinstance(value, np.ndarray):
            self.add([value.shape, value.dtype.str])
            self.hash.update(value.tobytes())
        elif isinstance(value, list | tuple):
            for item in len(value), *value:
                self.add(item)
        elif isinstance(value, dict | partial | Function):
            members = value if isinstance(value, dict) else getattr(value, "keywords", vars(value))
            self.add([*members.values(), getattr(value, "args", None)])
        else:
            is_value = isinstance(value, (*VALUES, slice))
            self.hash.update(
                repr(value if is_value else id(value) * isinstance(value, type | np.ufunc)).encode()
            )

    def check_draws(self) -> None:
        self.draws |= _random_states() != self.states

    def digest(self) -> bytes | None:
        """None if random numbers were drawn: two calls might then agree by chance."""
        self.check_draws()
        return None if self.draws else self.hash.digest()


def _random_states() -> list[bytes]:
    return [*map(random_state, (random, np.random, randomness.generator))]
