"""Statistics of a 16-bit or float image, from which its value range is chosen and checked."""

import math

import numpy as np

from simclr.images import nodata

_SAMPLE = 512  # about this many values of each channel are sampled for the percentiles


class ValueSummary:
    """An image's minimum, maximum and percentiles, after its file's scale and offset."""

    def __init__(self) -> None:
        self.low, self.high = math.inf, -math.inf
        self.likely_nodata, self.has_zero_border = 0.0, False
        self._samples: list[np.ndarray] = []

    def add(self, plane: np.ndarray, holes: np.ndarray | None, scale: float, offset: float) -> None:
        data = plane if holes is None else plane[~holes]
        if not data.size:
            return
        low, high = float(data.min()), float(data.max())
        sample = data.ravel()[:: data.size // _SAMPLE | 1]  # an odd step visits all columns
        sample = sample[sample != 0] if low <= 0 else sample.copy()
        sample.sort()
        bright = float(sample[int(0.99 * (len(sample) - 1))]) if len(sample) else 0.0
        marker = nodata.likely_marker(data, low, high)
        if 0 < marker < 2**16 and 100 * np.count_nonzero(data == marker) < data.size:
            high, marker = float(data[data != marker].max()), 0.0  # a few saturated pixels
        if high > 2 * bright > 0 and min(plane.shape) > 1:
            valid = plane if holes is None else np.where(holes, 0, plane)
            high = min(high, max(bright, _highest_patch(valid)))
        ends = low * scale + offset, high * scale + offset
        self.low, self.high = min(self.low, *ends), max(self.high, *ends)
        self.likely_nodata = self.likely_nodata or marker
        self._samples.append(sample if (scale, offset) == (1, 0) else sample * scale + offset)

    def percentiles(self) -> tuple[float, ...]:
        """The 1st, 50th and 99th percentile of the non-zero values, or zeros if there are none."""
        if not any(map(len, self._samples)):
            return 0.0, 0.0, 0.0
        values = np.sort(np.concatenate(self._samples, dtype=np.float32))
        last = len(values) - 1
        return tuple(values[[math.ceil(0.01 * last), last // 2, int(0.99 * last)]].tolist())


def _highest_patch(plane: np.ndarray) -> float:
    """The highest value that a whole 2 x 2 patch reaches, which ignores hot pixels and columns."""
    rows = np.minimum(plane[1:], plane[:-1])
    return float(np.minimum(rows[:, 1:], rows[:, :-1]).max())
