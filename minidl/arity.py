"""How many inputs a model takes. That says whether a tuple holds its inputs, or samples."""

import inspect
from functools import lru_cache
from types import MethodType
from typing import Any

from minidl.data import Dataset, as_dataset
from minidl.data.dataset import Zipped
from minidl.nn import Module
from minidl.nn.module import per_input


def input_count(model: Module) -> int:
    """As many as it was built for, or else as many as its `forward` cannot do without."""
    if model.input_shape is not None:
        return len(per_input(model.input_shape))
    parameters = inspect.signature(model.forward).parameters.values()
    return max(
        1, sum(p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)
    )


def dataset_for(model: Module, data: Any) -> Dataset:
    """As `as_dataset`, which cannot tell two inputs of two samples from two samples."""
    count = input_count(model)
    if count > 1 and _is_sequence(data, 2) and _is_sequence(data[0], count):
        return Zipped(*data)
    return as_dataset(data)


def split_inputs(model: Module, given: Any) -> list[Any]:
    """What each input gets of `x`, or of an `(x, y)` pair, for a model with several."""
    count = input_count(model)
    is_pair = _is_sequence(given, 2) and isinstance(given[0], tuple) and len(given[0]) == count
    if is_pair and hasattr(given[0][0], "shape") and not isinstance(given[1], tuple):
        given = given[0]
    if not _is_sequence(given, count):
        raise ValueError(f"the model takes {count} inputs: pass a tuple with an item for each")
    return list(given)


def check_input_count(model: Module, count: int) -> None:
    try:
        if isinstance(forward := model.forward, MethodType):
            _check_call(forward.__func__, 1 + count)
        else:
            inspect.signature(forward).bind(*range(count))
    except TypeError as error:
        raise ValueError(
            f"the data has {count} input(s), which {type(model).__name__}.forward cannot take "
            f"({error}): data is (x, y), or ((xa, xb), y) for two inputs, with a label a sample"
        ) from None


def check_one_input(model: Module) -> None:
    if (count := input_count(model)) > 1:
        raise ValueError(
            f"this works on a model with one input, and {type(model).__name__} takes {count}: "
            "pass the branch that sees the picture"
        )


@lru_cache(maxsize=256)  # reading a signature takes as long as a small network's prediction
def _check_call(function: Any, count: int) -> None:
    inspect.signature(function).bind(*range(count))


def _is_sequence(value: Any, length: int) -> bool:
    return isinstance(value, tuple | list) and len(value) == length
