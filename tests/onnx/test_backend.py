"""ONNX's own node tests, through `minidl.onnx.backend`."""

import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import minidl as md

DOCS = Path(__file__).parents[2] / "docs" / "onnx.md"
# All that may be refused, in the words of the error.
REFUSALS = (
    "3-D windows",
    "dilated pooling",
    "further outputs",
    "training_mode",
    "tf_crop_and_resize",
    "select_last_index",
    "values that depend on the input",
    "no values",
    "opset",
)


@pytest.fixture(scope="module")
def backend(onnx):
    from minidl.onnx import backend

    return backend


@pytest.fixture(scope="module")
def cases(onnx):
    """Those with one node, of an op that minidl has, and with float32 as their only floats."""
    from onnx.backend.test.loader import load_model_tests

    from minidl.onnx.handlers import HANDLERS

    def is_covered(case):
        graph = case.model.graph
        types = {end.type.tensor_type.elem_type for end in [*graph.input, *graph.output]}
        one_of_ours = len(graph.node) == 1 and graph.node[0].op_type in HANDLERS
        return one_of_ours and 1 in types and types <= {1, 6, 7, 9}

    with warnings.catch_warnings(action="ignore"):
        return [*filter(is_covered, load_model_tests(kind="node"))]


def outcome(backend, onnx, case):
    from minidl.onnx.program import UnsupportedError

    inputs, expected = (
        [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in side]
        for side in case.data_sets[0]
    )
    try:
        outputs = backend.run_model(case.model, inputs)
    except UnsupportedError as error:
        return next((words for words in REFUSALS if words in str(error)), f"wrong: {error}")
    except ValueError as error:
        return f"wrong: {error}"
    for ours, theirs in zip(outputs, expected, strict=True):
        alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if not (alike and np.allclose(ours, theirs, case.rtol, 1e-6, equal_nan=True)):
            return f"wrong: {ours!r:.200} for {theirs!r:.200}"
    return "passed"


@md.use_backend("reference")
def test_every_node_test_passes_or_is_refused_by_name(backend, onnx, cases):
    outcomes = {case.name: outcome(backend, onnx, case) for case in cases}
    assert not {name: text for name, text in outcomes.items() if text.startswith("wrong")}
    counts = Counter(outcomes.values())
    stated = re.search(r"`onnx` (\S+) has (\d+) .*?(\d+) pass", DOCS.read_text("utf-8"), re.DOTALL)
    assert counts["passed"] >= int(stated[3]), counts
    if onnx.__version__ == stated[1]:  # another release has other cases
        assert (len(cases), counts["passed"]) == (int(stated[2]), int(stated[3])), counts


def test_the_docs_list_every_op(onnx):
    from minidl.onnx.handlers import HANDLERS

    table = DOCS.read_text("utf-8").split("### Ops")[1].split("\n#")[0]
    listed = {word for word in re.findall(r"\w+", table) if onnx.defs.has(word)}
    assert listed == set(filter(onnx.defs.has, HANDLERS))


def test_one_node_runs_by_itself(backend, onnx):
    node = onnx.helper.make_node("Sub", ["a", "b"], ["c"])
    a, b = np.float32([[3, 5]]), np.float32([[1], [2]])
    assert backend.run_node(node, [a, b])["c"].tolist() == [[2, 4], [1, 3]]
    assert not backend.supports_device("CUDA")
