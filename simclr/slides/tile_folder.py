"""The output folder of the tile command. It holds only relative paths, so it can be moved.

tiles.csv                 the list of tiles
tiling.json               the settings, and a digest of the list to detect later edits
tiles/NAME/X_Y.png        with a record.json; NAME stays in .unfinished/ until it is complete
previews/, thumbnails/    NAME.jpg, with and without the kept tiles outlined
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from simclr.io.errors import UserError
from simclr.io.files import read_text, remove_drafts, unwritable, write_csv, write_json
from simclr.slides.large_image import Grid, Position

STATE_FILE = "tiling.json"
_FORMAT = 2
_RECORD = "record.json"
_TILE = re.compile(r"(-?\d+)_(-?\d+)\.(png|tif)")


class TileRecord(NamedTuple):
    """How one slide or scene is cut, as its record.json holds it."""

    grid: Grid
    place: dict[str, Any] | None  # a scene's georeference
    suffix: str  # of its tile files
    recipe: dict[str, Any]  # whatever else determines the tiles
    tiles: int | None = None  # the number of tiles, once all are written


class TileFolder:
    """The paths, the state and the lock of a folder of tiles."""

    def __init__(self, path: Path) -> None:
        self.path, self.listing, self.state_file = path, path / "tiles.csv", path / STATE_FILE
        self.previews, self._thumbnails = path / "previews", path / "thumbnails"
        self._tiles, self._unfinished = path / "tiles", path / ".unfinished"
        self.outputs = (self.listing, self._tiles, self.previews, self._thumbnails)

    def tiles(self, name: str) -> Path:
        return self._tiles / name

    def draft(self, name: str) -> Path:
        return self._unfinished / name

    def thumbnail(self, name: str) -> Path:
        return self._thumbnails / f"{name}.jpg"

    def names(self) -> list[str]:
        """The names of the slides and scenes that are finished."""
        return sorted(path.parent.name for path in self._tiles.glob(f"*/{_RECORD}"))

    def is_cut(self, name: str) -> bool:
        record = read_record(self.tiles(name))
        return record is not None and record.tiles == len(positions_in(self.tiles(name)))

    def state(self) -> dict[str, Any]:
        state = _read_json(self.state_file) if self.state_file.exists() else {"format": _FORMAT}
        if state.get("format") not in range(1, _FORMAT + 1):
            raise UserError(f"{self.path} was written by a newer release. Upgrade this package.")
        return state

    def update_state(self, **changes: Any) -> None:
        write_json(self.state_file, self.state() | changes)

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(
                f"another process is cutting into {self.path}. Stop it, or choose another --out."
            ) from None
        except OSError as error:
            raise unwritable(self.path, error) from error
        try:
            for folder in (self.path, self.previews, self._thumbnails):
                remove_drafts(folder)
            yield
        finally:
            lock.release()

    def check_no_foreign_files(self) -> None:
        """Rejects a folder in which the command would overwrite files that it did not write."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Give --out a folder.")
        for path in self.outputs:
            if path.exists() and not self.state_file.exists():
                raise UserError(f"{path} already exists. Choose another --out, or remove it first.")
        if self.listing.exists() and self.state().get("list") not in (None, self._digest()):
            raise UserError(
                f"{self.listing} was changed after it was written, and would be replaced. Give it "
                "another name first."
            )

    def write_list(self, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        self.update_state(list=None)  # or an interrupted write would look like an edit
        write_csv(self.listing, header, rows)
        self.update_state(list=self._digest())

    def _digest(self) -> str:
        with self.listing.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def tile_side(tile: str) -> int | None:
    """A tile's side in its slide's full-resolution pixels, or None outside a tile folder."""
    tiles = Path(tile).absolute().parent
    record = read_record(tiles) if TileFolder(tiles.parent.parent).state_file.is_file() else None
    return record.grid.span if record else None


def positions_in(tiles: Path) -> list[Position]:
    """The positions of the tiles in a folder, row by row."""
    matches = filter(None, map(_TILE.fullmatch, os.listdir(tiles)))
    return sorted(((int(match[1]), int(match[2])) for match in matches), key=lambda at: at[::-1])


def read_record(tiles: Path) -> TileRecord | None:
    if not (tiles / _RECORD).exists():
        return None
    content = _read_json(tiles / _RECORD)
    return TileRecord(Grid(**content.pop("grid")), **content)


def write_record(tiles: Path, record: TileRecord) -> None:
    write_json(tiles / _RECORD, record._asdict() | {"grid": record.grid._asdict()})


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is damaged. Cut the tiles again, into another --out.") from error
