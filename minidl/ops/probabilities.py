"""Remember which tensors are probabilities, so that nothing takes them for logits."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.core.arithmetic import Divide, Multiply
from minidl.core.graph import Op
from minidl.core.hooks import Run
from minidl.core.selection import Where
from minidl.core.tensor import Tensor, apply
from minidl.ops.activations import Activate, Sigmoid
from minidl.ops.softmax import Softmax
from minidl.runtime.watching import is_dry_run


class Probabilities(NamedTuple):
    """The trail from a softmax's or sigmoid's output back to its input, for a loss to follow."""

    function: str
    logits: Any = None  # a tensor; None once arithmetic has broken the link
    steps: tuple[Op, ...] = ()  # the rearrangements since
    factors: tuple[Any, ...] = ()  # other tensors that have been mixed in
    broadcast: bool = True  # whether each factor was broadcast over a softmax, and only weighs it
    axis: int = -1  # of the logits, along which a softmax was taken

    def detach(self) -> "Probabilities":
        x = self.logits
        return self._replace(logits=None if x is None else Tensor.wrap(x._value, x.device))

    def rearrange(self, x: Tensor) -> Tensor:
        """Move the logits, or anything of their shape, as the probabilities have been moved."""
        for step in self.steps:
            x = apply(copy.copy(step), x)
        return x


def track(run: Run, op: Op, inputs: Sequence[Any]) -> Tensor:
    """For the hook: start a trail at a softmax or sigmoid, and carry it through later ops."""
    result = run(op, inputs)
    if op.rearranges or op.keeps_probabilities:
        for x in inputs:
            if type(x) is not float and x.probabilities:
                result.probabilities = _follow(op, inputs, result)
                break
    elif type(op) is Softmax or (type(op) is Activate and op.activation is Sigmoid):
        (x,) = inputs
        logits = Tensor.wrap(x._value, x.device)  # as of now, whatever is assigned to x later
        logits.node = x.node if result.requires_grad else None
        result.probabilities = Probabilities(op.name.lower(), logits, axis=getattr(op, "axis", -1))
    return result


def _follow(op: Op, operands: Sequence[Any], result: Any) -> Probabilities | None:
    """The trail of an op's result, unless that is plainly something other than probabilities."""
    sources = [x for x in operands if getattr(x, "probabilities", None)]
    if op.rearranges:
        trail: Probabilities = sources[0].probabilities
        return trail._replace(steps=(*trail.steps, copy.copy(op)))
    operands = operands[1:] if isinstance(op, Where) else operands  # its condition is not mixed in
    others: list[Any] = [x for x in operands if getattr(x, "probabilities", True) is None]
    if not isinstance(op, Multiply | Divide) and any(x.role == "result" for x in others):
        return None  # as in a residual sum
    softmaxes = [x for x in sources if x.probabilities.function == "softmax"]
    if softmaxes and others and softmaxes[0].shape != result.shape:
        return None  # attention: the softmax weighs something larger than itself
    broadcast = all(x.probabilities.broadcast for x in sources)
    broadcast &= all(softmaxes and x.shape != result.shape for x in others)
    # Only the latest few, or a deep gated network would keep all its activations alive.
    factors = [*(factor for x in sources for factor in x.probabilities.factors), *others][-4:]
    return Probabilities("softmax" if softmaxes else "sigmoid", None, (), tuple(factors), broadcast)


def final_logits(output: Tensor) -> Tensor:
    """The scores before a final softmax or sigmoid, whose gradient vanishes once it is sure."""
    trail: Probabilities | None = output.probabilities
    return output if trail is None or trail.logits is None else trail.rearrange(trail.logits)


def probability_function(scores: Any, wanted: str | None = None) -> str | None:
    """Which of softmax and sigmoid these are the probabilities of; None for logits.

    Where a loss has `wanted` the other function, only a mask of 0s and 1s leaves no doubt.
    """
    trail: Probabilities | None = scores.probabilities
    if trail is None:
        return "softmax" if wanted != "sigmoid" and _rows_sum_to_one(scores) else None
    expected = wanted in (None, trail.function)
    if not trail.factors or (expected and trail.broadcast):
        return trail.function
    if is_dry_run():
        return None  # no value can be read, and the loss accepted them in the real run before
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
    weights = [x.item() for x in factors if x.size == 1]
    return len(weights) == len(factors) > 1 and abs(sum(weights) - 1) < 1e-6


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
