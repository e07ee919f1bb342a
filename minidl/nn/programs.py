"""A forward pass as data: a list of steps, each of which calls a function or a module."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from minidl.checks import check_int
from minidl.core.tensor import Tensor
from minidl.nn.graph_functions import FUNCTIONS

# An int numbers a value: first the inputs, then each step's outputs. A str names a tensor that
# the graph holds. A float is itself, and None is an input left out.
Operand = int | str | float | None

MAX_STEPS = 10_000
MAX_PADDING = 4096


class Step(NamedTuple):
    function: str  # one of FUNCTIONS, or "call" for the module that its `module` option names
    inputs: tuple[Operand, ...]
    options: Mapping[str, Any]
    outputs: int = 1
    no_grad: bool = False


class Program:
    def __init__(self, inputs: int, steps: Sequence[Step], outputs: Any) -> None:
        """`outputs` is an operand, or a tuple of them."""
        self.inputs, self.steps, self.outputs = inputs, list(steps), outputs
        self.results = outputs if isinstance(outputs, tuple) else (outputs,)
        last_use = {x: i for i, step in enumerate(steps) for x in step.inputs if type(x) is int}
        self.spent: list[list[int]] = [[] for _ in steps]  # the values that each step uses last
        for value in last_use.keys() - set(self.results):
            self.spent[last_use[value]].append(value)

    def to_json(self) -> dict[str, Any]:
        steps = [step._asdict() for step in self.steps]
        return {"inputs": self.inputs, "steps": steps, "outputs": self.outputs}

    @classmethod
    def from_json(cls, description: Mapping[str, Any]) -> Self:
        """The description may come from anyone's file."""
        if len(description["steps"]) > MAX_STEPS:
            raise ValueError(f"a graph has more than {MAX_STEPS:,} steps")
        steps = [Step(**{key: as_tuples(v) for key, v in s.items()}) for s in description["steps"]]
        known = inputs = check_int(description["inputs"], "a graph's number of inputs", 0)
        for step in steps:
            _check_call(step)
            _check_operands(step.inputs, known)
            known += check_int(step.outputs, "a step's number of outputs", 0)
        program = cls(inputs, steps, as_tuples(description["outputs"]))
        _check_operands(program.results, known)
        return program

    def names(self) -> Iterator[str]:
        """The tensors that it needs."""
        every = [*(x for step in self.steps for x in step.inputs), *self.results]
        return (x for x in every if isinstance(x, str))

    def called(self) -> list[str]:
        return [step.options["module"] for step in self.steps if step.function == "call"]


def _check_call(step: Step) -> None:
    if step.function == "call":
        if step.options.keys() != {"module"}:
            raise ValueError("a step that calls a layer must name it, and have no other option")
        return
    if step.function not in FUNCTIONS:
        raise ValueError(f"a graph calls the unknown function {step.function!r:.60}")
    if not any(type(x) in (int, str) for x in step.inputs):
        raise ValueError(f"a graph calls {step.function} without a tensor")
    inspect.signature(FUNCTIONS[step.function]).bind(*step.inputs, **step.options)
    if np.max(step.options.get("widths", 0), initial=0) > MAX_PADDING:
        raise ValueError(f"it pads by more than {MAX_PADDING} pixels")


def _check_operands(operands: Sequence[Any], known: int) -> None:
    for x in operands:
        if not (0 <= x < known if type(x) is int else isinstance(x, str | float | None)):
            raise ValueError(f"a graph uses {x!r:.60}, which is no value that it has computed")


def as_tuples(value: Any) -> Any:
    """JSON has only lists. This gives a value the same form before it is saved and after."""
    if isinstance(value, dict):
        return {key: as_tuples(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(as_tuples, value))
    return value.item() if isinstance(value, np.generic) else value


def tensors_in(value: Any) -> list[Tensor]:
    """A tensor, or those in nested tuples, lists and dicts."""
    if isinstance(value, tuple | list | dict):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []
