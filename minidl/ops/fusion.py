"""Put off work until it is clear what it is for. This changes speed only, never a result.

`conv2d` returns a tensor that is computed when first read. If an activation and a max-pool come
first, all three run as one kernel, and the large feature map between them never exists. Each
link of such a chain holds its inputs as they were at the call, so any link can still be read.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from minidl.autograd import Gradients, Node, Op, Pending
from minidl.tensor import Tensor, apply, arrays_of, prepare, record
from minidl_kernels import Array, Backend, ConvBlock, Shape


class Block(Op):
    """Convolution, activation and max-pool at once."""

    def __init__(self, conv: Op, block: ConvBlock) -> None:
        self.backend, self.needs, self.block = conv.backend, conv.needs, block

    def forward(self, x: Array, w: Array, bias: Array | None) -> Array:
        self.x, self.w = x, w
        self.y, self.winners = self.backend.conv_block(x, w, bias, self.block)
        return self.y

    def backward(self, grad: Array) -> Gradients:
        saved = self.y, self.winners, self.x, self.w
        return self.backend.conv_block_grads(grad, *saved, self.block, self.needs)


class Link(Pending):
    """The output of one op in a chain that starts with a convolution."""

    def __init__(
        self, op: Op, shape: Shape, block: ConvBlock, arrays: list[Any], earlier: Sequence["Link"]
    ) -> None:
        self.op, self.shape, self.dtype, self.block = op, shape, arrays[0].dtype, block
        self.arrays, self.earlier = arrays, earlier
        self.value: Array | None = None
        self.fused: Block | None = None

    def compute(self) -> Array:
        if self.value is None:
            if self.earlier and all(link.value is None for link in self.earlier):
                self.fused = Block(self.earlier[0].op, self.block)
                self.value = self.fused.forward(*self.arrays)
            else:
                self.value = self.compute_plainly()
        return self.value

    def compute_plainly(self) -> Array:
        return self.op.forward(*([self.earlier[-1].compute()] if self.earlier else self.arrays))


class LinkNode(Node):
    """Stands in the plain graph, and skips to the convolution's inputs if nobody is watching."""

    def __init__(self, link: Link, skipped: Sequence[Node], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.link: Link | None = link
        self.skipped = skipped

    def prepare(self) -> None:
        if self.link is None:
            return
        link, skipped, self.link, self.skipped = self.link, self.skipped, None, ()
        link.compute()
        if link.fused and not any(node.owner() is not None or node.fault for node in skipped):
            self.op, self.inputs = link.fused, skipped[0].inputs
        elif link.fused:
            link.compute_plainly()


def start(conv: Any, shape: Shape, *inputs: Any) -> Tensor:
    """`apply(conv, *inputs)`, later."""
    operands = prepare(conv, inputs)
    if not conv.backend.fuses:
        return apply(conv, *operands)
    block = ConvBlock(conv.window, conv.groups, None, None)
    link = Link(conv, shape, block, arrays_of(operands), [])
    return record(conv, link, operands, partial(LinkNode, link, []))


def extend(op: Op, shape: Shape, x: Tensor, **part: Any) -> Tensor:
    """`apply(op, x)`, later if `x` is still pending and its block lacks this `part`."""
    last, watched = x._value, x.node is not None and x.node.owner() is not None
    if not isinstance(last, Link) or last.value is not None or watched:
        return apply(op, x)
    operands = prepare(op, [x])
    if op.backend is not last.op.backend or any(getattr(last.block, name) for name in part):
        return apply(op, x)
    if x.node is not None and not isinstance(x.node, LinkNode):
        return apply(op, x)
    link = Link(op, shape, last.block._replace(**part), last.arrays, [*last.earlier, last])
    skipped = [*x.node.skipped, x.node] if x.node else []
    return record(op, link, operands, partial(LinkNode, link, skipped))


class Factors(Pending):
    """A dense layer's weight gradient, `x.T @ grad`, which an optimizer can use unmultiplied."""

    def __init__(self, backend: Backend, x: Array, grad: Array) -> None:
        self.backend, self.pair = backend, (x, grad)
        self.shape, self.dtype = (x.shape[1], grad.shape[1]), x.dtype

    def compute(self) -> Array:
        return self.backend.matmul(self.pair[0].T, self.pair[1])


def transposed_product(backend: Backend, x: Array, grad: Array) -> Array | Pending:
    """`x.T @ grad`, later if the factors are the smaller thing to keep."""
    product = Factors(backend, x, grad)
    smaller = x.size + grad.size < product.shape[0] * product.shape[1]
    return product if backend.fuses and smaller else product.compute()


def update(rule: Any, weight: Array, grad: Tensor, *rest: Any) -> None:
    """`Backend.update`, without ever storing a gradient that is still in factors."""
    if isinstance(grad._value, Factors):
        grad.backend.update_from_factors(rule, weight, grad._value.pair, *rest)
    else:
        grad.backend.update(rule, weight, grad.array, *rest)
