"""What slides and scenes share: their interface, their grid of tiles, and the cells of a map."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from itertools import product
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from PIL import Image

from simclr.io.console import Note

Position = tuple[int, int]  # x and y of a tile's top left corner
NO_TILE = -1
_TILES_PER_BATCH = 64
_THUMBNAIL_SIDE = 2048


class Grid(NamedTuple):
    """The layout of a slide's or scene's tiles, in full-resolution pixels."""

    left: int  # of the scanned area, which need not be the whole slide
    top: int
    width: int
    height: int
    span: int  # the side of a tile
    stride: int

    @property
    def xs(self) -> range:
        """The tiles' left edges. A strip too narrow for a whole tile is left out."""
        return range(self.left, self.left + self.width - self.span + 1, self.stride)

    @property
    def ys(self) -> range:
        return range(self.top, self.top + self.height - self.span + 1, self.stride)

    @property
    def tile_count(self) -> int:
        return len(self.xs) * len(self.ys)

    @property
    def thumbnail_size(self) -> tuple[int, int]:
        scale = min(1.0, _THUMBNAIL_SIDE / max(self.width, self.height))
        return max(1, round(self.width * scale)), max(1, round(self.height * scale))

    def box(self, position: Position, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """A tile's left, top, right and bottom in an image of the scanned area of this size."""
        across, down = size[0] / self.width, size[1] / self.height
        x, y = position[0] - self.left, position[1] - self.top
        left, top = int(x * across), int(y * down)
        right, bottom = int((x + self.span) * across), int((y + self.span) * down)
        return left, top, max(right, left + 1), max(bottom, top + 1)

    def batches(self, width: int) -> Iterator[list[Position]]:
        """Yields blocks of neighbouring tiles, so that little of the file is decoded twice."""
        columns = max(8, -(-width // self.stride))
        rows = max(1, _TILES_PER_BATCH // columns)
        for row, column in product(range(0, len(self.ys), rows), range(0, len(self.xs), columns)):
            xs, ys = self.xs[column : column + columns], self.ys[row : row + rows]
            yield [(x, y) for y in ys for x in xs]


class Cells(NamedTuple):
    """The cells of a map, each showing the tile whose centre is nearest."""

    xs: np.ndarray  # the cells' edges, from 0 to the width of the scanned area
    ys: np.ndarray
    tiles: np.ndarray  # [rows, columns] tile indices, or NO_TILE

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
        """The side of the largest square raster pixel that divides every cell exactly."""
        return math.gcd(*self.xs.tolist(), *self.ys.tolist())

    def tiles_in(self, size: tuple[int, int], rows: slice = slice(None)) -> np.ndarray:
        """The tile index at each pixel, for some rows of an image of this width and height."""
        across, down = (
            edges.searchsorted((np.arange(count) + 0.5) * edges[-1] / count, "right") - 1
            for edges, count in zip((self.xs, self.ys), size, strict=True)
        )
        return self.tiles[np.ix_(down[rows], across)]


def _edges(grid: Grid, starts: np.ndarray, length: int) -> np.ndarray:
    margin = (grid.span - grid.stride) // 2
    offsets = [0, margin, margin + grid.stride, grid.span]
    return np.union1d(np.unique(starts)[:, None] + offsets, [0, length])


class LeftOutError(Exception):
    """The reason why one file cannot be cut. The command continues with the others."""


class LargeImage(Protocol):
    """A slide or a scene. Opening it reads only the header. Failures raise LeftOutError."""

    suffix: str  # of its tile files
    grid: Grid
    min_cover: float
    recipe: dict[str, Any]  # whatever else determines its tiles, to detect changed settings
    microns: float | None = None  # per pixel of a tile, if known
    batch_width: int = 0  # the width in pixels that is best read at once, such as a TIFF's strip
    place: dict[str, Any] | None = None  # a scene's georeference

    def survey(self, pool: Executor) -> tuple[Image.Image, list[Note]]:
        """Makes the thumbnail and finds the background in it. Call this before `tiles`."""

    def tiles(self, positions: Sequence[Position]) -> Iterator[tuple[Position, bytes]]:
        """Encodes the tiles that are not blank. Positions come row by row. It is thread-safe."""

    def close(self) -> None: ...
