"""Where the tiles of a slide or scene lie, in the pixels of its full-size image."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

Position = tuple[int, int]  # x and y of a tile's top left corner
_TILES_A_BATCH = 64
_THUMBNAIL_SIDE = 2048


class Grid(NamedTuple):
    left: int  # of the scanned area, which need not be the whole slide
    top: int
    width: int
    height: int
    span: int  # the side of a tile
    stride: int

    @property
    def xs(self) -> range:
        """A strip too narrow for a whole tile is left over."""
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
        """Their xs and ys. Neighbours go together, so that little is decoded twice."""
        columns = max(8, -(-width // self.stride))
        rows = max(1, _TILES_A_BATCH // columns)
        for row, column in product(range(0, len(self.ys), rows), range(0, len(self.xs), columns)):
            yield self.xs[column : column + columns], self.ys[row : row + rows]
