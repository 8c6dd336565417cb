"""Draws tile scores as a heat map over the thumbnail of a slide or scene."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from simclr.io.files import atomic
from simclr.slides.grid import NO_TILE, Cells, Grid

_INCHES, _DPI = 9, 130
_MIN_OPACITY, _MAX_OPACITY = 0.2, 0.65
_MAX_LEGEND_ROWS, _MAX_NAME_LENGTH = 30, 40


class Legend:
    """Maps scores to colours. All the maps of one command share it, so they can be compared.

    A regression or two classes get a colour bar. Otherwise a tile has the colour of its most likely
    class, or no colour if none of several labels is predicted for it.
    """

    def __init__(self, scores: np.ndarray, classes: Sequence[str], is_multilabel: bool) -> None:
        self._names = names = [name[:_MAX_NAME_LENGTH] for name in classes]
        self._is_multilabel, self._bar = is_multilabel, None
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


def draw(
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
