"""Parse and check an optimizer's rule, which may become a kernel that writes to the weights."""

import inspect
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from minidl_kernels import Formula


class Rule(NamedTuple):
    formula: Formula  # always gives a tuple: the weight, and one result for each piece of state
    settings: Mapping[str, inspect.Parameter]

    def with_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        for name in given.keys() - self.settings.keys():
            raise TypeError(f"the rule has no setting {name!r}: it takes {list(self.settings)}")
        defaults = {n: p.default for n, p in self.settings.items() if p.default is not p.empty}
        defaults.pop("lr", None)  # the constructor always takes that
        return defaults | given


def parse_rule(optimizer: Any) -> Rule:
    return _checked(getattr(optimizer, "rule", None), *optimizer.initial_state)


@lru_cache(maxsize=256)  # the same formula each time, so that it is compiled only once
def _checked(rule: Any, *state: str) -> Rule:
    form = f"rule({', '.join(['w', 'grad', *map(str, state)])}, lr, ...)"
    if not inspect.isfunction(rule):  # what a method read from `self` would be compiled in
        raise TypeError(f"an optimizer needs a @staticmethod {form}")
    parameters = list(inspect.signature(rule).parameters.values())
    by_position = all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
    if not by_position or tuple(p.name for p in parameters[2 : 2 + len(state)]) != state:
        raise TypeError(f"to match initial_state, the rule must be {form}, with no * among them")

    def formula(*arguments: Any) -> tuple[Any, ...]:
        results = rule(*arguments)
        results = tuple(results) if isinstance(results, tuple | list) else (results,)
        if len(results) != 1 + len(state) or any(result is None for result in results):
            raise ValueError(f"{form} must return the new {', '.join(['w', *state])}")
        return results

    return Rule(formula, {p.name: p for p in parameters[2 + len(state) :]})
