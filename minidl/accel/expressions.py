"""Several elementwise ops as one formula, and its gradients as another.

Such an op computes only through `backend.map`. So with a back end that just calls the formula, its
own `forward` and `backward` work on symbols too, and no gradient is written a second time.
"""

from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any

from minidl.core import arithmetic, selection
from minidl.core.graph import Op
from minidl.ops.activations import Activate, Activation
from minidl.ops.batch_norm import input_grad, normalized, summands
from minidl_kernels import Formula
from minidl_kernels.tracing import rounded, trace

# Each of these has no state but its type, or else its activation.
ELEMENTWISE: set[type[Op]] = {
    *(arithmetic.Add, arithmetic.Subtract, arithmetic.Multiply, arithmetic.Divide),
    *(arithmetic.Square, arithmetic.Sqrt, arithmetic.Exp, arithmetic.Log, arithmetic.Abs),
    *(selection.Maximum, selection.Minimum, selection.Clip, Activate),
}

# An op's type or activation, and its inputs: a leaf's number, or -1 - n for the result of step n.
Step = tuple[type, tuple[int, ...]]

_SYMBOLIC: Any = SimpleNamespace(map=lambda formula, *operands: rounded(formula(*operands)))


class Normalize(Op):
    """Batch normalisation with given statistics, where no gradient is wanted."""

    def forward(self, *operands: Any) -> Any:
        return normalized(*operands)


class Expression:
    """The last step gives its result. Where it follows another op, that op's result is leaf 0."""

    def __init__(self, steps: tuple[Step, ...], needs_grad: tuple[bool, ...]) -> None:
        self.steps, self.needs_grad = steps, needs_grad
        self.forward: Formula = lambda *leaves: self._run(leaves)[0]
        self.as_term: Formula = lambda *leaves: [self.forward(*leaves)]  # for `channel_sums`
        self._summing: dict[tuple[int, ...], tuple[Formula, list[int]]] = {}

    def _run(self, leaves: tuple[Any, ...]) -> tuple[Any, list[Op]]:
        # Padded, so that a step's result has the index that refers to it.
        room = [None] * len(self.steps)
        values, needs = [*leaves, *room], [*self.needs_grad, *room]
        ops: list[Any] = []
        for n, (kind, inputs) in enumerate(self.steps):
            op: Any = Activate(kind) if issubclass(kind, Activation) else kind()
            ops.append(op)
            op.backend, op.needs_grad = _SYMBOLIC, [needs[i] for i in inputs]
            values[-1 - n] = op.forward(*[values[i] for i in inputs])
            needs[-1 - n] = any(op.needs_grad)
        return values[-len(ops)], ops

    def leaf_grads(self, grad: Any, *leaves: Any) -> dict[int, Any]:
        """The forward pass is done again, which is quicker than reading what it stored."""
        ops, grads = self._run(leaves)[1], {-len(self.steps): grad}
        for n in reversed(range(len(ops))):
            input_grads = ops[n].backward(grads.pop(-1 - n)) if -1 - n in grads else ()
            for i, needed, value in zip(self.steps[n][1], ops[n].needs_grad, input_grads):
                if needed:
                    grads[i] = grads[i] + value if i in grads else value
        return grads

    @cached_property
    def results(self) -> list[int | None]:
        """Each leaf's gradient as one of (grad, *backward(...)): a sum's two inputs share one."""
        leaves = [i for i, needed in enumerate(self.needs_grad) if needed]
        arguments = 1 + len(self.needs_grad)
        steps = trace(lambda *x: [self.leaf_grads(*x)[i] for i in leaves], arguments).results
        distinct = [*dict.fromkeys((0, *steps))]  # step 0 is `grad` itself
        numbers = dict(zip(leaves, map(distinct.index, steps)))
        return [numbers.get(i) for i in range(len(self.needs_grad))]

    @cached_property
    def backward(self) -> Formula:
        """The leaves' distinct gradients."""
        leaves = [self.results.index(n) for n in sorted(set(filter(None, self.results)))]
        return lambda *operands: [*map(self.leaf_grads(*operands).get, leaves)]

    def backward_and_sums(self, summed: tuple[int, ...]) -> tuple[Formula, list[int]]:
        """For `map_and_sum`: the `results` to store, then those of the leaves `summed`."""
        if summed not in self._summing:
            stored = sorted({n for i, n in enumerate(self.results) if n and i not in summed})
            wanted = [*stored, *[self.results[i] or 0 for i in summed]]

            def formula(grad: Any, *leaves: Any) -> list[Any]:
                grads = [grad, *self.backward(grad, *leaves)]
                return [grads[n] for n in wanted]

            self._summing[summed] = formula, stored
        return self._summing[summed]

    @cached_property
    def after_batch_norm(self) -> tuple[Formula, Formula, Formula]:
        """Its three formulas, which here take the other leaves after its own four operands."""

        def leaves(x: Any, mean: Any, scale: Any, bias: Any, *others: Any) -> tuple[Any, ...]:
            return normalized(x, mean, scale, bias), *others

        def grads_and_summands(grad: Any, *operands: Any) -> list[Any]:
            grads = [grad, *self.backward(grad, *leaves(*operands))]
            stored = grads[1:] if any(self.results[1:]) else []
            return [*stored, *summands(grads[self.results[0] or 0], *operands[:4])]

        def x_grad(grad: Any, *operands: Any) -> Any:
            first = self.leaf_grads(grad, *leaves(*operands[:-2]))[0]
            return input_grad(first, *operands[:4], *operands[-2:])

        return lambda *operands: self.forward(*leaves(*operands)), grads_and_summands, x_grad


expression = lru_cache(maxsize=1024)(Expression)  # its formulas are then compiled only once
