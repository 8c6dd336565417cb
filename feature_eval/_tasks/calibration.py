"""Makes a confidence mean what it says, and measures how far it is from that."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Neighbours that agree can still be wrong, and no temperature mends a probability of zero.
SPARE_VOTE = 0.05  # shared among all answers
_BINS = 15
_SPREADS = (1e-2, 1e2)  # the least and the most that calibrated logits may deviate
_HALVINGS = 16


class Calibration(NamedTuple):
    """Affine, so that it folds into a linear head."""

    scale: float = 1.0
    shift: Tensor | float = 0.0  # one for each output

    def __call__(self, outputs: Tensor) -> Tensor:
        return outputs * self.scale + self.shift


def temperature_for(logits: Tensor, targets: Tensor) -> Calibration:
    """The scale with the least cross-entropy, for logits [N, C] and classes [N].

    As in Platt's method, one more answer is taken to be wrong. Without that, a few right ones
    would call for certainty.
    """
    logits = logits.float() - logits.float().mean(dim=1, keepdim=True)
    (count, width), spread = logits.shape, float(logits.std())
    if not count or not spread > 0:
        return Calibration()
    # The other classes' mean is -1 / (width - 1) of the true one's logit, since they are centred.
    doubt = width / (width - 1) / (count + 2)
    wanted = (1 - doubt) * float(logits.gather(1, targets[:, None]).mean())
    low, high = (end / spread for end in _SPREADS)
    for _ in range(_HALVINGS):  # the expected logit rises with the scale
        scale = (low * high) ** 0.5
        expected = float(torch.linalg.vecdot((scale * logits).softmax(dim=1), logits).mean())
        low, high = (scale, high) if expected < wanted else (low, scale)
    return Calibration((low * high) ** 0.5)


def calibration_error(confidences: np.ndarray, is_right: np.ndarray) -> float:
    """In percent: the mean gap between confidence and accuracy, in bins of equal width."""
    bins = np.minimum(confidences * _BINS, _BINS - 1).astype(np.int64)
    return 100 * float(np.abs(np.bincount(bins, confidences - is_right)).sum()) / len(bins)
