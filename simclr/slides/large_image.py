"""The interface that slides and scenes share."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, Protocol

from PIL import Image

from simclr.io.console import Note
from simclr.slides.grid import Grid, Position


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
