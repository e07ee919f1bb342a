import numpy as np
import pytest

import minidl as md
from tests.arrays import assert_close, leaf, normal

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_sigmoid_is_finite_far_from_zero(device):
    x = leaf([-1e4, -100, 100, 1e4], device)
    y = md.sigmoid(x)
    y.sum().backward()
    assert_close(y, [0, 0, 1, 1])
    assert_close(x.grad, [0, 0, 0, 0])


@pytest.mark.parametrize("last", [lambda x: x, md.softmax, md.log_softmax])
def test_cross_entropy_of_huge_logits(device, last):
    x = leaf([[1e4, -1e4], [1e4, -1e4]], device)
    loss = md.cross_entropy(last(x), [0, 1])
    loss.backward()
    assert loss.item() == 1e4
    assert_close(x.grad, [[0, 0], [0.5, -0.5]])


@pytest.mark.parametrize("last", [lambda x: x, md.sigmoid])
def test_binary_cross_entropy_of_huge_logits(device, last):
    x = leaf([[1e4], [-1e4]], device)
    loss = md.binary_cross_entropy(last(x), [1, 1])
    loss.backward()
    assert loss.item() == 5e3
    assert_close(x.grad, [[0], [-0.5]])


def test_a_class_ruled_out_costs_nothing_but_nan_shows(device):
    assert_close(md.cross_entropy(leaf([[0, 0, -np.inf]], device), [0]), np.log(2))
    assert np.isnan(md.cross_entropy(leaf([[0, 0, np.nan]], device), [0]).item())


def test_mse_matches_a_column_with_a_vector(device):
    assert md.mse(leaf([[1], [2]], device), [1, 2]).item() == 0
    with pytest.raises(md.ShapeError):
        md.mse([[1], [2]], [[1, 2]])


def test_softmax_is_not_applied_twice(device):
    confident = md.softmax(md.Tensor(30 * np.eye(10)[[3]], device=device))
    assert md.cross_entropy(confident, [3]).item() < 1e-6


@pytest.mark.parametrize(
    "labels", [[2, 0], [[2], [0]], [2.0, 0.0], np.eye(3)[[2, 0]], md.Tensor(np.uint8([2, 0]))]
)
def test_every_way_to_write_labels_gives_one_loss(device, labels):
    p = np.array([[0.2, 0.3, 0.5], [0.25, 0.25, 0.5]])
    assert_close(md.cross_entropy(leaf(np.log(p), device), labels), -np.log([0.5, 0.25]).mean())


@pytest.mark.parametrize("label", [5, -1, 1.5, np.nan])
def test_a_label_outside_the_classes_is_named(label):
    with pytest.raises(ValueError, match=f"label {label} is not one of the 5 classes"):
        md.cross_entropy(normal(2, 5), [0, label])


@pytest.mark.parametrize(
    "loss, scores, labels, message",
    [
        (md.cross_entropy, normal(2, 2), [[1, 0], [1, 1]], "row 1"),
        (md.cross_entropy, normal(2, 1), [0, 0], "use binary_cross_entropy"),
        (md.cross_entropy, normal(2, 5), [0, 1, 2], r"\(2, 5\).*\(3,\)"),
        (md.cross_entropy, normal(0, 5), [], "empty batch"),
        (md.binary_cross_entropy, normal(2), [0, 2], "label 2"),
        (md.binary_cross_entropy, normal(2, 2), [0, 1], r"\(2, 2\).*\(2,\)"),
    ],
)
def test_errors_name_the_cause(loss, scores, labels, message):
    with pytest.raises(ValueError, match=message):
        loss(scores, labels)


REARRANGEMENTS = [
    lambda p: p.reshape(-1, 4),
    lambda p: p[1],
    lambda p: p[[1, 1, 0], -1],
    lambda p: p.transpose(1, 0, 2)[::-1].reshape(6, 4)[1:],
    lambda p: p[..., ::-1],
    lambda p: p.to(dtype="float64"),
]
PAIRS = [(md.softmax, md.cross_entropy), (md.sigmoid, md.binary_cross_entropy)]


@pytest.mark.parametrize("rearrange", REARRANGEMENTS)
@pytest.mark.parametrize("last, loss", PAIRS)
def test_logits_are_found_behind_a_rearrangement(device, rearrange, last, loss):
    x, twin = (leaf(normal(2, 3, 4) * 100, device) for _ in range(2))
    labels = np.broadcast_to([0, 1, 0, 0], rearrange(x).shape)
    actual, expected = loss(rearrange(last(x)), labels), loss(rearrange(twin), labels)
    with md.no_grad():
        unrecorded = loss(rearrange(last(x)), labels)
    detached = loss(rearrange(last(x).detach()), labels)
    assert actual.item() == expected.item() == unrecorded.item() == detached.item()
    assert not unrecorded.requires_grad and not detached.requires_grad
    (actual + expected).backward()
    assert_close(x.grad, twin.grad)


