"""What the cutting needs of a slide or a scene."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, ClassVar

from PIL import Image

from simclr.slides.grid import Grid, Position


class LeftOutError(Exception):
    """Why one file cannot be cut. The others go on."""


class LargeImage(ABC):
    """A slide or a scene. Making one reads only its header. Its methods raise LeftOutError."""

    suffix: ClassVar[str]  # of its tiles
    grid: Grid
    min_cover: float
    microns: float | None = None  # of a tile's pixel, where that is known
    batch_width: int = 0  # the pixels that are best read together, as a file in strips has
    place: dict[str, Any] | None = None  # a scene's georeference

    @property
    @abstractmethod
    def recipe(self) -> dict[str, Any]:
        """All that decides its tiles, besides the file, the grid and the cover."""

    @abstractmethod
    def survey(self, pool: Executor) -> Image.Image:
        """Gives the thumbnail, and learns from it what `tiles` needs."""

    @abstractmethod
    def tiles(self, positions: Sequence[Position]) -> Iterator[tuple[Position, bytes]]:
        """The files of those kept. Positions come row by row, and from several threads."""

    @abstractmethod
    def close(self) -> None: ...
