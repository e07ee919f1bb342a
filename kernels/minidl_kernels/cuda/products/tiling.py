"""How a product is cut into tiles, and its depth K into splits ("split-K").

The choice follows from an estimate and never from timing, so that runs repeat exactly.
"""

import math
from typing import Any, NamedTuple

from minidl_kernels.cuda.products.operands import Operand

TILE_K = 32  # the depth of a k-tile: the part of both operands that a block holds at a time


class Tile(NamedTuple):
    """A block's part of the result: a grid of warps, each with a grid of 16x16 fragments."""

    warps_m: int
    warps_n: int
    fragments_m: int
    fragments_n: int

    @property
    def rows(self) -> int:
        return 16 * self.warps_m * self.fragments_m

    @property
    def columns(self) -> int:
        return 16 * self.warps_n * self.fragments_n

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n


TILES = [
    *(Tile(1, 1, 1, 1), Tile(2, 1, 1, 1), Tile(2, 2, 1, 1), Tile(1, 4, 1, 1)),  # for small results
    *(Tile(4, 1, 2, n) for n in (1, 2, 3, 5)),  # for few filters
    *(Tile(2, 2, *fragments) for fragments in ((2, 1), (5, 1), (2, 2), (4, 2), (5, 2), (4, 4))),
]


class Costs(NamedTuple):
    """Microseconds, fitted to timings of 120 products on an H100."""

    fragment: float  # a warp's time per unit of depth: for each fragment,
    load: float  # for each row and column of fragments that it reads,
    copy: float  # and for each pack that it copies
    serial: float  # the share of that time which a block takes if it has a multiprocessor alone
    latency: float  # of a k-tile


COSTS = {  # with tensor cores, and without
    True: Costs(6e-4, 1e-3, 4.3e-4, 0.35, 0.21),
    False: Costs(4e-3, 2.2e-3, 3.5e-4, 0.63, 0.16),
}
REDUCE_LAUNCH, REDUCE_PER_VALUE = 2.4, 1.6e-6  # microseconds that `reduce_splits` takes


class Problem(NamedTuple):
    left: Operand
    right: Operand
    groups: int
    itemsize: int
    tensor_cores: bool
    properties: dict[str, Any]

    def tiles(self, tile: Tile) -> tuple[int, int]:
        """How many lie down and across a group's result."""
        return -(-self.left.rows // tile.rows), -(-self.right.columns // tile.columns)

    @property
    def k_tiles(self) -> int:
        return -(-self.left.columns // TILE_K)

    def shared_bytes(self, tile: Tile) -> int:
        """For two k-tiles of each operand: see SIZE in `tiles.cu`."""
        sides = (tile.rows, not self.left.transposed), (tile.columns, self.right.transposed)
        shapes = [(side, TILE_K) if k_major else (TILE_K, side) for side, k_major in sides]
        return 2 * self.itemsize * sum(rows * (columns + 10) for rows, columns in shapes)

    def blocks_per_sm(self, tile: Tile) -> int:
        """How many blocks a multiprocessor has the registers and the shared memory for."""
        registers = (68 + 12 * tile.fragments_m * tile.fragments_n) * self.itemsize // 4
        available = self.properties["sharedMemPerMultiprocessor"]
        by_memory = available // (self.shared_bytes(tile) + 1024)
        return max(1, min(by_memory, 2048 // (tile.warps * min(registers, 255)), 16))


def choose(problem: Problem) -> tuple[Tile, int]:
    """The tile, and the number of splits."""
    limit, processors = (
        problem.properties[key] for key in ("sharedMemPerBlockOptin", "multiProcessorCount")
    )
    options = []
    for tile in (tile for tile in TILES if problem.shared_bytes(tile) <= limit):
        warps = problem.groups * math.prod(problem.tiles(tile)) * tile.warps
        occupancies = 0, 4, 8, 12, 16, 32  # warps for each multiprocessor
        wanted = (processors * occupancy // warps for occupancy in occupancies)
        options += [(tile, max(1, min(splits, problem.k_tiles))) for splits in wanted]
    return min(options, key=lambda option: _estimate(problem, *option))


def _estimate(problem: Problem, tile: Tile, splits: int) -> float:
    left, right, groups, _, tensor_cores, properties = problem
    costs, k_tiles = COSTS[tensor_cores], -(-problem.k_tiles // splits)
    m, n = tile.fragments_m, tile.fragments_n
    packs = (tile.rows / left.pack + tile.columns / right.pack) / tile.warps
    per_k = costs.fragment * m * n + costs.load * (m + n) + costs.copy * packs
    work = k_tiles * TILE_K * per_k
    blocks = splits * groups * math.prod(problem.tiles(tile))
    per_sm = -(-blocks // properties["multiProcessorCount"])
    throughput_bound = per_sm * tile.warps / 4 * work  # a multiprocessor runs four warps at a time
    waves = -(-per_sm // problem.blocks_per_sm(tile))
    latency_bound = waves * (costs.serial * work + costs.latency * (k_tiles + 2))
    sums = splits * groups * left.rows * right.columns
    reduction = REDUCE_LAUNCH + REDUCE_PER_VALUE * sums if splits > 1 else 0
    return math.hypot(throughput_bound, latency_bound) + reduction
