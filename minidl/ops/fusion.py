"""Put off work until it is clear what it is for. This changes speed only, never a result.

`conv2d` returns a tensor that is computed when first read. If an activation and a max-pool come
first, all three run as one kernel, and the large feature map between them never exists.
`batch_norm` waits for an activation in the same way. Each link of such a chain holds its inputs as
they were at the call, so any link can still be read.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from minidl.autograd import Gradients, Node, Op, Pending
from minidl.tensor import Tensor, apply, arrays_of, prepare, record
from minidl_kernels import Activation, Array, Backend, ConvBlock, Shape, Window


class Block(Op):
    """Convolution, activation and max-pool at once."""

    parts = ("activation", "pool")  # what may follow the first op, each once

    def __init__(
        self, conv: Any, activation: Activation | None = None, pool: Window | None = None
    ) -> None:
        self.block = ConvBlock(conv.window, conv.groups, activation, pool)

    def forward(self, x: Array, w: Array, bias: Array | None) -> Array:
        self.x, self.w = x, w
        self.y, self.winners = self.backend.conv_block(x, w, bias, self.block)
        return self.y

    def backward(self, grad: Array) -> Gradients:
        saved = self.y, self.winners, self.x, self.w
        return self.backend.conv_block_grads(grad, *saved, self.block, self.needs)


class Link(Pending):
    """The output of one op in a chain. `fuse(first op, **parts)` does the chain so far at once."""

    def __init__(
        self,
        op: Op,
        shape: Shape,
        arrays: list[Any],
        fuse: Any,
        parts: dict[str, Any],
        earlier: Sequence["Link"],
    ) -> None:
        self.op, self.shape, self.dtype, self.arrays = op, shape, arrays[0].dtype, arrays
        self.fuse, self.parts, self.earlier = fuse, parts, earlier
        self.value: Array | None = None
        self.fused: Op | None = None

    def compute(self) -> Array:
        if self.value is None:
            if self.earlier and all(link.value is None for link in self.earlier):
                first = self.earlier[0].op
                self.fused = fused = self.fuse(first, **self.parts)
                fused.backend, fused.needs = first.backend, first.needs
                self.value = fused.forward(*self.arrays)
            else:
                self.value = self.compute_plainly()
        return self.value

    def compute_plainly(self) -> Array:
        return self.op.forward(*([self.earlier[-1].compute()] if self.earlier else self.arrays))


class LinkNode(Node):
    """Stands in the plain graph, and skips to the chain's inputs if nobody is watching."""

    def __init__(self, link: Link, skipped: Sequence[Node], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.link: Link | None = link
        self.skipped = skipped

    def free(self) -> None:
        """The nodes that it skipped are used up too, as they would be in the plain graph."""
        super().free()
        for node in self.skipped:
            node.fault = self.fault  # not `free`: the same walk may have yet to reach them
        self.skipped = ()

    def prepare(self) -> None:
        if self.link is None:
            return
        link, skipped, self.link = self.link, self.skipped, None
        link.compute()
        if link.fused and not any(node.owner() is not None or node.fault for node in skipped):
            self.op, self.inputs = link.fused, skipped[0].inputs
            return
        self.skipped = ()
        if link.fused:
            link.compute_plainly()


def start(op: Op, shape: Shape, *inputs: Any, fuse: Any = Block) -> Tensor:
    """`apply(op, *inputs)`, later."""
    operands = prepare(op, inputs)
    if not op.backend.fuses:
        return apply(op, *operands)
    link = Link(op, shape, arrays_of(operands), fuse, {}, [])
    return record(op, link, operands, partial(LinkNode, link, []))


def extend(op: Op, shape: Shape, x: Tensor, **part: Any) -> Tensor:
    """`apply(op, x)`, later if `x` is still pending and its chain has room for this `part`."""
    last = x._value
    if not isinstance(last, Link) or last.value is not None:
        return apply(op, x)
    operands, (name,) = prepare(op, [x]), part
    unwatched = x.node is None or (isinstance(x.node, LinkNode) and x.node.owner() is None)
    room = name in last.fuse.parts and name not in last.parts
    if not (unwatched and room and op.backend is last.op.backend):
        return apply(op, x)
    link = Link(op, shape, last.arrays, last.fuse, last.parts | part, [*last.earlier, last])
    skipped = [*x.node.skipped, x.node] if isinstance(x.node, LinkNode) else []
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


def unmultiplied(grad: Tensor) -> Array | tuple[Array, Array]:
    """A gradient for `Backend.update_all`, which need never store one that is still in factors."""
    return grad._value.pair if isinstance(grad._value, Factors) else grad.array
