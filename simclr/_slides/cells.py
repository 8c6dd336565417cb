"""Divides a slide or scene into the cells of a map, each of which shows one tile."""

import math
from typing import NamedTuple, Self

import numpy as np

from simclr._slides.grid import Grid

NO_TILE = -1


class Cells(NamedTuple):
    """Where tiles overlap, a cell goes to the one whose centre is nearest."""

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
