"""Activations, arithmetic and comparisons. The same code serves tensors and constant arrays."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from minidl import nn
from minidl.core.tensor import Tensor
from minidl.onnx.program import UnsupportedError
from minidl.onnx.step import Step, handles
from minidl.onnx.values import Value
from minidl.ops import selection
from minidl.ops.activations import tanh
from minidl.ops.modern_activations import erf

ACTIVATIONS = {"Relu": nn.ReLU, "Sigmoid": nn.Sigmoid, "Tanh": nn.Tanh, "HardSwish": nn.HardSwish}


def _on_either(for_tensors: Callable[..., Any], for_arrays: Any) -> Callable[..., Any]:
    """Constants keep their type, since most of them are the integers of a shape."""
    return lambda *x: (for_tensors if any(isinstance(a, Tensor) for a in x) else for_arrays)(*x)


where = _on_either(selection.where, np.where)
maximum = _on_either(selection.maximum, np.maximum)
minimum = _on_either(selection.minimum, np.minimum)


def _divide(a: Any, b: Any) -> Any:
    if any(getattr(x, "dtype", np.dtype(float)).kind == "f" for x in (a, b)):
        return a / b
    return (a - np.fmod(a, b)) // b  # integers round towards 0


def _power(a: Any, b: Any) -> Any:
    return a**b if isinstance(a, Tensor) or isinstance(b, Tensor) else (a**b).astype(a.dtype)


def _softplus(x: Any) -> Any:
    """log(1 + exp(x)), in a form that cannot overflow."""
    return maximum(x, 0) + np.log(1 + np.exp(-abs(x)))


def _elu(x: Any, alpha: float) -> Any:
    return where(x > 0, x, (np.exp(minimum(x, 0)) - 1) * alpha)


FORMULAS: dict[str, Callable[..., Any]] = {
    "Neg": operator.neg,
    "Abs": abs,
    "Exp": np.exp,
    "Log": np.log,
    "Sqrt": np.sqrt,
    "Erf": erf,
    "Reciprocal": lambda x: 1 / x,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Mish": lambda x: x * tanh(_softplus(x)),
    "IsNaN": lambda x: x != x,
    "Not": operator.invert,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Pow": _power,
    "PRelu": lambda x, slope: where(x > 0, x, x * slope),
    "Sum": lambda *x: reduce(operator.add, x),
    "Mean": lambda *x: reduce(operator.add, x) / len(x),
    "Max": lambda *x: reduce(maximum, x),
    "Min": lambda *x: reduce(minimum, x),
    "Where": where,
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.ne,
}
# Exporters use these for shapes and position encodings.
ON_CONSTANTS = {"Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Sin": np.sin, "Cos": np.cos}


def combine(step: Step, formula: Callable[..., Any], *inputs: Value) -> Value:
    if len(inputs) == 1:
        return inputs[0].holding(formula(inputs[0].data))
    operands, shape, order = step.broadcast(*inputs)
    return Value(formula(*operands), shape, order)


@handles(*FORMULAS)
def formula(step: Step, *inputs: Value) -> Value:
    return combine(step, FORMULAS[step.op], *inputs)


@handles(*ON_CONSTANTS)
def on_constant(step: Step, x: Value) -> Value:
    if not x.is_constant:
        raise UnsupportedError("this on values that depend on the input")
    return x.holding(ON_CONSTANTS[step.op](x.data))


@handles("Mod")
def mod(step: Step, a: Value, b: Value, *, fmod: int = 0) -> Value:
    if not (a.is_constant and b.is_constant):
        raise UnsupportedError("this on values that depend on the input")
    return combine(step, np.fmod if fmod else np.mod, a, b)


def _activate(step: Step, layer: nn.Module, x: Value) -> Value:
    return x.holding(step.layer(layer)(x.data))


@handles(*ACTIVATIONS)
def activation(step: Step, x: Value) -> Value:
    if step.op == "Relu" and x.is_constant:  # which may hold integers
        return x.holding(np.maximum(x.data, 0))
    return _activate(step, ACTIVATIONS[step.op](), x)


@handles("LeakyRelu")
def leaky_relu(step: Step, x: Value, *, alpha: float = 0.01) -> Value:
    return _activate(step, nn.LeakyReLU(alpha), x)


@handles("Swish")
def swish(step: Step, x: Value, *, alpha: float = 1.0) -> Value:
    if alpha == 1:
        return _activate(step, nn.SiLU(), x)
    return x.holding(x.data * nn.Sigmoid()(x.data * alpha))


@handles("Gelu")
def gelu(step: Step, x: Value, *, approximate: str = "none") -> Value:
    if approximate == "none":
        return _activate(step, nn.GELU(), x)
    z = x.data
    return x.holding(z * (tanh(z * (z * z * 0.044715 + 1) * math.sqrt(2 / math.pi)) + 1) * 0.5)


@handles("HardSigmoid")
def hard_sigmoid(step: Step, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5:
        return _activate(step, nn.HardSigmoid(), x)
    return x.holding((x.data * alpha + beta).clip(0, 1))


@handles("Elu")
def elu(_: Step, x: Value, *, alpha: float = 1.0) -> Value:
    return x.holding(_elu(x.data, alpha))


@handles("Selu")
def selu(_: Step, x: Value, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Value:
    return x.holding(_elu(x.data, alpha) * gamma)


@handles("Celu")
def celu(_: Step, x: Value, *, alpha: float = 1.0) -> Value:
    return x.holding(_elu(x.data / alpha, 1.0) * alpha)


@handles("Clip")
def clip(step: Step, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    ends = [end and end.array.item() for end in (low, high)]
    if ends == [0, 6] and not x.is_constant:
        return _activate(step, nn.ReLU6(), x)
    return x.holding(x.data.clip(*ends))
