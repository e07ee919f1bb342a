"""The one source of randomness: initial weights, dropout, shuffling and augmentation."""

from collections.abc import Mapping
from typing import Any

import numpy as np

generator = np.random.default_rng()


def seed(number: int) -> None:
    """Make everything that follows repeatable."""
    set_state(np.random.default_rng(number).bit_generator.state)


def new_key() -> int:
    """A fresh number from which a whole stream (one dropout mask, one epoch's order) derives."""
    return int(generator.integers(2**63))


def get_state() -> Mapping[str, Any]:
    return generator.bit_generator.state


def set_state(state: Mapping[str, Any]) -> None:
    generator.bit_generator.state = state