def test_logits_are_those_of_the_call():
    x = md.Tensor([[0.0, 0.0]])
    p = md.softmax(x)
    x.assign([[9, 0]])
    assert_close(md.cross_entropy(p, [0]), np.log(2))


def test_logits_behind_a_convolution(device):
    x, w = leaf(normal(2, 3, 3, 3), device), leaf(normal(3, 3, 3, 4) * 50, device)
    labels = np.eye(2, 4)
    loss = md.binary_cross_entropy(md.flatten(md.sigmoid(md.conv2d(x, w))), labels)
    assert_close(loss, md.binary_cross_entropy(x.reshape(2, -1) @ w.reshape(-1, 4), labels))
    assert md.gradcheck(
        lambda x, w: md.binary_cross_entropy(md.flatten(md.sigmoid(md.conv2d(x, w))), labels), x, w
    )


@pytest.mark.parametrize(
    "spoil",
    [
        lambda p: p * 0.5,
        lambda p: (p + p) / 2,
        lambda p: p.T,
        lambda p: p[:, :2],
        lambda p: p[:, [0, 0, 1]],
        lambda p: md.stack([p, p]).mean(0),
        lambda p: md.dropout(p, 0.5, training=True),
    ],
)
def test_probabilities_whose_logits_are_lost_are_refused(spoil):
    with pytest.raises(ValueError, match="logits are lost"):
        md.cross_entropy(spoil(md.softmax(normal(3, 3))), [0, 1, 0])


def test_the_wrong_loss_for_the_last_layer_is_refused():
    with pytest.raises(ValueError, match="use binary_cross_entropy"):
        md.cross_entropy(md.sigmoid(normal(2, 3)), [0, 1])
    with pytest.raises(ValueError, match="use cross_entropy"):
        md.binary_cross_entropy(md.softmax(normal(2, 1)), [0, 1])


def test_a_sigmoid_in_a_hidden_layer_leaves_no_trail():
    hidden = md.sigmoid(normal(2, 3))
    for scores in md.dense(hidden, normal(3, 3)), hidden * md.Tensor(normal(2, 3)):
        assert_close(md.cross_entropy(scores, [0, 1]), md.cross_entropy(scores.numpy(), [0, 1]))


@pytest.mark.parametrize("last, loss", PAIRS)
@pytest.mark.parametrize("early", [True, False])
def test_probabilities_that_a_loss_goes_round_can_retain_their_gradient(device, last, loss, early):
    def plain(p, labels):
        if last is md.softmax:
            return -(labels * p.log()).sum(-1).mean()
        return -(labels * p.log() + (1 - labels) * (1 - p).log()).mean()

    grads = []
    for function in loss, plain:
        x = leaf(normal(2, 3, 4), device)
        p = last(x)
        rows = p[::-1].reshape(6, 4)
        for tensor in [p, rows] * early:
            tensor.retain_grad()
        total = function(rows, np.eye(4)[[0, 1, 2, 3, 0, 1]]) + (p * p).sum()
        for tensor in [p, rows] * (not early):
            tensor.retain_grad()
        total.backward()
        grads.append([x.grad, p.grad, rows.grad])
    for ours, expected in zip(*grads):
        assert_close(ours, expected)


def test_retaining_saturated_probabilities_keeps_the_loss_stable(device):
    x = leaf([[1e4, -1e4]], device)
    p = md.softmax(x)
    p.retain_grad()
    md.cross_entropy(p, [1]).backward()
    assert_close(x.grad, [[1, -1]])
    assert_close(p.grad, [[0, -np.inf]])


@pytest.mark.parametrize("pool", [md.max_pool2d, md.avg_pool2d])
def test_pooled_probabilities_are_not_taken_for_logits(device, pool):
    logits = md.conv2d(leaf(normal(1, 2, 2, 1), device), np.ones((1, 1, 1, 1)))
    with pytest.raises(ValueError, match="logits are lost"):
        md.binary_cross_entropy(md.flatten(pool(md.sigmoid(logits), 2)), [1])


def test_labels_first_is_refused_but_a_teacher_s_probabilities_are_not():
    logits = leaf([[2.0, -1.0]])
    with pytest.raises(ValueError, match="swapped"):
        md.cross_entropy([[1, 0]], md.softmax(logits))
    with pytest.raises(ValueError, match="swapped"):
        md.binary_cross_entropy([[1, 0]], md.sigmoid(logits))
    assert_close(md.cross_entropy([[0.0, 0.0]], md.softmax(logits)), np.log(2))
