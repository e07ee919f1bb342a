"""Write traced formulas as CUDA functions."""

import math

from minidl_kernels.interface import Formula
from minidl_kernels.tracing import trace

# Every value is a Real, so a comparison gives 0 or 1.
EXPRESSIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "rounded_multiply": "{0} * {1} + (Real)0",  # no later sum can then be fused with it
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",  # NaN wins, as in NumPy and unlike fmax
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "where": "{0} != 0 ? {1} : {2}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "bitwise_and": "{0} != 0 && {1} != 0",
    "bitwise_or": "{0} != 0 || {1} != 0",
    "invert": "{0} == 0",
    "absolute": "fabs({0})",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    "sqrt": "sqrt({0})",
    "exp": "exp({0})",
    "log": "log({0})",
    "tanh": "tanh({0})",
    "erfc": "erfc({0})",
}


def function(name: str, formula: Formula, arguments: int) -> str:
    """A device function that returns the formula's results in an array called `values`."""
    program = trace(formula, arguments)
    parameters = ", ".join(f"Real x{i}" for i in range(arguments))
    results = ", ".join(f"v{i}" for i in program.results)
    return "\n".join(
        [
            f"struct {name}_results {{ Real values[{len(program.results)}]; }};",
            f"DEVICE {name}_results {name}({parameters}) {{",
            *(f"    Real v{i} = {_expression(*step)};" for i, step in enumerate(program.steps)),
            f"    return {{{{{results}}}}};",
            "}\n",
        ]
    )


def _expression(name: str, *operands: float) -> str:
    if name == "input":
        return f"x{operands[0]}"
    if name != "constant":
        return EXPRESSIONS[name].format(*(f"v{i}" for i in operands))
    if math.isfinite(operands[0]):
        return f"(Real){operands[0]!r}"
    return "NOT_A_NUMBER" if math.isnan(operands[0]) else "INF" if operands[0] > 0 else "-INF"
