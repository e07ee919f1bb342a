"""Which ops are put off, and which of them then run as one."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minidl.accel import fused_ops, updates
from minidl.accel.expressions import ELEMENTWISE, Normalize, Step, expression
from minidl.core.arithmetic import Add, Subtract
from minidl.core.graph import Node, Op
from minidl.core.reductions import Mean, Reduction, Sum
from minidl.ops.activations import Activate
from minidl.ops.batch_norm import BatchNorm
from minidl.ops.convolution import Conv2d
from minidl.ops.dense import Dense
from minidl.ops.pooling import MaxPool2d
from minidl.optim import base
from minidl.runtime.storage import Deferred, materialize
from minidl_kernels import Shape

Link = Any  # see fusion.py
MIN_ELEMENTS = 1 << 15  # arithmetic on fewer is quicker done than put off
SUMS = Sum, Mean


def _convolved(op: Conv2d, inputs: Sequence[Any]) -> Shape | None:
    x, w, _ = inputs
    return op.window.output_shape(x.shape, w.shape[-1]) if op.backend.fuses else None


def _pooled(op: MaxPool2d, inputs: Sequence[Any]) -> Shape | None:
    x = inputs[0]._value
    return op.window.output_shape(x.shape, x.shape[-1]) if hasattr(x, "pending") else None


def _broadcast(op: Op, inputs: Sequence[Any]) -> Shape | None:
    """`fuse` has already let small ones through."""
    shape = _broadcast_shapes(*[x._value.shape for x in inputs if type(x) is not float])
    return shape if op.backend.fuses and 0 not in shape else None


_broadcast_shapes = lru_cache(maxsize=1024)(np.broadcast_shapes)


def _summed(op: Reduction, inputs: Sequence[Any]) -> Shape | None:
    x = inputs[0]._value
    if not hasattr(x, "pending") or x.value is not None or type(x.op) not in ELEMENTWISE:
        return None
    if len(x.shape) < 2 or not set(range(len(x.shape) - 1)) <= set(op.axes):
        return None
    return tuple([n for axis, n in enumerate(op.kept_shape) if axis not in op.dropped])


# By the type of op: (op, inputs) -> the shape of its output, or None if it is to run at once.
DEFERRED: dict[type[Op], Callable[[Any, Sequence[Any]], Shape | None]] = {
    Conv2d: _convolved,
    BatchNorm: lambda op, inputs: inputs[0].shape if op.backend.fuses else None,
    MaxPool2d: _pooled,
    **dict.fromkeys(SUMS, _summed),
    **dict.fromkeys(ELEMENTWISE, _broadcast),
}

# For single ops: (op, inputs) -> the op to run in its place, which may be itself.
REPLACEMENTS: dict[type[Op], Callable[[Any, Sequence[Any]], Op]] = {
    Dense: updates.factor_weight_grad,
    base.Step: updates.batch_step,
}


def is_elementwise(op: Op) -> bool:
    fixed_norm = type(op) is BatchNorm and not op.reads_along and not any(op.needs_grad)
    return fixed_norm or type(op) in ELEMENTWISE


def follows(op: Op) -> bool:
    """Whether it may be fused with the ops that give its inputs."""
    return is_elementwise(op) or type(op) is MaxPool2d or type(op) in SUMS


class Plan(NamedTuple):
    """One op that stands for a link and some earlier ones."""

    op: Op
    inputs: list[Any]
    sources: list[Node | None]  # of those inputs
    skipped: list[Node]


def plan_for(last: Link) -> Plan | None:
    kind = type(last.op)
    if kind in SUMS:
        return _sum_of_terms(last)
    if kind in (MaxPool2d, Activate) and (block := _conv_block(last)):
        return block
    return _Region(last).plan() if is_elementwise(last.op) else None


def _sum_of_terms(last: Link) -> Plan | None:
    terms = last.pending(0)
    if not terms or terms.users > 1 or terms.tensor() is not None:
        return None
    region = _Region(terms, with_head=False)
    inputs, sources = region.list_steps()
    if fused_ops.rows_among(inputs, terms.shape) is None:
        return None
    formulas = expression(tuple(region.steps), tuple(map(bool, sources)))
    skipped = [*filter(None, last.sources), *region.skipped]
    return Plan(fused_ops.ElementwiseThenSum(formulas, last.op), inputs, sources, skipped)


def _conv_block(link: Link) -> Plan | None:
    """A convolution with an activation, a max-pool, or both in either order.

    It pools first and keeps only its output, which suits only some activations.
    """
    parts: dict[str, Any] = {}
    skipped, is_held = [], False
    while type(op := link.op) is not Conv2d:
        swaps = isinstance(op, Activate) and op.monotone and op.activation.uses_output
        part = "pool" if type(op) is MaxPool2d else "activation" if swaps else None
        if part is None or part in parts or not (earlier := link.pending(0)) or earlier.users > 1:
            return None
        skipped.append(link.sources[0])
        parts[part], link, is_held = op, earlier, is_held or earlier.tensor() is not None
    # A value that is still held and lines up with the input may well be a skip connection.
    if is_held and link.shape[1:3] == link.operands[0].shape[1:3]:
        return None
    block = fused_ops.ConvBlock(link.op, **parts)
    return Plan(block, link.operands, link.sources, [*filter(None, skipped)])


def _gains_alone(link: Link) -> bool:
    """Whether the op's own backward pass would take two passes over memory."""
    kind, needs = type(link.op), link.needs_grad
    if kind is Subtract:  # it negates the gradient, and then that is summed
        return bool(needs[1] and link.operands[1].shape != link.shape)
    return kind is not Add and kind in ELEMENTWISE and sum(needs) > 1


