"""A map as a picture: scores over the thumbnail, with a legend."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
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
_OPACITY, _FAINTEST = 0.65, 0.2
_MOST_LISTED = 30
_LONGEST_LABEL = 40


class Legend(ABC):
    """The colours of scores. One serves all the maps of a call, so that they can be compared."""

    @abstractmethod
    def colours(self, scores: np.ndarray) -> np.ndarray:
        """RGBA in [0, 1] for each tile."""

    @abstractmethod
    def add_to(self, axes: Axes, scores: np.ndarray) -> None: ...


@dataclass
class _Scale(Legend):
    """A colour bar for a number, or for the probability of the second of two classes."""

    title: str
    shades: ScalarMappable

    def colours(self, scores: np.ndarray) -> np.ndarray:
        return self.shades.to_rgba(scores[:, -1], _OPACITY)

    def add_to(self, axes: Axes, scores: np.ndarray) -> None:
        axes.figure.colorbar(self.shades, ax=axes, label=self.title, shrink=0.7, aspect=30)


@dataclass
class _Classes(Legend):
    names: Sequence[str]

    @property
    def _palette(self) -> np.ndarray:
        count = len(self.names)
        if count <= 20:
            return colormaps["tab10" if count <= 10 else "tab20"](np.arange(count))
        return colormaps["turbo"](np.linspace(0, 1, count))

    def colours(self, scores: np.ndarray) -> np.ndarray:
        colours = self._palette[scores.argmax(axis=1)]
        colours[:, 3] = _FAINTEST + (_OPACITY - _FAINTEST) * scores.max(axis=1)
        return colours

    def _shares(self, scores: np.ndarray) -> np.ndarray:
        return np.bincount(scores.argmax(axis=1)) / len(scores)

    def add_to(self, axes: Axes, scores: np.ndarray) -> None:
        shares = self._shares(scores)
        listed = sorted(at for at in np.argsort(-shares)[:_MOST_LISTED] if shares[at])
        axes.legend(
            [Patch(color=self._palette[at]) for at in listed],
            [f"{shares[at]:.0%}  {self.names[at]}" for at in listed],
            title="share of tiles\n(fainter is less sure)",
            loc="upper left",
            bbox_to_anchor=(1.01, 1),
            alignment="left",
            frameon=False,
        )


class _Labels(_Classes):
    """Colours for several labels: a tile shows its likeliest, and nothing if it has none."""

    def colours(self, scores: np.ndarray) -> np.ndarray:
        return super().colours(scores) * (scores.max(axis=1, keepdims=True) > 0.5)

    def _shares(self, scores: np.ndarray) -> np.ndarray:
        return np.asarray((scores > 0.5).mean(axis=0))


def legend_for(scores: np.ndarray, classes: Sequence[str], is_multilabel: bool) -> Legend:
    if not classes:
        return _Scale("value", ScalarMappable(Normalize(scores.min(), scores.max()), "viridis"))
    names = [name[:_LONGEST_LABEL] for name in classes]
    if is_multilabel:
        return _Labels(names)
    if len(names) == 2:
        title = f"probability of class {names[1]}, against class {names[0]}"
        return _Scale(title, ScalarMappable(Normalize(0, 1), "coolwarm"))
    return _Classes(names)


def draw(
    path: Path, thumbnail: Path, grid: Grid, cells: Cells, scores: np.ndarray, legend: Legend
) -> None:
    """Draws the scores over the thumbnail, and saves the picture."""
    with Image.open(thumbnail) as image:
        # In grey, since a stain's own colours would pass for scores.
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
