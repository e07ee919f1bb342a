"""How a product is cut into tiles, and its sums into splits."""

from typing import NamedTuple

from minidl_kernels.cuda.factors import Factor


class Tile(NamedTuple):
    """`product.cu` explains these."""

    warps_down: int
    warps_across: int
    squares_down: int
    squares_across: int
    depth: int = 16
    stages: int = 3
    resident: int = 1

    @property
    def rows(self) -> int:
        return 16 * self.warps_down * self.squares_down

    @property
    def columns(self) -> int:
        return 16 * self.warps_across * self.squares_across

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across

    def shared_values(self, left: Factor, right: Factor) -> int:
        """The SIZE of both tiles in `tiles.cu`, for all stages."""
        sides = (self.rows, not left.transposed), (self.columns, right.transposed)
        shapes = [(side, self.depth) if across else (self.depth, side) for side, across in sides]
        return self.stages * sum(rows * (columns + 10) for rows, columns in shapes)


def choose(
    left: Factor, right: Factor, groups: int, itemsize: int, tensor_cores: bool
) -> tuple[Tile, int]:
    tile = (
        Tile(1, 1, 1, 1) if left.rows * right.columns < 4096 or itemsize == 8 else Tile(2, 2, 2, 2)
    )
    tiles = groups * -(-left.rows // tile.rows) * -(-right.columns // tile.columns)
    return tile, max(1, min(512 // tiles, left.columns // 64))


TILES = [Tile(1, 1, 1, 1), Tile(2, 2, 4, 2), Tile(4, 1, 2, 3, 32, 2), Tile(1, 4, 1, 2, 16, 2)]
