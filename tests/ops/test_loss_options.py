"""Weights, smoothing, ignored labels and reductions, in every combination, beside PyTorch."""

from itertools import product

import numpy as np
import pytest

import minidl as md
from tests.arrays import assert_close, leaf, normal

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WEIGHT = np.array([0.5, 2, 0, 3])
REDUCTIONS = "mean", "sum", "none"


def compare(torch, device, logits, ours, theirs):
    x, twin = leaf(logits, device), torch.tensor(logits, requires_grad=True)
    loss, expected = ours(x), theirs(twin)
    assert loss.dtype == "float32"
    assert_close(loss, expected.detach().numpy())
    grad = np.asarray(1000 + 300 * normal(*loss.shape))
    loss.backward(grad)
    expected.backward(torch.tensor(grad))
    assert_close(x.grad, twin.grad.numpy())


def compare_cross_entropy(torch, device, logits, labels, last=lambda x: x, **options):
    def theirs(x):
        given = {name: value for name, value in options.items() if value is not None}
        given |= {"weight": torch.tensor(given["weight"])} if "weight" in given else {}
        targets = torch.tensor(labels.tolist(), dtype=None if labels.dtype.kind != "f" else x.dtype)
        targets = targets.movedim(-1, 1) if labels.shape == logits.shape else targets
        return torch.nn.functional.cross_entropy(x.movedim(-1, 1), targets, **given)

    compare(torch, device, logits, lambda x: md.cross_entropy(last(x), labels, **options), theirs)


def masks(shape, ignore_index, classes=4):
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=shape)
    return (
        labels if ignore_index is None else np.where(rng.random(shape) < 0.3, ignore_index, labels)
    )


@pytest.mark.parametrize("ignore_index", [None, 255, 1, -100, "soft labels"])
def test_cross_entropy_matches_pytorch(device, torch, ignore_index):
    logits = normal(3, 2, 5, 4) * 3
    if ignore_index == "soft labels":
        labels, ignore_index = np.random.default_rng(0).dirichlet(np.ones(4), (3, 2, 5)), None
    else:
        labels = masks((3, 2, 5), ignore_index)
    for weight, smoothing, reduction in product([None, WEIGHT], [0, 0.2, 1], REDUCTIONS):
        options = {"weight": weight, "label_smoothing": smoothing, "reduction": reduction}
        last = md.softmax if smoothing else lambda x: x
        compare_cross_entropy(
            torch, device, logits, labels, last, ignore_index=ignore_index, **options
        )


def test_a_loss_for_each_of_many_pixels(device, torch):
    """Enough of them for the compiled kernels."""
    logits, labels = normal(2, 65, 65, 4) * 3, masks((2, 65, 65), 255).astype(np.uint8)
    options = {"weight": WEIGHT, "label_smoothing": 0.1, "ignore_index": 255}
    compare_cross_entropy(torch, device, logits, labels, **options)
    compare_binary(torch, device, logits * 9, masks(logits.shape, 255, 2), WEIGHT, 255, "mean")


def compare_binary(torch, device, logits, labels, pos_weight, ignore_index, reduction):
    def theirs(x):
        kept = torch.tensor(labels != ignore_index)
        each = torch.nn.functional.binary_cross_entropy_with_logits(
            x,
            torch.tensor(labels, dtype=x.dtype) * kept,
            kept.double(),
            pos_weight=None if pos_weight is None else torch.tensor(pos_weight),
            reduction="none",
        )
        return {"mean": each[kept].mean(), "sum": each.sum(), "none": each}[reduction]

    options = {"pos_weight": pos_weight, "ignore_index": ignore_index, "reduction": reduction}
    compare(torch, device, logits, lambda x: md.binary_cross_entropy(x, labels, **options), theirs)


