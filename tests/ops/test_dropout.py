import numpy as np
import pytest

import minidl as md
from tests.arrays import assert_close, leaf


def test_it_drops_its_share_and_keeps_the_mean(device):
    x = leaf(np.ones((200, 200)), device)
    y = md.dropout(x, 0.2, training=True)
    y.sum().backward()
    assert_close(np.unique(y), [0, 1.25])
    assert abs((y.numpy() == 0).mean() - 0.2) < 0.01  # five standard deviations
    assert_close(x.grad, y)


def test_a_seed_repeats_the_masks_and_each_call_draws_a_new_one(device):
    x = md.Tensor(np.ones(100), device=device)
    first, second = (md.dropout(x, 0.5, training=True).numpy() for _ in range(2))
    md.seed(0)
    assert (md.dropout(x, 0.5, training=True).numpy() == first).all() and (first != second).any()


def test_it_does_nothing_outside_training():
    assert_close(md.dropout(np.ones(100), 0.5, training=False), np.ones(100))


@pytest.mark.parametrize("rate", [-0.1, 1, np.nan])
def test_a_rate_outside_its_range_is_named(rate):
    with pytest.raises(ValueError, match=f"not {rate}"):
        md.dropout(np.ones(2), rate, training=False)
