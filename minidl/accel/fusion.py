"""Put off an op until it is clear what follows it, so that a chain of ops can run as one kernel.

`conv2d` then returns a tensor that is computed when first read. If an activation and a max-pool
come before that, all three run fused. Each link of a chain holds its inputs as they were at the
call, and has its usual node in the graph, so any value or gradient in between can still be read.
"""

from collections.abc import Sequence
from typing import Any

from minidl.accel.rules import CHAINS, REPLACEMENTS, Chain
from minidl.core.graph import Gradients, Node, Op
from minidl.core.hooks import Run
from minidl.core.tensor import Tensor, record
from minidl.runtime.storage import Deferred
from minidl_kernels import Array, Shape


def fuse(run: Run, op: Op, inputs: Sequence[Any]) -> Tensor:
    """For the hook."""
    kind = type(op)
    if kind in REPLACEMENTS:
        op = REPLACEMENTS[kind](op, inputs)
    elif kind in CHAINS and op.backend.fuses:
        return _start(op, inputs)
    elif len(inputs) == 1 and type(last := inputs[0]._value) is Link:
        part = last.part_for(op, inputs[0].node)
        return _extend(op, inputs[0], last, part) if part else run(op, inputs)
    return run(op, inputs)


class Link(Op, Deferred):
    """One op of a chain. It stands in for that op in the graph, and for its output until read."""

    chain: Chain
    arrays: list[Any]  # the inputs of the chain's first op
    followers: dict[str, Op]  # the ops after the first, up to this one
    earlier: Sequence["Link"] = ()
    earlier_nodes: Sequence[Node] = ()
    value: Array | None = None
    fused: Op | None = None  # set if `value` came from the whole chain at once

    def __init__(self, op: Op, shape: Shape, dtype: Any) -> None:
        self.op, self.shape, self.dtype = op, shape, dtype
        self.backend, self.needs_grad = op.backend, op.needs_grad

    def part_for(self, op: Op, node: Node | None) -> str | None:
        """The follower that `op` would be, if it can join the chain after this link's `node`."""
        untouched = node is None or (node.op is self and node.grad_owner() is None)
        if self.value is None and untouched and op.backend is self.backend:
            for part, accepts in self.chain.followers.items():
                if part not in self.followers and accepts(op):
                    return part
        return None

    def compute(self) -> Array:
        if self.value is None:
            if self.earlier and all(link.value is None for link in self.earlier):
                first = self.earlier[0].op
                self.fused = fused = self.chain.fused(first, **self.followers)
                fused.backend, fused.needs_grad = first.backend, first.needs_grad
                self.value = fused.forward(*self.arrays)
            else:
                self.value = self.run_alone()
        return self.value

    def run_alone(self) -> Array:
        """Its own op's forward pass, which that op's backward pass needs."""
        self.fused = None
        return self.op.forward(*([self.earlier[-1].compute()] if self.earlier else self.arrays))

    def backward(self, grad: Array) -> Gradients:
        """Its node's inputs are the link before, and then as a shortcut those of the first op."""
        self.compute()
        if self.fused and all(node.grad_owner() is None for node in self.earlier_nodes):
            return None, *self.fused.backward(grad)
        if self.fused:
            self.run_alone()
        return self.op.backward(grad)


def _start(op: Op, inputs: Sequence[Any]) -> Tensor:
    x, w = inputs[:2]
    link = Link(op, op.window.output_shape(x.shape, w.shape[-1]) if op.window else x.shape, x.dtype)
    link.chain, link.followers = CHAINS[type(op)], {}
    link.arrays = [None if tensor is None else tensor.array for tensor in inputs]
    return record(link, inputs, link)


def _extend(op: Op, x: Tensor, last: Link, part: str) -> Tensor:
    shape = last.shape
    link = Link(op, op.window.output_shape(shape, shape[-1]) if op.window else shape, last.dtype)
    link.chain, link.arrays, link.earlier = last.chain, last.arrays, [*last.earlier, last]
    link.followers = last.followers | {part: op}
    result = record(link, [x], link)
    if result.node and x.node:
        link.earlier_nodes = [*last.earlier_nodes, x.node]
        result.node.inputs = [x.node, *link.earlier_nodes[0].inputs]
    return result


def unfuse(node: Node) -> Array | None:
    """Make a link's node what it would have been without fusion, and give its value."""
    if not isinstance(link := node.op, Link):
        return None
    value = link.compute()
    if link.fused:
        link.run_alone()
    node.op, node.inputs = link.op, node.inputs[: len(link.needs_grad)]
    return value
