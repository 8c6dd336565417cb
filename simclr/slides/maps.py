"""Writes maps of tile scores. They need only the tile folder, not the original files."""

from collections import defaultdict
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import numpy as np

from simclr.io.console import Progress, some
from simclr.io.errors import UserError, needs_extra
from simclr.labels import identity
from simclr.slides.grid import Cells
from simclr.slides.tile_folder import TileFolder, TileRecord, read_record


class Maps:
    """Writes one map per slide or scene. The constructor checks all inputs, before any scoring."""

    def __init__(
        self,
        source: str | None,
        folder: Path,
        groups: Sequence[str] | None,
        positions: np.ndarray | None,
    ) -> None:
        path = Path(source or "").expanduser()
        self._tiles, self._folder = TileFolder(path if path.is_dir() else path.parent), folder
        if not source or not groups or positions is None or not self._tiles.state_file.is_file():
            raise UserError(
                "maps need tiles that `python -m simclr.tile` cut. Give --data its tiles.csv, or "
                "another list with the columns group, x and y in the same folder."
            )
        self._tiles.state()  # rejects a newer format
        known = {identity(name): name for name in self._tiles.names()}
        if unknown := sorted(group for group in set(groups) if identity(group) not in known):
            raise UserError(
                f"{self._tiles.path} has no slide or scene called {some(list(map(repr, unknown)))}"
                ". For maps, each tile needs the group that `python -m simclr.tile` gave it."
            )
        self._positions, self._rows_of = positions, defaultdict[str, list[int]](list)
        for row, group in enumerate(groups):
            self._rows_of[known[identity(group)]].append(row)
        if any(place.exists() and not place.is_dir() for place in (folder, *folder.parents)):
            raise UserError(f"{folder} cannot be a folder, as a file is in the way. Change maps.")
        self._records = {name: self._checked_record(name) for name in sorted(self._rows_of)}

    def _checked_record(self, name: str) -> TileRecord:
        record = read_record(self._tiles.tiles(name))
        assert record
        if not self._tiles.thumbnail(name).is_file():
            raise UserError(
                f"{self._tiles.thumbnail(name)} is missing. Copy the whole of {self._tiles.path}."
            )
        if record.place:
            with needs_extra("geo", f"the map of {name}"):
                import_module("rasterio")
        for suffix in (".png", ".tif") if record.place else (".png",):
            if (file := self._folder / f"{name}{suffix}").exists():
                raise UserError(f"{file} already exists. Set maps to another folder, or remove it.")
        positions = self._positions[self._rows_of[name]]
        xs, ys = positions.T
        if len(wrong := positions[~(np.isin(xs, record.grid.xs) & np.isin(ys, record.grid.ys))]):
            raise UserError(
                f"{name} has no tile at x={wrong[0, 0]}, y={wrong[0, 1]}. Keep those columns as "
                "`python -m simclr.tile` wrote them."
            )
        return record

    def write(
        self, rows: np.ndarray, scores: np.ndarray, classes: Sequence[str], is_multilabel: bool
    ) -> list[Path]:
        """Writes the maps of these rows' probabilities [N, classes] or values [N, 1]."""
        from simclr.slides.heatmap import Legend, draw  # matplotlib is slow to import

        legend, files = Legend(scores, classes, is_multilabel), []
        with Progress("drawing maps", len(self._rows_of)) as progress:
            for name, members in self._rows_of.items():
                if not len(scored := np.intersect1d(members, rows)):
                    continue  # none of its tiles could be read
                record, own = self._records[name], scores[np.searchsorted(rows, scored)]
                cells = Cells.of(record.grid, self._positions[scored].astype(np.int64))
                files.append(self._folder / f"{name}.png")
                draw(files[-1], self._tiles.thumbnail(name), record.grid, cells, own, legend)
                if record.place:
                    from simclr.slides.geography import write_raster

                    files.append(self._folder / f"{name}.tif")
                    write_raster(files[-1], record.place, cells, own, classes, is_multilabel)
                progress.advance(1)
        return files
