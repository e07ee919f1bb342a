"""A trace runs a model several times, and must leave no mark on it or on a seeded run."""

import inspect
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from minidl.nn import Module
from minidl.runtime import randomness


def _generators(model: Module) -> list[np.random.Generator]:
    """Those that a module holds, or that its code can reach by name."""
    held = [value for module in model.modules() for value in vars(module).values()]
    code = [*(type(module).forward for module in model.modules()), *held]
    for function in dict.fromkeys(filter(inspect.isfunction, code)):
        with suppress(ValueError):  # it closes over a name that has no value yet
            held += inspect.getclosurevars(function).nonlocals.values()
        held += function.__globals__.values()
    return [value for value in held if isinstance(value, np.random.Generator)]


def random_states(model: Module) -> list[Any]:
    _, key, *rest = np.random.get_state()  # noqa: NPY002
    return [
        random.getstate(),
        (_, np.asarray(key).tolist(), *rest),
        *(g.bit_generator.state for g in _generators(model)),
    ]


@contextmanager
def undone(model: Module) -> Iterator[None]:
    """Leave the model, its statistics and the random numbers as they were."""
    attributes = [(module, dict(vars(module))) for module in model.modules()]
    arrays = [(tensor, tensor.array, tensor.requires_grad) for tensor in model.state().values()]
    (python, numpy, *others), own = random_states(model), randomness.get_state()
    try:
        yield
    finally:
        for module, before in attributes:
            vars(module).clear()
            vars(module).update(before)
        for tensor, array, trained in arrays:
            tensor.requires_grad = trained
            if tensor.array is not array:
                tensor.replace(array)
        for generator, state in zip(_generators(model), others):
            generator.bit_generator.state = state
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
        randomness.set_state(own)
