"""Go back from probabilities to their logits: the log of a rounded probability is unstable."""

import copy

import numpy as np

from minidl.autograd import Node, Op
from minidl.probabilities import function_behind
from minidl.tensor import Tensor, adopt, apply


class OnLogits(Op):
    """A loss. If `watched`, `backward` also gives the gradient of the probabilities, last."""

    watched = False


def behind(scores: Tensor, function: str) -> Tensor:
    """The input of the `function` that gave `scores`; or `scores`, if they are logits already."""
    source, trail = function_behind(scores, function), scores.probabilities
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
    logits, steps = trail.logits, trail.steps
    if (
        logits is None
        or (scores.requires_grad and not logits.requires_grad)
        or (function == "softmax" and not _keeps_rows(logits, steps))
    ):
        raise ValueError(
            f"these scores were changed after {function}, so their logits are lost: "
            f"pass the logits, or the output of {function} as it is"
        )
    return _replay(steps, logits if scores.requires_grad else logits.detach())


def _given_as_chances(scores: Tensor, function: str) -> bool:
    """An array with too many values in 0..1 for them to be logits."""
    if (function, scores.role, scores.device) != ("sigmoid", "constant", "cpu") or scores.size < 8:
        return False
    values = scores.numpy()
    return bool(values.min() >= 0 and values.max() <= 1 and (values % 1).any())


def _replay(steps: tuple[Op, ...], x: Tensor) -> Tensor:
    for step in steps:
        x = apply(copy.copy(step), x)
    return x


def _keeps_rows(logits: Tensor, steps: tuple[Op, ...]) -> bool:
    """Whether each row after the steps holds all of one row from before them."""
    if not steps:
        return True
    classes = logits.shape[-1]
    numbered = adopt(np.arange(logits.size).reshape(logits.shape))
    places = _replay(tuple(s for s in steps if s.name != "Move"), numbered).numpy()
    if places.shape[-1:] != (classes,):
        return False
    whole_rows = places[..., :1] // classes * classes + np.arange(classes)
    return bool((np.sort(places) == whole_rows).all())


def apply_loss(op: OnLogits, scores: Tensor, logits: Tensor, labels: object) -> Tensor:
    loss = apply(op, logits, labels)
    if loss.node and scores.node and scores.probabilities and logits is not scores:
        passed = [scores.node]
        for _ in scores.probabilities.steps:
            passed += filter(None, passed[-1].inputs)
        loss.node = Bypass(loss.node, passed[::-1])
    return loss


class Bypass(Node):
    """A loss that went round the probabilities, which may still be asked for their gradient.

    They get it through a dead-end copy of their nodes, so that it never reaches the logits twice.
    """

    def __init__(self, plain: Node, passed: list[Node]) -> None:
        super().__init__(plain.shape, plain.dtype, plain.op, plain.inputs)
        self.value, self.passed = plain.value, passed

    def prepare(self) -> None:
        passed, self.passed = self.passed, []
        if isinstance(self.op, OnLogits) and any(node.owner() is not None for node in passed):
            last: list[Node] = []
            for node in passed:
                last = [Node(node.shape, node.dtype, node.op if last else None, last)]
                last[0].time, last[0].owner = node.time, node.owner
            self.op.watched, self.inputs = True, [*self.inputs, *last]
