"""Finds no-data pixels ("holes"), whether or not their marker value is declared."""

from collections.abc import Collection

import numpy as np

# A larger marker stands for the limit of a float type, which programs round in different ways.
_HUGE = 1e19
_LARGEST = float(np.finfo(np.float32).max)
_COMMON_MARKERS = {-999999, -99999, -32768, -32767, -9999, -999, 9999, 32767, 65535}


def holes(plane: np.ndarray, markers: Collection[float]) -> np.ndarray:
    """The mask of pixels that equal a marker. The channel must still have its file's dtype."""
    found = np.zeros(plane.shape, bool)
    for marker in markers:
        if np.isnan(marker):
            found |= np.isnan(plane)
        elif abs(marker) > _HUGE:
            edge = np.float64(0.9 * np.clip(marker, -_LARGEST, _LARGEST))
            found |= plane <= edge if marker < 0 else plane >= edge
        elif plane.dtype == np.float64:  # the data may have been converted from float32
            found |= (plane == marker) | (plane == float(np.float32(marker)))
        else:
            found |= plane == (np.float32(marker) if plane.dtype.kind == "f" else marker)
    return found


def likely_marker(values: np.ndarray, low: float, high: float) -> float:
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


def not_finite_error(value: float) -> ValueError:
    marker = np.clip(value, -_LARGEST, _LARGEST)
    return ValueError(
        f"it holds {'NaN' if np.isnan(value) else format(value, 'g')}; if that means no data, set "
        f"dataset.nodata={marker:g}"
    )
