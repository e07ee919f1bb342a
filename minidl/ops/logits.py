"""Go back from probabilities to their logits: the log of a rounded probability is unstable."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from minidl.core.graph import Node, Op
from minidl.core.tensor import Tensor, apply
from minidl.ops.probabilities import Probabilities, probability_function


class OnLogits(Op):
    """A loss that may have gone round some probabilities, straight to their logits."""

    bypassed: Sequence[Node] = ()  # the probabilities' node, and those of their rearrangements

    def probabilities_need_grad(self) -> bool:
        """Whether one of those has had `retain_grad`. Then `backward` gives their gradient too."""
        return any(node.grad_owner() is not None for node in self.bypassed)


def logits_of(scores: Tensor, function: str) -> Tensor:
    """The input of the `function` that gave `scores`; or `scores`, if they are logits already."""
    trail: Probabilities | None = scores.probabilities
    source = probability_function(scores, function)
    if trail is None and (source or _given_as_chances(scores, function)):
        raise ValueError(
            f"these scores look like probabilities, but md.{function} did not make them: pass "
            f"their logits. If they are logits, pass md.{function}(scores)"
        )
    if trail is None or source is None:
        return scores
    if source != function:
        other = "binary_cross_entropy" if source == "sigmoid" else "cross_entropy"
        raise ValueError(f"these scores come from {source}: use {other}, or end with {function}")
    logits = trail.logits
    if function == "softmax" and logits is not None and not trail.steps and not _keeps_rows(trail):
        raise ValueError(f"this softmax is along axis {trail.axis}, but classes go along the last")
    if (
        logits is None
        or (scores.requires_grad and not logits.requires_grad)
        or (function == "softmax" and not _keeps_rows(trail))
    ):
        raise ValueError(
            f"these scores were changed after {function}, so their logits are lost: "
            f"pass the logits, or the output of {function} as it is"
        )
    return trail.rearrange(logits if scores.requires_grad else logits.detach())


def _given_as_chances(scores: Tensor, function: str) -> bool:
    """An array with too many values in 0..1 for them to be logits."""
    if (function, scores.role, scores.device) != ("sigmoid", "constant", "cpu") or scores.size < 8:
        return False
    values = scores.numpy()
    return bool(values.min() >= 0 and values.max() <= 1 and (values % 1).any())


def _keeps_rows(trail: Probabilities) -> bool:
    """Whether each row after the rearrangements holds all of one row from before them."""
    steps = tuple(step for step in trail.steps if not step.elementwise)
    shape = list(trail.logits.shape)
    if not steps:
        return trail.axis == len(shape) - 1
    classes = shape.pop(trail.axis)
    numbers = np.arange(trail.logits.size).reshape(*shape, classes)
    numbered = Tensor(np.moveaxis(numbers, -1, trail.axis))
    places = trail._replace(steps=steps).rearrange(numbered).numpy()
    if places.shape[-1:] != (classes,):
        return False
    whole_rows = places[..., :1] // classes * classes + np.arange(classes)
    return bool((np.sort(places) == whole_rows).all())


def apply_loss(op: OnLogits, scores: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    """`apply(op, logits, labels)`. If `scores` are probabilities, they can have a gradient too."""
    loss = apply(op, logits, labels)
    if loss.node and scores.node and scores.probabilities and logits is not scores:
        nodes = [scores.node]
        for _ in scores.probabilities.steps:
            nodes += filter(None, nodes[-1].inputs)
        op.bypassed = nodes
        loss.node.inputs = [*loss.node.inputs, _dead_end(nodes)]
    return loss


def _dead_end(nodes: list[Node]) -> Node:
    """A copy of a chain, newest first, that stops before the logits: they have their gradient."""
    last: list[Node] = []
    for node in reversed(nodes):
        last = [Node(node.shape, node.op if last else None, last)]
        last[0].sequence_number = node.sequence_number
        last[0].grad_owner = partial(_current_owner, node)
    return last[0]


def _current_owner(node: Node) -> object:
    return node.grad_owner()
