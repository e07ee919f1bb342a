"""The complementary error function, which GELU needs and NumPy lacks. Formulas may use it."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from minidl_kernels.interface import Formula
from minidl_kernels.tracing import Symbol

# By the bits of a float: the x past which erfc(x) is lost in rounding, and the degree needed.
FITS = {32: (4.0, 7), 64: (6.0, 17)}


def erfc(x: Any) -> Any:
    """1 - erf(x)"""
    return x.record("erfc", [x]) if isinstance(x, Symbol) else erfc_formula(8 * x.itemsize)(x)


@cache
def erfc_formula(bits: int) -> Formula:
    """erfc(x) / exp(-x**2) is so smooth in t = 1 / (2 + x) that a short polynomial fits it."""

    def smooth(t: float) -> float:
        x = 1 / t - 2
        return math.erfc(x) * math.exp(x * x)

    largest, degree = FITS[bits]
    fit = np.polynomial.Chebyshev.interpolate(
        np.vectorize(smooth), degree, (1 / (2 + largest), 0.5)
    )
    coefficients = np.polynomial.chebyshev.cheb2poly(fit.coef).tolist()
    offset, scale = map(float, fit.mapparms())

    def formula(x: Any) -> Any:
        tail = np.exp(-(x * x)) * polynomial(offset + scale / (2 + abs(x)), coefficients)
        return np.where(x < 0, 2 - tail, tail)

    return formula


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """In pairs (Estrin's scheme), so that few steps wait for each other."""
    terms: list[Any] = list(coefficients)
    while len(terms) > 1:
        pairs = [low + high * x for low, high in zip(terms[::2], terms[1::2])]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]
