"""Keep the last good weights, so that a run that diverges does not ruin the model."""

from functools import cached_property

import numpy as np

from minidl.nn import Module
from minidl.optim import Optimizer
from minidl_kernels import Array

HUGE = 1e30  # float32 ends at 3e38, so the next product would overflow


class Snapshot:
    """A model's values as of now. On the CPU, each is copied only when training next changes it."""

    def __init__(self, model: Module, optimizer: Optimizer) -> None:
        self.optimizer, self.tensors = optimizer, model.state()
        own = set(map(id, self.tensors.values()))
        others = [weight for weight in optimizer.params if id(weight) not in own]  # a loss's, say
        self.tensors |= {f"the optimizer's extra weight {n}": w for n, w in enumerate(others, 1)}
        self.values = {name: tensor.numpy() for name, tensor in self.tensors.items()}

    @cached_property
    def sizes(self) -> dict[str, float]:
        """The largest magnitude in each tensor, which is NaN if any of its values is."""
        return {name: _largest(values) for name, values in self.values.items()}

    def overflowed_since(self, earlier: "Snapshot") -> list[str]:
        """A constant, such as a mask, may have been infinite all along."""
        bad = (name for name, size in self.sizes.items() if not size < HUGE)
        return [name for name in bad if earlier.sizes.get(name, 0) < HUGE]

    def restore(self) -> None:
        for name, tensor in self.tensors.items():
            tensor.assign(self.values[name])
        self.optimizer.reset()  # its averages have seen the bad gradients


def _largest(values: Array) -> float:
    return float(np.maximum(values.max(initial=0), -float(values.min(initial=0))))
