"""Counter-based randomness: element i's draw depends on i and a key, and on nothing else.

So any thread on any device draws the same mask, and a backward pass can draw it again.
"""

from typing import Any

import numpy as np


def threshold(rate: float) -> int:
    return int(rate * 2**32)


def is_kept(index: Any, key: Any, threshold: Any) -> Any:
    """Whether dropout keeps an element. Arguments are uint64, arrays or scalars.

    This is the SplitMix64 generator's output number `index`.
    """
    bits = key + index * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits >> np.uint64(32) >= threshold
