"""The folder that `tile` writes. Its paths are relative, so that it can be moved.

tiles.csv, tiling.json     the list; the settings, and the digest of the list as it was written
tiles/NAME/X_Y.png         with record.json. NAME is hidden until its last tile is there
previews/, thumbnails/     NAME.jpg, with and without the tiles marked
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
from simclr.slides.grid import Grid, Position

MARK = "tiling.json"
_FORMAT = 2
_RECORD = "record.json"
_TILE = re.compile(r"(-?\d+)_(-?\d+)\.(png|tif)")


class TileRecord(NamedTuple):
    """How one slide or scene is cut, as its record.json holds it."""

    grid: Grid
    place: dict[str, Any] | None  # only a scene has one
    suffix: str  # of its tiles
    recipe: dict[str, Any]  # all else that decides the tiles
    tiles: int | None = None  # how many, once they are all cut


class TileFolder:
    """The paths, the state and the lock of a folder of tiles."""

    def __init__(self, path: Path) -> None:
        self.path, self.listing, self.mark = path, path / "tiles.csv", path / MARK
        self.previews, self._thumbnails = path / "previews", path / "thumbnails"
        self._tiles, self._unfinished = path / "tiles", path / ".unfinished"

    @property
    def own_paths(self) -> tuple[Path, ...]:
        return self.listing, self.mark, self.previews, self._thumbnails, self._tiles

    def tiles(self, name: str) -> Path:
        return self._tiles / name

    def draft(self, name: str) -> Path:
        return self._unfinished / name

    def preview(self, name: str) -> Path:
        return self.previews / f"{name}.jpg"

    def thumbnail(self, name: str) -> Path:
        return self._thumbnails / f"{name}.jpg"

    def names(self) -> list[str]:
        """The names of the slides and scenes that are finished."""
        return sorted(path.parent.name for path in self._tiles.glob(f"*/{_RECORD}"))

    def state(self) -> dict[str, Any]:
        state = _read_json(self.mark) if self.mark.exists() else {"format": _FORMAT}
        if state.get("format") not in range(1, _FORMAT + 1):
            raise UserError(f"{self.path} was written by a newer release. Upgrade this package.")
        return state

    def note(self, **changes: Any) -> None:
        write_json(self.mark, self.state() | changes)

    @contextmanager
    def locked_run_dir(self) -> Iterator[None]:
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

    def refuse_others_files(self) -> None:
        """Refuses a folder with files that cutting would write over."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Give --out a folder.")
        for path in (self.listing, self._tiles, self.previews, self._thumbnails):
            if path.exists() and not self.mark.exists():
                raise UserError(f"{path} already exists. Choose another --out, or remove it first.")
        if self.listing.exists() and self.state().get("list") not in (None, self._digest()):
            raise UserError(
                f"{self.listing} was changed after it was written, and would be replaced. Give it "
                "another name first."
            )

    def write_list(self, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        self.note(list=None)  # so that a kill in between is not taken for a change
        write_csv(self.listing, header, rows)
        self.note(list=self._digest())

    def _digest(self) -> str:
        with self.listing.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def tile_side(tile: str) -> int | None:
    """A tile's side in its slide's full-size pixels, if the file lies in a tile folder."""
    tiles = Path(tile).absolute().parent
    record = read_record(tiles) if TileFolder(tiles.parent.parent).mark.is_file() else None
    return record.grid.span if record else None


def tile_name(position: Position, suffix: str) -> str:
    return f"{position[0]}_{position[1]}{suffix}"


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