class _Region:
    """The elementwise links behind one, and at most one `head` that they can run inside of."""

    def __init__(self, last: Link, with_head: bool = True) -> None:
        self.last, self.with_head, self.head = last, with_head, None
        self.inside: dict[Link, int | None] = {last: None}  # with the number that refers to each
        self.skipped: list[Node] = []
        self._grow()
        self.steps: list[Step] = []
        self.leaves: list[tuple[Any, Node | None]] = [(None, None)] * bool(self.head)

    def _grow(self) -> None:
        """Take in each link that nobody else is likely to read, which would compute it twice."""
        uses: dict[Link, int] = {}
        todo = [self.last]
        for user in todo:
            for position in range(len(user.operands)):
                if not (link := user.pending(position)) or link.shape != self.last.shape:
                    continue
                uses[link] = uses.get(link, 0) + 1
                unseen = link.tensor() is None or (type(user.op) is Activate and link.users == 1)
                if not unseen or uses[link] < link.users:
                    continue
                if is_elementwise(link.op):
                    todo.append(link)
                elif self.with_head and self.head is None and self._can_lead(link):
                    self.head = link
                else:
                    continue
                self.inside[link] = 0 if link is self.head else None
                self.skipped += filter(None, [user.sources[position]])

    def _can_lead(self, link: Link) -> bool:
        if type(link.op) is not Conv2d:
            return type(link.op) is BatchNorm
        # Reading a value in between, as a residual sum may, would repeat the convolution.
        between = [x for x in (link, *self.inside) if x is not self.last]
        return not any(self.last.needs_grad) and all(x.tensor() is None for x in between)

    def _number(self, value: Any, source: Node | None) -> int:
        """How a step refers to an operand. Its steps, or it as a leaf, are listed on first use."""
        if not isinstance(value, Deferred) or value not in self.inside:
            for n, (known, node) in enumerate(self.leaves):
                if known is value and node is source and type(value) is not float:
                    return n
            self.leaves.append((value, source))
            return len(self.leaves) - 1
        if (number := self.inside[value]) is None:
            number = self.inside[value] = self._add_step(value)
        return number

    def _add_step(self, link: Link) -> int:
        op, operands = link.op, [*zip(link.operands, link.sources)]
        kind = op.activation if type(op) is Activate else type(op)
        if kind is BatchNorm:
            coefficients = op.coefficients(materialize(link.operands[1]))
            kind, operands[1:2] = Normalize, [(array, None) for array in coefficients]
        inputs = tuple([self._number(*operand) for operand in operands])
        self.steps.append((kind, inputs))
        return -len(self.steps)

    def list_steps(self) -> tuple[list[Any], list[Node | None]]:
        """Fill in `steps`, and give their leaves and the nodes of those."""
        self._add_step(self.last)
        inputs, sources = zip(*self.leaves)
        return [*inputs], [*sources]

    def plan(self) -> Plan | None:
        if len(self.inside) == 1 and not _gains_alone(self.last):
            return None
        head, (inputs, sources) = self.head, self.list_steps()
        needs_grad = [*map(bool, sources)]
        if head is None:
            op: Op = fused_ops.Elementwise(expression(tuple(self.steps), tuple(needs_grad)))
            return Plan(op, inputs, sources, self.skipped)
        after = expression(tuple(self.steps), (any(head.needs_grad), *needs_grad[1:]))
        is_conv = type(head.op) is Conv2d
        op = (fused_ops.ConvThenElementwise if is_conv else fused_ops.BatchNormThenElementwise)(
            head.op, after
        )
        return Plan(op, head.operands + inputs[1:], head.sources + sources[1:], self.skipped)
