"""Finds no-data pixels ("holes"), and summarises the values of a 16-bit or float image."""

import math
from collections.abc import Collection

import numpy as np

# A larger marker stands for the limit of a float type, which programs round in different ways.
_HUGE = 1e19
LARGEST = float(np.finfo(np.float32).max)
_COMMON_MARKERS = {-999999, -99999, -32768, -32767, -9999, -999, 9999, 32767, 65535}
_SAMPLE = 512  # about this many values of each channel are sampled for the percentiles


def find_holes(plane: np.ndarray, markers: Collection[float]) -> np.ndarray:
    """The mask of pixels that equal a marker. The channel must still have its file's dtype."""
    found = np.zeros(plane.shape, bool)
    for marker in markers:
        if np.isnan(marker):
            found |= np.isnan(plane)
        elif abs(marker) > _HUGE:
            edge = np.float64(0.9 * np.clip(marker, -LARGEST, LARGEST))
            found |= plane <= edge if marker < 0 else plane >= edge
        elif plane.dtype == np.float64:  # the data may have been converted from float32
            found |= (plane == marker) | (plane == float(np.float32(marker)))
        else:
            found |= plane == (np.float32(marker) if plane.dtype.kind == "f" else marker)
    return found


def _likely_marker(values: np.ndarray, low: float, high: float) -> float:
    """The minimum or maximum if it is a common marker far from the other values, or else 0."""
    for end in (low, high):
        if abs(end) > _HUGE:
            return end
        if int(end) in _COMMON_MARKERS:  # int() also catches values such as -999.9
            rest = np.abs(values[values != end] - np.float32(end))
            if not rest.size:
                return end
            is_mask = end > 0 and rest.min() == rest.max()  # only black and white
            if rest.min() > (0.2 if end < 0 else 0.75) * rest.max() and not is_mask:
                return end
    return 0.0


def has_zero_border(plane: np.ndarray) -> bool:
    """Whether the image looks zero-padded: a corner is 0, and the other values are well above 0."""
    if plane[0, 0] and plane[0, -1] and plane[-1, 0] and plane[-1, -1]:
        return False
    sample = plane[:: max(1, plane.shape[0] // 64), :: max(1, plane.shape[1] // 64)]
    data = sample[sample != 0]
    if not data.size:
        return True
    is_clear = np.median(data) / 20 < data.min() < data.max()
    return bool(is_clear and data.size < 0.99 * sample.size)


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
        marker = _likely_marker(data, low, high)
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
