"""A tensor's place in the graph, and what becomes of that place when its values change."""

import weakref
from typing import Any, Self

from minidl.core.graph import Node, grad_mode
from minidl.errors import ShapeError
from minidl.runtime.storage import Storage
from minidl_kernels import Array


class Variable(Storage):
    node: Node | None = None  # None if it needs no gradient
    grad: Any = None
    probabilities: Any = None  # after a softmax or sigmoid, the way back to the logits, for a loss

    @property
    def is_leaf(self) -> bool:
        return self.node is None or self.node.is_leaf

    @property
    def requires_grad(self) -> bool:
        return self.node is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted == self.requires_grad:
            return
        if not self.is_leaf:
            raise RuntimeError("requires_grad can be changed only on a leaf: use detach()")
        if wanted and self.dtype.kind != "f":
            raise TypeError(f"only floats have gradients, not {self.dtype}")
        if self.node:
            del self.node.grad_owner
        self.node, self.grad = Node(self.shape) if wanted else None, None
        if wanted:
            self.role = "parameter"
            self.retain_grad()

    def retain_grad(self) -> None:
        """Have `backward` fill in `grad` here too, as it does on leaves."""
        if self.node is None:
            raise RuntimeError("this tensor has no gradient: nothing it came from requires one")
        self.node.grad_owner = weakref.ref(self)

    def assign(self, values: Any) -> None:
        """Give a leaf new values of the same shape. No gradient flows through this."""
        if not self.is_leaf:
            raise RuntimeError("only a leaf can be assigned to, not the result of a computation")
        self.replace(self.conform(values))

    def replace(self, array: Array, device: str | None = None) -> None:
        """Make `array` this leaf's values. Graphs that used the old ones can no longer be used."""
        self.store(array, device)
        self.probabilities = None
        if self.node is not None:
            self.node.error = (
                "a weight has changed since the forward pass: call backward before the "
                "optimizer's step or `assign`"
            )
            self.node = Node(array.shape)
            self.retain_grad()

    def _become(self, result: "Variable") -> Self:
        """`a += b` computes `a + b`, and then `a` takes the place of that result."""
        if result.shape != self.shape:
            raise ShapeError(f"in place, shape {self.shape} cannot become {result.shape}")
        if self.node and self.is_leaf:
            if grad_mode.enabled:
                raise RuntimeError("change a leaf that requires gradients under md.no_grad()")
            self.assign(result)
            return self
        if self.node and not grad_mode.enabled:  # it stays in its graph, as in PyTorch
            self.store(self.conform(result))
        else:
            if self.node and self.node.grad_owner() is self and result.node:
                del self.node.grad_owner  # a retained gradient follows the tensor
                result.node.grad_owner = weakref.ref(self)
            self.store(result.array)
            self.node = result.node
        self.probabilities = result.probabilities
        return self
