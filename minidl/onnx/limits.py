"""How large a file's graph may be. A few bytes can describe a value that fills all memory."""

import math
from collections.abc import Iterable

NODES = 20_000
# These count numbers.
WEIGHTS = 2**29
FOLDED = 2**25  # computed from constants, beyond four times the weights that the file holds
VALUE = 2**27  # in any one value, for one example
ACTIVATIONS = 2**30  # in all values together, for one example


def check_size(shape: Iterable[int], limit: int = VALUE, what: str = "a value") -> None:
    lengths = [int(length) for length in shape]
    if min(lengths, default=0) < 0:
        raise ValueError(f"{what} has a negative length: {lengths!s:.80}")
    if (size := math.prod(max(length, 1) for length in lengths)) > limit:
        raise ValueError(f"{what} would hold {size:.3g} numbers, and the limit is {limit:,}")
