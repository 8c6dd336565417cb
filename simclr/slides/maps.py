"""Draws tile scores as heat maps over thumbnails, and as GeoTIFF files for scenes.

Maps need only the tile folder, not the original files.
"""

from collections import defaultdict
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from simclr.io.console import Progress, some
from simclr.io.errors import UserError, needs_extra
from simclr.io.files import atomic
from simclr.labels import identity
from simclr.slides.large_image import NO_TILE, Cells, Grid
from simclr.slides.tile_folder import TileFolder, TileRecord, read_record

_INCHES, _DPI = 9, 130
_MIN_OPACITY, _MAX_OPACITY = 0.2, 0.65
_MAX_LEGEND_ROWS, _MAX_NAME_LENGTH = 30, 40


class Maps:
    """Writes one map per slide or scene. The constructor checks all inputs, before any scoring."""

    def __init__(
        self, source: str | None, out: Path, groups: list[str] | None, positions: np.ndarray | None
    ) -> None:
        path = Path(source or "").expanduser()
        self._tiles, self._folder = TileFolder(path if path.is_dir() else path.parent), out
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
        if any(place.exists() and not place.is_dir() for place in (out, *out.parents)):
            raise UserError(f"{out} cannot be a folder, as a file is in the way. Change maps.")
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
        legend, files = Legend(scores, classes, is_multilabel), []
        with Progress("drawing maps", len(self._rows_of)) as progress:
            for name, members in self._rows_of.items():
                if not len(scored := np.intersect1d(members, rows)):
                    continue  # none of its tiles could be read
                record, own = self._records[name], scores[np.searchsorted(rows, scored)]
                cells = Cells.of(record.grid, self._positions[scored].astype(np.int64))
                files.append(self._folder / f"{name}.png")
                _draw(files[-1], self._tiles.thumbnail(name), record.grid, cells, own, legend)
                if record.place:
                    from simclr.slides.scene import write_raster

                    files.append(self._folder / f"{name}.tif")
                    write_raster(files[-1], record.place, cells, legend.bands(own), classes)
                progress.advance(1)
        return files


class Legend:
    """Maps scores to colours. All the maps of one command share it, so they can be compared.

    A regression or two classes get a colour bar. Otherwise a tile has the colour of its most likely
    class, or no colour if none of several labels is predicted for it.
    """

    def __init__(self, scores: np.ndarray, classes: Sequence[str], is_multilabel: bool) -> None:
        self._names = names = [name[:_MAX_NAME_LENGTH] for name in classes]
        self._classes, self._is_multilabel, self._bar = classes, is_multilabel, None
        if not names:
            self._title = "value"
            self._bar = ScalarMappable(Normalize(scores.min(), scores.max()), "viridis")
        elif len(names) == 2 and not is_multilabel:
            self._title = f"probability of class {names[1]}, against class {names[0]}"
            self._bar = ScalarMappable(Normalize(0, 1), "coolwarm")
        elif len(names) <= 20:
            self._palette = colormaps["tab10" if len(names) <= 10 else "tab20"](range(len(names)))
        else:
            self._palette = colormaps["turbo"](np.linspace(0, 1, len(names)))

    def colours(self, scores: np.ndarray) -> np.ndarray:
        """Returns RGBA in [0, 1] for each tile."""
        if self._bar:
            return self._bar.to_rgba(scores[:, -1], _MAX_OPACITY)
        colours, confidence = self._palette[scores.argmax(axis=1)], scores.max(axis=1)
        colours[:, 3] = _MIN_OPACITY + (_MAX_OPACITY - _MIN_OPACITY) * confidence
        if self._is_multilabel:
            colours[confidence <= 0.5] = 0
        return colours

    def bands(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        """Arranges the tiles' scores as the named bands of a GeoTIFF map."""
        if self._is_multilabel:
            return dict(zip(self._classes, scores.T, strict=True))
        if self._classes:
            return {"class": scores.argmax(axis=1), "confidence": scores.max(axis=1)}
        return {"value": scores[:, 0]}

    def add_to(self, axes: Axes, scores: np.ndarray) -> None:
        if self._bar:
            axes.figure.colorbar(self._bar, ax=axes, label=self._title, shrink=0.7, aspect=30)
            return
        counts = (scores > 0.5).sum(0) if self._is_multilabel else np.bincount(scores.argmax(1))
        listed = sorted(at for at in np.argsort(-counts)[:_MAX_LEGEND_ROWS] if counts[at])
        axes.legend(
            [Patch(color=self._palette[at]) for at in listed],
            [f"{counts[at] / len(scores):.0%}  {self._names[at]}" for at in listed],
            title="share of tiles\n(fainter is less confident)",
            loc="upper left",
            bbox_to_anchor=(1.01, 1),
            alignment="left",
            frameon=False,
        )


def _draw(
    path: Path, thumbnail: Path, grid: Grid, cells: Cells, scores: np.ndarray, legend: Legend
) -> None:
    """Draws the scores over the thumbnail, and saves the picture."""
    with Image.open(thumbnail) as image:
        # The thumbnail is grey, so that the stain's colours are not mistaken for scores.
        grey, tiles = np.asarray(image.convert("L")), cells.tiles_in(image.size)
    overlay = (255 * legend.colours(scores)).astype(np.uint8)[tiles]
    overlay[tiles == NO_TILE] = 0
    picture = Image.alpha_composite(Image.fromarray(grey).convert("RGBA"), Image.fromarray(overlay))
    inches = _INCHES / max(grid.width, grid.height)
    with rc_context({"text.parse_math": False}), atomic(path) as draft:
        figure = Figure((grid.width * inches + 2, max(4, grid.height * inches)), _DPI)
        axes = figure.subplots()
        extent = (grid.left, grid.left + grid.width, grid.top + grid.height, grid.top)
        axes.imshow(picture, extent=extent)
        axes.set(title=path.stem, xlabel="x, in full-size pixels", ylabel="y")
        legend.add_to(axes, scores)
        figure.savefig(draft, format="png", bbox_inches="tight")