@pytest.mark.parametrize("ignore_index", [None, 255])
def test_binary_cross_entropy_matches_pytorch(device, torch, ignore_index):
    labels = masks((3, 5, 4), ignore_index, 2) * 1.0
    labels[0] = 0.3
    for pos_weight, reduction in product(
        [None, 2.5, WEIGHT, [[1.0], [2], [3], [4], [5]]], REDUCTIONS
    ):
        logits = normal(3, 5, 4) * 9
        compare_binary(torch, device, logits, labels, pos_weight, ignore_index, reduction)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_finite_differences_of_scores_and_soft_labels(device, reduction):
    def several(x, t):
        options = {"weight": WEIGHT, "label_smoothing": 0.1, "reduction": reduction}
        return md.cross_entropy(x, md.softmax(t), **options)

    def binary(x, t):
        return md.binary_cross_entropy(x, md.sigmoid(t), pos_weight=WEIGHT, reduction=reduction)

    for loss in several, binary:
        assert md.gradcheck(loss, leaf(normal(3, 4), device), leaf(normal(3, 4, seed=1), device))


def test_probabilities_retain_the_gradient_of_the_weighted_loss(device):
    p = md.softmax(leaf(normal(3, 4), device))
    p.retain_grad()
    md.cross_entropy(p, [1, 9, 3], weight=WEIGHT, ignore_index=9).backward()
    shares = np.array([[0, 2, 0, 0], [0, 0, 0, 0], [0, 0, 0, 3]]) / 5
    assert_close(p.grad, -shares / p.numpy())
    p = md.sigmoid(leaf(normal(3), device))
    p.retain_grad()
    md.binary_cross_entropy(p, [1, 9, 0], pos_weight=4, ignore_index=9).backward()
    assert_close(p.grad, np.array([-4 / p.numpy()[0], 0, 1 / (1 - p.numpy()[2])]) / 2)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: md.cross_entropy(x, [7, 7], ignore_index=7),
        lambda x: md.cross_entropy(x, [7, 7], ignore_index=7, weight=WEIGHT, label_smoothing=0.1),
        lambda x: md.cross_entropy(x, [2, 2], weight=WEIGHT),
        lambda x: md.binary_cross_entropy(x, np.full((2, 4), 7), ignore_index=7),
    ],
)
def test_with_nothing_to_count_the_loss_and_its_gradient_are_0(device, loss):
    x = leaf(normal(2, 4), device)
    (result := loss(x)).backward()
    assert result.item() == 0 and not x.grad.numpy().any()


def test_weights_may_be_a_tensor_on_either_side(device):
    x = leaf(normal(3, 4), device)
    expected = md.cross_entropy(x, [0, 1, 3], weight=WEIGHT.tolist()).item()
    for weight in md.Tensor(WEIGHT), md.Tensor(WEIGHT, device=device, dtype="float64"):
        assert md.cross_entropy(x, [0, 1, 3], weight=weight).item() == expected


@pytest.mark.parametrize(
    "loss, labels, options, message",
    [
        (md.cross_entropy, [0, 1], {"weight": [1, 2]}, r"4 classes need a weight of shape \(4,\)"),
        (md.cross_entropy, [0, 1], {"weight": [1, 2, -1, 1]}, "none below 0"),
        (md.cross_entropy, [0, 1], {"weight": [1, 2, np.nan, 1]}, "finite"),
        (md.cross_entropy, [0, 1], {"weight": {0: 1.0}}, "weight must be finite numbers"),
        (md.cross_entropy, [0, 1], {"weight": leaf(WEIGHT)}, "no gradient"),
        (md.cross_entropy, [0, 1], {"label_smoothing": 1.1}, "from 0 to 1"),
        (md.cross_entropy, [0, 1], {"reduction": "avg"}, "reduction must be one of"),
        (md.cross_entropy, [0, 1], {"ignore_index": 0.5}, "whole number"),
        (md.cross_entropy, np.eye(2, 4), {"ignore_index": 0}, "needs class numbers"),
        (md.cross_entropy, [0, 255], {}, "pass ignore_index=255"),
        (md.cross_entropy, [-1, 255], {"ignore_index": 255}, "label -1 is not"),
        (md.binary_cross_entropy, np.eye(2, 4), {"pos_weight": [1, 2]}, "does not fit"),
        (md.binary_cross_entropy, np.eye(2, 4) * 3, {"ignore_index": 2}, "label 3"),
    ],
)
def test_bad_options_are_named(loss, labels, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        loss(normal(2, 4), labels, **options)
