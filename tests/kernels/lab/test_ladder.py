"""Every rung computes the convolution, and only a right answer is timed."""

import numpy as np
import pytest

from minidl_kernels import get_backend
from minidl_kernels.lab import ladder, measure
from minidl_kernels.lab.problem import Problem

CPU = get_backend("cpu")
PLAIN = Problem((3, 9, 10, 17), 19, (3, 3), padding=1)
AWKWARD = Problem((3, 11, 9, 6), 9, (3, 2), stride=2, padding=2, dilation=2, groups=3)


def measure_rungs(problem, rungs, which="forward"):
    return {result.rung: result for result in measure.measure_rungs(problem, which, rungs, CPU, 0)}


@pytest.mark.parametrize("which", ladder.PASSES)
@pytest.mark.parametrize("problem", [PLAIN, AWKWARD], ids=["plain", "awkward"])
def test_every_rung_matches_the_reference(torch, problem, which):
    results = measure_rungs(problem, ladder.rungs(CPU), which)
    expected = dict.fromkeys(
        ("naive", "numpy-im2col", "numba-im2col", "implicit-im2col", "winograd", "torch"), "ok"
    )
    expected["winograd"] = "ok" if problem is PLAIN else "unsupported"
    assert {name: result.status for name, result in results.items()} == expected
    assert 0 < results["naive"].error < 1e-5


def test_costs_are_those_of_a_direct_convolution():
    assert AWKWARD.y_shape == (3, 6, 6, 9)
    assert AWKWARD.flops == 2 * (3 * 6 * 6 * 9) * (3 * 2 * 2)
    assert AWKWARD.bytes == 4 * sum(array.size for array in AWKWARD.random_arrays())


def test_scratch_is_the_im2col_matrix_and_not_the_result():
    problem = Problem((2, 34, 34, 16), 64, (3, 3))
    rungs = {name: ladder.rungs(CPU)[name] for name in ("naive", "numba-im2col")}
    results, matrix = measure_rungs(problem, rungs), 4 * (2 * 32 * 32) * (9 * 16)
    assert results["naive"].scratch_bytes < 0.05 * matrix
    assert matrix <= results["numba-im2col"].scratch_bytes < 2 * matrix


@pytest.mark.parametrize(
    ("spoil", "status", "note"),
    [
        (lambda y: y * 1.001, "wrong", "relative error 1.0e-03"),
        (lambda y: y * np.nan, "wrong", "relative error nan"),
        (lambda y: y[:1], "wrong", "gave shape (1, 9, 10, 19), not (3, 9, 10, 19)"),
        (lambda y: 1 / 0, "failed", "ZeroDivisionError"),
    ],
)
def test_a_bad_rung_is_not_timed_and_spoils_no_other(spoil, status, note):
    def bad(problem, arrays):
        y = ladder.of_backend("reference", problem, arrays)["forward"]()
        arrays.x[...] = 0
        return {"forward": lambda: spoil(y)}

    results = measure_rungs(PLAIN, {"bad": bad, "good": ladder.rungs(CPU)["numpy-im2col"]})
    assert (results["bad"].status, results["bad"].gflops) == (status, None)
    assert note in results["bad"].note
    assert results["good"].status == "ok"
