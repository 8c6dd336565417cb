"""How many pixels of a scan make one pixel of a tile."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from simclr._config.fields import or_else
from simclr._slides.original import LeftOutError
from simclr._slides.settings import TileSettings

_MAGNIFICATION = 20.0
_MICRONS_AT_1X = 10.0  # the convention by which 20x is 0.5 microns a pixel
_COARSEST_SCAN = 16.0  # beyond it lie the 72 or 300 dpi that programs write when they know nothing
_TOLERANCE = 0.05


class Scan(NamedTuple):
    microns: float | None
    objective: float | None

    @classmethod
    def of(cls, properties: Mapping[str, str], settings: TileSettings) -> Self:
        microns, objective = (
            float(properties.get(f"openslide.{key}", 0)) for key in ("mpp-x", "objective-power")
        )
        return cls(
            microns if 0 < microns < _COARSEST_SCAN else settings.scan_microns,
            objective if objective > 0 else None,
        )

    def reduction(self, settings: TileSettings, levels: Sequence[float]) -> float:
        """One near a stored level or a power of two becomes that, as 0.499 microns pass for 0.5."""
        exact = self._exact_reduction(settings)
        power = 2.0 ** max(0, round(math.log2(exact)))
        return next(
            (near for near in (*levels, power) if abs(near / exact - 1) <= _TOLERANCE), exact
        )

    def _exact_reduction(self, settings: TileSettings) -> float:
        if settings.microns and self.microns:
            reduction, finest = settings.microns / self.microns, f"microns={self.microns:.4g}"
        elif settings.microns and self.objective:
            raise LeftOutError(
                f"it states {self.objective:g}x, but no microns a pixel. Cut it by magnification, "
                "or set scan_microns to what it was scanned at"
            )
        elif power := self.objective or (self.microns and _MICRONS_AT_1X / self.microns):
            reduction = power / or_else(settings.magnification, _MAGNIFICATION)
            finest = f"magnification={power:.3g}"
        else:
            raise LeftOutError(
                "it states no scale. Set scan_microns to the microns a pixel that it was scanned "
                "at (about 0.25 at 40x, 0.5 at 20x). If it is not a slide, set kind=scene"
            )
        if reduction * (1 + _TOLERANCE) < 1:
            raise LeftOutError(
                f"the tiles would be finer than the scan. The finest that it gives is {finest}"
            )
        return reduction
