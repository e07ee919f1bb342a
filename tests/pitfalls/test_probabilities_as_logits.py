import numpy as np
import pytest

import minidl as md
from minidl import nn
from minidl.core.graph import set_grad_enabled
from tests.arrays import assert_close, leaf, normal

Z, OTHER = [[4.0, 0.0, -4.0], [1.0, 2.0, 0.5]], [[0.5, -1.0, 2.0], [0.0, 3.0, -2.0]]
ROWS = np.array([[0, 0, 1], [1, 0, 0]])
MASK = np.array([1, 1, 0])


def blend(function, z, a):
    return a * function(z) + (1 - a) * function(OTHER)


@pytest.mark.parametrize("recording", [True, False])
@pytest.mark.parametrize(
    ("loss", "scores"),
    [
        (md.cross_entropy, lambda z: md.softmax(z) * np.ones(3)),
        (md.cross_entropy, lambda z: md.softmax(z) * np.ones((2, 3))),
        (md.cross_entropy, lambda z: md.softmax(z) * [1, 2, 5]),
        (md.cross_entropy, lambda z: md.softmax(z) + md.Tensor(1e-9)),
        (md.cross_entropy, lambda z: blend(md.softmax, z, leaf(0.5))),
        (md.cross_entropy, lambda z: blend(md.softmax, z, leaf([0.2, 1.5, 0.5]))),
        (md.cross_entropy, lambda z: blend(md.softmax, z, md.sigmoid(z[:, :1]))),
        (md.cross_entropy, lambda z: (md.softmax(z) * MASK)[::-1]),
        (md.binary_cross_entropy, lambda z: md.sigmoid(z) * MASK),
        (md.binary_cross_entropy, lambda z: md.sigmoid(z) * np.full((2, 3), 0.9)),
        (md.binary_cross_entropy, lambda z: (1 - (z < 0)) * md.sigmoid(z)),
        (md.binary_cross_entropy, lambda z: blend(md.sigmoid, z, leaf(0.3))),
    ],
)
def test_masked_and_mixed_probabilities_are_refused(loss, scores, recording):
    with set_grad_enabled(recording), pytest.raises(ValueError, match="logits are lost"):
        loss(scores(leaf(Z)), ROWS)


def test_masked_probabilities_are_refused_by_the_other_loss_too():
    with pytest.raises(ValueError, match="come from sigmoid"):
        md.cross_entropy(md.sigmoid(Z) * MASK, ROWS)
    with pytest.raises(ValueError, match="come from softmax"):
        md.binary_cross_entropy(md.softmax(Z) * MASK, ROWS)


@pytest.mark.parametrize(
    ("loss", "scores"),
    [
        (md.cross_entropy, lambda z: z.exp() / z.exp().sum(-1, keepdims=True)),
        (md.cross_entropy, lambda z: md.log_softmax(z).exp()),
        (md.cross_entropy, lambda z: md.softmax(z).numpy()),
        (md.binary_cross_entropy, lambda z: md.sigmoid(z).numpy()),
    ],
)
def test_probabilities_made_by_hand_or_given_as_an_array_are_refused(loss, scores):
    with pytest.raises(ValueError, match="look like probabilities"):
        loss(scores(leaf(normal(4, 3))), np.eye(3)[[0, 1, 2, 0]])


def test_one_row_of_probabilities_made_by_hand_is_refused():
    with pytest.raises(ValueError, match="look like probabilities"):
        md.cross_entropy(md.log_softmax(leaf(Z[:1])).exp(), [2])


@pytest.mark.parametrize("recording", [True, False])
@pytest.mark.parametrize("loss", [md.cross_entropy, md.binary_cross_entropy])
@pytest.mark.parametrize(
    "scores",
    [
        lambda z: md.softmax(z).log(),
        lambda z: z * md.sigmoid(OTHER),
        lambda z: md.Tensor(Z) * md.sigmoid(z),
        lambda z: abs(z) / 5 * md.sigmoid(z),  # logits that happen to lie in 0..1
        lambda z: md.sigmoid(z) * leaf(np.ones(3)),
        lambda z: md.sigmoid(z) * leaf(0.5) + leaf(np.zeros(3)),
        lambda z: z + md.sigmoid(z),
        lambda z: (md.softmax(z)[..., None] * md.stack([z, -z, 2 * z], 1)).sum(1),  # experts
        lambda z: (md.softmax(md.stack([z, -z], 2)) * md.stack([z, 2 * z], 2)).sum(2),  # attention
    ],
)
def test_gated_and_weighted_values_are_still_logits(loss, scores, recording):
    with set_grad_enabled(recording):
        values = scores(leaf(Z))
        z = values.numpy().astype(float)
        expected = {
            md.cross_entropy: (np.log(np.exp(z).sum(1)) - (z * ROWS).sum(1)).mean(),
            md.binary_cross_entropy: (np.logaddexp(0, z) - z * ROWS).mean(),
        }
        assert_close(loss(values, ROWS), expected[loss])
    assert md.gradcheck(lambda z: loss(scores(z), ROWS), leaf(np.add(Z, 0.1)))


@pytest.mark.parametrize(
    "last", [lambda z: md.softmax(z) * np.ones(3), lambda z: md.log_softmax(z).exp()]
)
def test_predict_does_not_apply_softmax_twice(last):
    model = nn.Module()
    model.forward = last
    assert_close(md.predict(model, Z).probabilities, md.softmax(Z))


def test_a_gated_output_can_be_captured(cuda):
    step = md.capture(lambda z, y: md.binary_cross_entropy((z * 2) * md.sigmoid(z), y))
    losses = [step(md.Tensor(Z, device="cuda"), ROWS).item() for _ in range(4)]
    assert losses == [losses[0]] * 4
