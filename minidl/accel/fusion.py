"""Put off an op until it is clear what follows it, so that several ops can run as one kernel.

`conv2d` then returns a tensor that is computed when first read, and so does each op that could be
fused with it. Each such link holds its inputs as they were at the call, and has its usual node in
the graph, so any value or gradient in between can still be read. `rules.py` says what is fused.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from minidl.accel import rules
from minidl.accel.expressions import ELEMENTWISE
from minidl.accel.rules import MIN_ELEMENTS
from minidl.core.graph import Gradients, Node, Op
from minidl.core.hooks import Run
from minidl.core.tensor import Tensor, record
from minidl.runtime import watching
from minidl.runtime.storage import Deferred, materialize
from minidl_kernels import Array, Shape

MAX_LINKS = 12  # behind one value. This bounds the formulas, and the arrays that they keep


def fuse(run: Run, op: Op, inputs: Sequence[Any]) -> Tensor:
    """For the hook."""
    kind = type(op)
    if kind in ELEMENTWISE:  # in a tiny graph, Python is all the cost
        for x in inputs:
            if type(x) is not float and (
                isinstance(x := x._value, Deferred) or x.size >= MIN_ELEMENTS
            ):
                break
        else:
            return run(op, inputs)
    if kind in rules.REPLACEMENTS:
        op = rules.REPLACEMENTS[kind](op, inputs)
    elif kind in rules.DEFERRED and (shape := rules.DEFERRED[kind](op, inputs)) is not None:
        link = Link(op, inputs, shape)
        result = record(link, inputs, link)
        link.tensor = weakref.ref(result)
        if result.node:
            link.node, result.node.inputs = weakref.ref(result.node), link.sources
        return result
    return run(op, inputs)


class Link(Op, Deferred):
    """It stands in for an op in the graph, and for that op's output until it is read."""

    tensor: "weakref.ref[Tensor]"
    node: "weakref.ref[Node] | None" = None
    value: Array | None = None
    users = 0  # the links that have it as an operand
    fused: Op | None = None  # set if `value` came from this op and earlier ones at once
    skipped: Sequence[Node] = ()  # the nodes of those

    def __init__(self, op: Op, inputs: Sequence[Any], shape: Shape) -> None:
        self.op, self.shape, self.count = op, shape, 1  # of the links up to this one
        self.backend, self.needs_grad = op.backend, op.needs_grad
        self.sources: list[Node | None] = []
        self.operands: list[Any] = []
        for x, needed in zip(inputs, op.needs_grad):
            self.sources.append(x.node if needed else None)
            if isinstance(x, Tensor):
                self.dtype, x = x._value.dtype, self._operand(x)
            self.operands.append(x)

    def _operand(self, x: Tensor) -> Any:
        last = x._value
        if type(last) is not Link or last.value is not None or self.count + last.count > MAX_LINKS:
            return x.array
        if not rules.follows(self.op) or last.backend is not self.backend:
            return x.array
        if watching.watchers:
            watching.note(x, "read")
        last.users, self.count = last.users + 1, self.count + last.count
        return last

    def pending(self, position: int) -> "Link | None":
        """That operand, if it is yet to be computed, and a gradient would go straight to its op."""
        link, node = self.operands[position], self.sources[position]
        if type(link) is not Link or link.value is not None:
            return None
        if node is None:
            return None if any(link.needs_grad) else link
        return link if node.op is link and node.grad_owner() is None else None

    def compute(self) -> Array:
        if self.value is None:
            if plan := rules.plan_for(self):
                self.fused, self.skipped = plan.op, plan.skipped
                self.sources += plan.sources  # shortcuts for the gradients, past the skipped nodes
                plan.op.backend, plan.op.needs_grad = self.backend, [*map(bool, plan.sources)]
                self.value = plan.op.forward(*map(materialize, plan.inputs))
            else:
                self.value = self.run_alone()
            if not any(self.needs_grad):
                self.operands, self.fused = [], None
        return self.value

    def run_alone(self) -> Array:
        """Its own op's forward pass, which that op's backward pass needs."""
        value = self.op.forward(*map(materialize, self.operands))
        self.operands, self.fused = [], None
        del self.sources[len(self.needs_grad) :]
        node = self.node and self.node()
        if node and node.op is self and value.size >= MIN_ELEMENTS:
            node.op = self.op  # or the graph would keep the value, needed or not
        return value

    def backward(self, grad: Array) -> Gradients:
        self.compute()
        if self.fused and all(node.grad_owner() is None for node in self.skipped):
            return *[None] * len(self.needs_grad), *self.fused.backward(grad)
        if self.fused:
            self.run_alone()
        return self.op.backward(grad)


def unfuse(node: Node) -> Array | None:
    """Make a link's node what it would have been without fusion, and give its value."""
    if not isinstance(link := node.op, Link):
        return None
    value = link.compute()
    if link.fused:
        link.run_alone()
    node.op = link.op
    return value
