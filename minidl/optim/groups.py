"""Parameter groups: some of an optimizer's weights, with settings of their own."""

import copy
import inspect
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from minidl.checks import check_range
from minidl.core.tensor import Tensor

Overrides = dict[str, Any]
Params = Iterable[Tensor] | Iterable[Mapping[str, Any]]
AnyOptimizer = TypeVar("AnyOptimizer", bound=Any)


def read_groups(params: Params, optimizer: Any) -> tuple[list[Tensor], list[Overrides]]:
    """Each weight once, and for each the settings in which its group differs."""
    given: list[Any] = [params] if isinstance(params, Mapping) else list(params)
    groups = given if all(isinstance(item, Mapping) for item in given) else [{"params": given}]
    found: dict[int, tuple[Tensor, Overrides]] = {}
    for group in groups:
        overrides = _overrides(group, optimizer)
        for weight in as_list(group["params"]):
            if found.setdefault(id(weight), (weight, overrides))[1] is not overrides:
                raise ValueError("a weight is in two groups, so its settings are in doubt")
    weights = [weight for weight, _ in found.values()]
    if not weights or not all(map(_is_weight, weights)):
        raise ValueError(
            "an optimizer needs float leaf tensors to train, as model.parameters() gives"
        )
    return weights, [overrides for _, overrides in found.values()]


def overridden(optimizer: AnyOptimizer, overrides: Overrides) -> AnyOptimizer:
    """A copy with a group's settings. The group's `lr` rises and falls with the optimizer's."""
    if not overrides:
        return optimizer
    group = copy.copy(optimizer)
    vars(group).update(overrides)
    if "lr" in overrides:
        group.initial_lr = overrides["lr"]
        group.lr = overrides["lr"] * (optimizer.lr / optimizer.initial_lr)
    return group


def as_list(params: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """Looping over one tensor would give its rows."""
    return [params] if isinstance(params, Tensor) else list(params)


def _overrides(group: Mapping[str, Any], optimizer: Any) -> Overrides:
    if "params" not in group:
        raise ValueError(
            f'a group is a dict such as {{"params": model.parameters(), "lr": 0.1}}, but this has '
            f"{list(group)!r:.60}"
        )
    overrides = {name: value for name, value in group.items() if name != "params"}
    arguments = inspect.signature(type(optimizer)).parameters  # some are not attributes yet
    for name in overrides:
        if name not in arguments and not hasattr(optimizer, name):
            raise TypeError(f"{type(optimizer).__name__} has no setting {name!r} for a group")
    check_range(lr=overrides.get("lr", 0))
    if "lr" in overrides and not optimizer.lr:
        raise ValueError("a group's lr keeps its ratio to the optimizer's, which must be above 0")
    return overrides


def _is_weight(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_leaf and value.dtype.kind == "f"
