"""Where the tiles of a slide or scene lie, and the cells of a map that show them."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple, Self

import numpy as np

Position = tuple[int, int]  # x and y of a tile's top left corner
_TILES_A_BATCH = 64
_THUMBNAIL_SIDE = 2048


class Grid(NamedTuple):
    """The places of a slide's or scene's tiles, in full-size pixels."""

    left: int  # of the scanned area, which need not be the whole slide
    top: int
    width: int
    height: int
    span: int  # the side of a tile
    stride: int

    @property
    def xs(self) -> range:
        """The tiles' left edges. A strip too narrow for a whole tile is left over."""
        return range(self.left, self.left + self.width - self.span + 1, self.stride)

    @property
    def ys(self) -> range:
        return range(self.top, self.top + self.height - self.span + 1, self.stride)

    @property
    def places(self) -> int:
        return len(self.xs) * len(self.ys)

    @property
    def thumbnail_size(self) -> tuple[int, int]:
        scale = min(1.0, _THUMBNAIL_SIDE / max(self.width, self.height))
        return max(1, round(self.width * scale)), max(1, round(self.height * scale))

    def box(self, position: Position, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """A tile's left, top, right and bottom in a picture of the scanned area."""
        across, down = size[0] / self.width, size[1] / self.height
        x, y = position[0] - self.left, position[1] - self.top
        left, top = int(x * across), int(y * down)
        right, bottom = int((x + self.span) * across), int((y + self.span) * down)
        return left, top, max(right, left + 1), max(bottom, top + 1)

    def batches(self, width: int) -> Iterator[tuple[range, range]]:
        """The xs and ys of batches of neighbouring tiles, so that little is decoded twice."""
        columns = max(8, -(-width // self.stride))
        rows = max(1, _TILES_A_BATCH // columns)
        for row, column in product(range(0, len(self.ys), rows), range(0, len(self.xs), columns)):
            yield self.xs[column : column + columns], self.ys[row : row + rows]


NO_TILE = -1


class Cells(NamedTuple):
    """The cells of a map, each showing the tile whose centre is nearest."""

    xs: np.ndarray  # the cells' edges, from 0 to the width of the scanned area
    ys: np.ndarray
    tiles: np.ndarray  # [rows, columns] of the tiles' numbers

    @classmethod
    def of(cls, grid: Grid, positions: np.ndarray) -> Self:
        corners = positions - (grid.left, grid.top)
        xs, ys = _edges(grid, corners[:, 0], grid.width), _edges(grid, corners[:, 1], grid.height)
        middle_xs, middle_ys = (xs[1:] + xs[:-1]) / 2, (ys[1:] + ys[:-1]) / 2
        tiles = np.full((len(middle_ys), len(middle_xs)), NO_TILE)
        nearest = np.full(tiles.shape, np.inf)
        for number, (x, y) in enumerate(corners.tolist()):
            columns = slice(*xs.searchsorted([x, x + grid.span]))
            rows = slice(*ys.searchsorted([y, y + grid.span]))
            distance = np.hypot(
                middle_xs[columns] - x - grid.span / 2, middle_ys[rows, None] - y - grid.span / 2
            )
            is_nearer = distance < nearest[rows, columns]
            nearest[rows, columns][is_nearer] = distance[is_nearer]
            tiles[rows, columns][is_nearer] = number
        return cls(xs, ys, tiles)

    @property
    def pixel(self) -> int:
        """The side of the largest square pixel that fits every cell, out to the corners."""
        return math.gcd(*self.xs.tolist(), *self.ys.tolist())

    def tiles_in(self, size: tuple[int, int], rows: slice = slice(None)) -> np.ndarray:
        """The tile at each pixel of some rows of a picture of that width and height."""
        across, down = (
            edges.searchsorted((np.arange(count) + 0.5) * edges[-1] / count, "right") - 1
            for edges, count in zip((self.xs, self.ys), size, strict=True)
        )
        return self.tiles[np.ix_(down[rows], across)]


def _edges(grid: Grid, starts: np.ndarray, length: int) -> np.ndarray:
    margin = (grid.span - grid.stride) // 2
    offsets = [0, margin, margin + grid.stride, grid.span]
    return np.union1d(np.unique(starts)[:, None] + offsets, [0, length])
