"""Remember which tensors are probabilities, so that nothing takes them for logits."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl import replays
from minidl.autograd import Op
from minidl.operators import Divide, Multiply


class Probabilities(NamedTuple):
    """The trail from a softmax's or sigmoid's output back to its input, for a loss to follow."""

    function: str
    logits: Any = None  # a tensor; None once arithmetic has broken the link
    steps: tuple[Op, ...] = ()  # the rearrangements since
    factors: tuple[Any, ...] = ()  # other tensors that have been mixed in
    shared: bool = True  # whether each factor was broadcast over a softmax, and so only weighs it


def follow(op: Op, operands: Sequence[Any], result: Any) -> Probabilities | None:
    """The trail of an op's result, unless that is plainly something other than probabilities."""
    sources = [x for x in operands if getattr(x, "probabilities", None)]
    if not sources:
        return None
    if op.rearranges:
        trail: Probabilities = sources[0].probabilities
        return trail._replace(steps=(*trail.steps, copy.copy(op)))
    others: list[Any] = [x for x in operands if getattr(x, "probabilities", True) is None]
    if not isinstance(op, Multiply | Divide) and any(x.role == "result" for x in others):
        return None  # as in a residual sum
    softmaxes = [x for x in sources if x.probabilities.function == "softmax"]
    if softmaxes and others and softmaxes[0].shape != result.shape:
        return None  # attention: the softmax weighs something larger than itself
    shared = all(x.probabilities.shared for x in sources)
    shared &= all(softmaxes and x.shape != result.shape for x in others)
    # Only the latest few, or a deep gated network would keep all its activations alive.
    factors = [*(factor for x in sources for factor in x.probabilities.factors), *others][-4:]
    return Probabilities("softmax" if softmaxes else "sigmoid", None, (), tuple(factors), shared)


def function_behind(scores: Any, wanted: str | None = None) -> str | None:
    """Which of softmax and sigmoid these are the probabilities of; None for logits.

    Where a loss has `wanted` the other function, only a mask of 0s and 1s leaves no doubt.
    """
    trail: Probabilities | None = scores.probabilities
    if trail is None:
        return "softmax" if wanted != "sigmoid" and _rows_sum_to_one(scores) else None
    expected = wanted in (None, trail.function)
    if not trail.factors or (expected and trail.shared):
        return trail.function
    if isinstance(replays.current(), replays.Recorder):
        return None  # a recording cannot read values, and the loss accepted them in the rehearsal
    masked = all(_is_mask(factor, soft=expected) for factor in trail.factors)
    return trail.function if masked or (expected and _is_blend(trail.factors)) else None


def _is_mask(factor: Any, soft: bool) -> bool:
    """What tells `sigmoid(s) * mask` from `logits * sigmoid(gate)`, and from a weighted sigmoid."""
    if factor.role == "parameter":
        return False
    values = factor.numpy()
    if soft and factor.role != "result":  # computed logits may lie in 0..1 by chance
        return bool(((values >= 0) & (values <= 1)).all())
    return bool(values.any() and ((values == 0) | (values == 1)).all())


def _is_blend(factors: Sequence[Any]) -> bool:
    """As in `a * sigmoid(s) + (1 - a) * sigmoid(t)`."""
    shares = [x.item() for x in factors if x.size == 1]
    return len(shares) == len(factors) > 1 and abs(sum(shares) - 1) < 1e-6


def _rows_sum_to_one(scores: Any) -> bool:
    """A softmax that was written by hand, or came in an array. A GPU is not made to wait."""
    if scores.device != "cpu" or scores.ndim < 2 or scores.shape[-1] < 2 or not scores.size:
        return False
    if scores.requires_grad and scores.size == 2:
        return False  # in a long training, two logits would sum to 1 by chance
    values = scores.array
    if not abs(values[(0,) * (values.ndim - 1)].sum() - 1) < 1e-6:
        return False
    fractions = (values >= 0).all() and ((values > 0) & (values < 1)).any()
    return bool(fractions and np.allclose(values.sum(-1), 1, rtol=0, atol=1e-5))
