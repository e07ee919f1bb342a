"""The drawing of a tensor's graph."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minidl as md
from minidl import explain
from tests.explain.networks import by_hand, picture


def test_boxes_hold_values_and_gradients_and_backward_still_works():
    a, b = md.Tensor(2.0, requires_grad=True), md.Tensor(-3.0, requires_grad=True)
    loss = (a * b + a) * 5
    boxes = explain.graph(loss, {"a": a, "loss": loss}).boxes
    assert [(box.name, box.value, box.grad, box.inputs) for box in boxes] == [
        ("a", 2, -10, []),
        ("leaf", -3, 10, []),
        ("multiply", -6, 5, [0, 1]),
        ("add", -4, 5, [2, 0]),
        ("constant", 5, None, []),
        ("loss = multiply", -20, 1, [3, 4]),
    ]
    assert a.grad is None
    loss.backward()
    assert a.grad.item() == -10


def test_ops_that_would_be_fused_are_drawn_one_by_one(device):
    x = md.Tensor(picture(1, 5, 5, 1), device=device)
    w = md.Tensor(np.ones((2, 2, 1, 1)), requires_grad=True, device=device)
    loss = md.max_pool2d(md.relu(md.conv2d(x, w)), 2).sum()
    boxes = explain.graph(loss).boxes
    assert [box.name for box in boxes] == ["leaf", "conv2d", "relu", "max_pool2d", "sum"]
    assert_allclose(boxes[1].value, md.conv2d(x, w), rtol=1e-5)
    assert np.count_nonzero(boxes[1].grad) == 4
    loss.backward()
    assert_allclose(boxes[0].grad, w.grad, rtol=1e-5)


def test_a_models_graph_is_drawn_with_names_and_shapes_and_no_overlap():
    model = by_hand()
    with md.use_backend("reference"):
        figure = explain.graph(md.cross_entropy(model(picture(1, 12, 14, 3)), [1]), model).plot()
    figure.draw_without_rendering()
    texts = [text for text in figure.axes[0].texts if text.get_text()]
    assert "first.weight (3, 3, 3, 4)" in [text.get_text() for text in texts]
    frames = [text.get_bbox_patch().get_window_extent() for text in texts]
    assert all(frame.count_overlaps(frames) == 1 for frame in frames)


def test_a_tensor_without_a_graph_is_refused():
    with pytest.raises(ValueError, match="requires_grad"):
        explain.graph(md.Tensor(1.0) * 2)
    loss = md.Tensor(1.0, requires_grad=True) * 2
    loss.backward()
    with pytest.raises(RuntimeError, match="already freed"):
        explain.graph(loss)
