"""Every rung computes the layer, and only a right answer is timed."""

from importlib.util import find_spec

import numba
import numpy as np
import pytest
from threadpoolctl import threadpool_info

from minidl_kernels import get_backend, threads
from minidl_kernels.lab import ladder, measure, results
from minidl_kernels.lab.problem import PASSES, Convolution, Dense
from minidl_kernels.lab.rung import of_backend
from tests.conftest import require

CPU = get_backend("cpu")
PLAIN = Convolution((3, 9, 10, 17), 19, (3, 3), padding=1)
AWKWARD = Convolution((3, 11, 9, 6), 9, (3, 2), stride=2, padding=2, dilation=2, groups=3)
# Each problem, with the rungs that sit it out.
PROBLEMS = {
    "plain": (PLAIN, []),
    "awkward": (AWKWARD, ["winograd"]),
    "uneven": (
        Convolution((2, 9, 8, 5), 4, (3, 2), (2, 1), ((0, 1), (2, 1)), (1, 2)),
        ["winograd"],
    ),
    "transposed": (
        Convolution((2, 10, 9, 6), 4, (3, 3), 2, 1, 1, 2, transposed=True),
        ["winograd"],
    ),
    "depthwise": (Convolution((2, 7, 6, 19), 19, (3, 3), padding=1, groups=19), []),
    "depthwise-same": (Convolution((2, 8, 8, 5), 5, (3, 3), 2, ((0, 1), (0, 1)), groups=5), []),
    "depthwise-one-pixel": (Convolution((1, 1, 1, 3), 3, (3, 3), padding=1, groups=3), []),
    "depthwise-awkward": (
        Convolution((2, 9, 11, 3), 3, (5, 2), (2, 3), ((4, 1), (3, 5)), (2, 1), groups=3),
        ["numba-3x3"],
    ),
    "dense": (Dense(5, 33, 18), []),
}
every_problem = pytest.mark.parametrize(("problem", "left_out"), PROBLEMS.values(), ids=PROBLEMS)


def measure_rungs(problem, rungs, which="forward"):
    return {result.rung: result for result in measure.measure_rungs(problem, which, rungs, CPU, 0)}


@pytest.mark.parametrize("which", PASSES)
@every_problem
def test_every_rung_matches_the_reference(torch, problem, left_out, which):
    rungs = ladder.usual_rungs(CPU, problem.kind)
    rungs = {n: rungs[n] for n in rungs if which == "forward" or n not in ladder.FORWARD_ONLY}
    rungs.pop("onnxruntime", None)
    found = measure_rungs(problem, rungs, which)
    expected = {name: "unsupported" if name in left_out else "ok" for name in rungs}
    assert {name: result.status for name, result in found.items()} == expected
    assert {"naive", "cpu", "torch"} < set(found)
    assert 0 < found["naive"].error < 1e-5


@every_problem
def test_onnx_runtime_matches_the_reference(onnx, problem, left_out):
    require(find_spec("onnxruntime"), "ONNX Runtime")
    rungs = {"onnxruntime": ladder.rungs(CPU, problem.kind)["onnxruntime"]}
    (result,) = measure_rungs(problem, rungs).values()
    assert (result.status, result.note) == ("ok", "")


def test_a_rung_runs_on_minidls_threads_in_every_library(monkeypatch):
    seen = []

    def counts():
        return [numba.get_num_threads(), *(pool["num_threads"] for pool in threadpool_info())]

    def spy(problem, arrays):
        return {"forward": lambda: seen.extend(counts()) or arrays.x @ arrays.w}

    before = counts()
    monkeypatch.setattr(threads, "_chosen", 1)
    assert measure_rungs(Dense(2, 3, 4), {"spy": spy})["spy"].status == "ok"
    assert set(seen) == {1}
    assert counts() == before


def test_totals_count_repeats_and_need_every_layer():
    def row(problem, layers, rung, seconds):
        status = "ok" if seconds else "unsupported"
        timing = {"status": status, "median_seconds": seconds, "flops": 10}
        return {"problem": problem, "layers": layers, "rung": rung} | timing

    rows = [row("a", ["1", "2"], "all", 3), row("b", ["3"], "all", 1)]
    rows += [row("a", ["1", "2"], "some", 2), row("b", ["3"], "some", None)]
    assert results.totals(rows, {}) == {"all": (7, 30)}
    assert results.totals(rows, {"problem": "a"}) == {"all": (6, 20), "some": (4, 20)}


def test_costs_are_those_of_a_direct_convolution():
    assert AWKWARD.y_shape == (3, 6, 6, 9)
    assert AWKWARD.flops == 2 * (3 * 6 * 6 * 9) * (3 * 2 * 2)
    assert AWKWARD.bytes == 4 * sum(array.size for array in AWKWARD.random_arrays())
    assert (Dense(2, 3, 5).flops, Dense(2, 3, 5).bytes) == (60, 4 * (6 + 15 + 10))


def test_scratch_is_the_im2col_matrix_and_not_the_result():
    problem = Convolution((2, 34, 34, 16), 64, (3, 3))
    rungs = {name: ladder.rungs(CPU)[name] for name in ("naive", "numba-im2col")}
    found, matrix = measure_rungs(problem, rungs), 4 * (2 * 32 * 32) * (9 * 16)
    assert found["naive"].scratch_bytes < 0.05 * matrix
    assert matrix <= found["numba-im2col"].scratch_bytes < 2 * matrix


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
        y = of_backend("reference", problem, arrays)["forward"]()
        arrays.x[...] = 0
        return {"forward": lambda: spoil(y)}

    found = measure_rungs(PLAIN, {"bad": bad, "good": ladder.rungs(CPU)["numpy-im2col"]})
    assert (found["bad"].status, found["bad"].gflops) == (status, None)
    assert note in found["bad"].note
    assert found["good"].status == "ok"
