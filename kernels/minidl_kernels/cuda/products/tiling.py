"""How a product is cut into tiles, and its sums into splits.

The choice follows from an estimate and never from timing, so that runs repeat exactly.
"""

import math
from typing import Any, NamedTuple

from minidl_kernels.cuda.products.operands import Factor

DEPTH = 32  # terms in a slab


class Tile(NamedTuple):
    """`gemm.cu` explains these."""

    warps_down: int
    warps_across: int
    squares_down: int
    squares_across: int

    @property
    def rows(self) -> int:
        return 16 * self.warps_down * self.squares_down

    @property
    def columns(self) -> int:
        return 16 * self.warps_across * self.squares_across

    @property
    def warps(self) -> int:
        return self.warps_down * self.warps_across


TILES = [
    *(Tile(1, 1, 1, 1), Tile(2, 1, 1, 1), Tile(2, 2, 1, 1), Tile(1, 4, 1, 1)),  # for small results
    *(Tile(4, 1, 2, across) for across in (1, 2, 3, 5)),  # for few filters
    *(Tile(2, 2, *squares) for squares in ((2, 1), (5, 1), (2, 2), (4, 2), (5, 2), (4, 4))),
]


class Costs(NamedTuple):
    """Microseconds, fitted to timings of 120 products on an H100."""

    square: float  # a warp's time per term: for each square,
    edge: float  # for each row and column of squares that it reads,
    copy: float  # and for each pack that it copies
    alone: float  # the share of that time which a block takes with nobody in its way
    latency: float  # of a slab


COSTS = {
    True: Costs(6e-4, 1e-3, 4.3e-4, 0.35, 0.21),
    False: Costs(4e-3, 2.2e-3, 3.5e-4, 0.63, 0.16),
}
JOIN, PER_SUM = 2.4, 1.6e-6  # to launch `join_splits`; for each sum that goes through it


class Problem(NamedTuple):
    left: Factor
    right: Factor
    groups: int
    itemsize: int
    tensor_cores: bool
    card: dict[str, Any]

    def tiles(self, tile: Tile) -> tuple[int, int]:
        """How many lie down and across a group's result."""
        return -(-self.left.rows // tile.rows), -(-self.right.columns // tile.columns)

    @property
    def slabs(self) -> int:
        return -(-self.left.columns // DEPTH)

    def shared(self, tile: Tile) -> int:
        """Bytes for two slabs of each factor: see SIZE in `tiles.cu`."""
        sides = (tile.rows, not self.left.transposed), (tile.columns, self.right.transposed)
        shapes = [(side, DEPTH) if across else (DEPTH, side) for side, across in sides]
        return 2 * self.itemsize * sum(rows * (columns + 10) for rows, columns in shapes)

    def resident(self, tile: Tile) -> int:
        """How many blocks a multiprocessor has the registers and the shared memory for."""
        registers = (68 + 12 * tile.squares_down * tile.squares_across) * self.itemsize // 4
        by_memory = self.card["sharedMemPerMultiprocessor"] // (self.shared(tile) + 1024)
        return max(1, min(by_memory, 2048 // (tile.warps * min(registers, 255)), 16))


def choose(problem: Problem) -> tuple[Tile, int]:
    """The tile, and the number of splits."""
    limit, processors = (
        problem.card[key] for key in ("sharedMemPerBlockOptin", "multiProcessorCount")
    )
    options = []
    for tile in (tile for tile in TILES if problem.shared(tile) <= limit):
        warps = problem.groups * math.prod(problem.tiles(tile)) * tile.warps
        wanted = (processors * each // warps for each in (0, 4, 8, 12, 16, 32))  # to fill the card
        options += [(tile, max(1, min(splits, problem.slabs))) for splits in wanted]
    return min(options, key=lambda option: _estimate(problem, *option))


def _estimate(problem: Problem, tile: Tile, splits: int) -> float:
    left, right, groups, _, tensor_cores, card = problem
    costs, slabs = COSTS[tensor_cores], -(-problem.slabs // splits)
    down, across = tile.squares_down, tile.squares_across
    packs = (tile.rows / left.pack + tile.columns / right.pack) / tile.warps
    term = costs.square * down * across + costs.edge * (down + across) + costs.copy * packs
    work = slabs * DEPTH * term
    blocks = -(-splits * groups * math.prod(problem.tiles(tile)) // card["multiProcessorCount"])
    busy = blocks * tile.warps / 4 * work  # a multiprocessor runs four warps at a time
    waiting = -(-blocks // problem.resident(tile)) * (
        costs.alone * work + costs.latency * (slabs + 2)
    )
    sums = splits * groups * left.rows * right.columns
    return math.hypot(busy, waiting) + (JOIN + PER_SUM * sums if splits > 1 else 0)
