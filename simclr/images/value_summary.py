"""Sums up the values of one 16-bit or float image, band by band, while it is at full size."""

import math

import numpy as np

from simclr.images import nodata

_SAMPLE = 512  # values of each band


class ValueSummary:
    """The lowest and highest values and three percentiles, in the units after scale and offset."""

    def __init__(self) -> None:
        self.low, self.high = math.inf, -math.inf
        self.likely_nodata, self.has_zero_border = 0.0, False
        self._samples: list[np.ndarray] = []

    def add(self, band: np.ndarray, holes: np.ndarray | None, scale: float, offset: float) -> None:
        data = band if holes is None else band[~holes]
        if not data.size:
            return
        low, high = float(data.min()), float(data.max())
        sample = data.ravel()[:: data.size // _SAMPLE | 1]  # odd, to visit all columns
        sample = sample[sample != 0] if low <= 0 else sample.copy()
        sample.sort()
        bright = float(sample[int(0.99 * (len(sample) - 1))]) if len(sample) else 0.0
        marker = nodata.likely_marker(data, low, high)
        if 0 < marker < 2**16 and 100 * np.count_nonzero(data == marker) < data.size:
            high, marker = float(data[data != marker].max()), 0.0  # a few saturated pixels
        if high > 2 * bright > 0 and min(band.shape) > 1:
            plain = band if holes is None else np.where(holes, 0, band)
            high = min(high, max(bright, _highest_patch(plain)))
        ends = low * scale + offset, high * scale + offset
        self.low, self.high = min(self.low, *ends), max(self.high, *ends)
        self.likely_nodata = self.likely_nodata or marker
        self._samples.append(sample if (scale, offset) == (1, 0) else sample * scale + offset)

    def percentiles(self) -> tuple[float, ...]:
        """The 1st, 50th and 99th of the values that are not 0. Without any, they are 0."""
        if not any(map(len, self._samples)):
            return 0.0, 0.0, 0.0
        values = np.sort(np.concatenate(self._samples, dtype=np.float32))
        last = len(values) - 1
        return tuple(values[[math.ceil(0.01 * last), last // 2, int(0.99 * last)]].tolist())


def _highest_patch(band: np.ndarray) -> float:
    """The highest value that 2 x 2 pixels all reach, which a hot pixel or column does not set."""
    rows = np.minimum(band[1:], band[:-1])
    return float(np.minimum(rows[:, 1:], rows[:, :-1]).max())
