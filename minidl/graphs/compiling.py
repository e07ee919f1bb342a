"""Turn one recorded call of a module into steps, and make one program of several such."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.core.graph import Op
from minidl.core.tensor import Tensor
from minidl.errors import TraceError
from minidl.graphs.recording import Call, Line, Value
from minidl.nn.graph import CONSTANT
from minidl.nn.graph_functions import call_for
from minidl.nn.programs import MAX_STEPS, Operand, Program, Step, as_tuples
from minidl.ops.host import HostCall
from minidl.ops.shaping import Part, Split

VARIES = "depends on the batch size, a random number or a counter"


class Draft:
    """The steps of one call, at one batch size, each with the line that it came from."""

    def __init__(self, call: Call, members: dict[int, str]) -> None:
        """`members` names the module's layers and tensors, by id. Other layers are opened up."""
        self.call, self.members = call, members
        self.steps: list[Step] = []
        self.lines: list[Line] = []
        self.constants: dict[str, Tensor] = {}
        self.numbers: dict[Value, int] = {}
        for number, value in enumerate(call.inputs):
            self.numbers.setdefault(value, number)
        self.count = len(call.inputs)
        self.add_all(call.body, False)
        outputs = tuple(self.operand(value, call.line) for value in call.outputs)
        self.outputs = outputs[0] if isinstance(call.result, Tensor) else outputs

    def add_all(self, calls: Sequence[Call], no_grad: bool) -> None:
        for call in calls:
            if isinstance(call.what, Op):
                self.add_op(call, call.what, no_grad or call.no_grad)
            elif id(call.what) in self.members:
                options = {"module": self.members[id(call.what)]}
                self.add(call, "call", options, len(call.outputs), no_grad or call.no_grad)
            else:  # such as a layer that `forward` made on the spot
                self.add_all(call.body, no_grad or call.no_grad)

    def add_op(self, call: Call, op: Op, no_grad: bool) -> None:
        if isinstance(op, Part):
            self.numbers[call.outputs[0]] = self.numbers[call.inputs[0]] + op.number
        elif found := call_for(op, call.outputs[0].array.shape):
            self.add(call, *found, op.parts if isinstance(op, Split) else 1, no_grad)
        elif not isinstance(op, HostCall):  # a check, or the key that dropout draws for itself
            raise TraceError(f"{call.line} uses {op.name}, which is not among the ops of a graph")

    def add(self, call: Call, function: str, options: Any, outputs: int, no_grad: bool) -> None:
        if len(self.steps) == MAX_STEPS:
            raise TraceError(f"it takes more than {MAX_STEPS:,} steps")
        inputs = tuple(self.operand(x, call.line) for x in call.inputs)
        self.steps.append(Step(function, inputs, as_tuples(options), outputs, no_grad))
        self.lines.append(call.line)
        self.numbers |= {value: self.count + i for i, value in enumerate(call.outputs)}
        self.count += outputs

    def operand(self, x: Any, line: Line) -> Operand:
        if not isinstance(x, Value):
            return x  # type: ignore[no-any-return]
        if x in self.numbers:
            return self.numbers[x]
        if id(x.tensor) in self.members:
            return self.members[id(x.tensor)]
        if x.computed or (x.node and not x.node.is_leaf):
            raise TraceError(
                f"{line} uses a tensor that is not an argument of its module, nor computed in it"
            )
        if x.tensor.role == "parameter":
            raise TraceError(f"{line} uses a weight that its module does not hold")
        constant = Tensor.wrap(x.array, x.tensor.device)
        constant.role = "constant"
        self.constants[name := f"{CONSTANT}{len(self.constants)}"] = constant
        return name


def merge(drafts: Sequence[Draft]) -> Program:
    """The one program that all these drafts follow."""
    first, steps = drafts[0], list(drafts[0].steps)
    for other in drafts[1:]:
        for i, (ours, theirs) in enumerate(zip(steps, other.steps)):
            steps[i] = _with_free_length(ours, theirs)
            same = repr(steps[i]) == repr(_with_free_length(theirs, ours))  # as text, NaN is itself
            if not (same and all(_same_constant(x, first, other) for x in ours.inputs)):
                raise TraceError(f"{first.lines[i]} is not the same each time: it {VARIES}")
        sizes = [(len(d.call.inputs), len(d.steps), d.outputs) for d in (first, other)]
        if sizes[0] != sizes[1] or not all(
            _same_constant(x, first, other) for x in first.constants
        ):
            place = [first.call.line, *max(first.lines, other.lines, key=len)[: len(steps) + 1]][-1]
            raise TraceError(f"what follows {place} is not the same each time: it {VARIES}")
    return Program(len(first.call.inputs), steps, first.outputs)


def _with_free_length(step: Step, other: Step) -> Step:
    """A reshape may differ in one length, which then follows from the others."""
    if not step.function == other.function == "reshape":
        return step
    ours, theirs = step.options["shape"], other.options["shape"]
    shape = tuple(a if a == b else -1 for a, b in zip(ours, theirs))
    return (
        step._replace(options={"shape": shape})
        if len(ours) == len(theirs) and shape.count(-1) < 2
        else step
    )


def _same_constant(name: Any, first: Draft, other: Draft) -> bool:
    return name not in first.constants or same_values(
        first.constants[name], other.constants.get(name)
    )


def same_values(a: Tensor, b: Tensor | None) -> bool:
    return b is not None and a.dtype == b.dtype and np.array_equal(a.numpy(), b.numpy(), True)
