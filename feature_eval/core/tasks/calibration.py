"""Calibration: makes a confidence mean what it says, and measures how far it is from that."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

# Neighbours that agree can still be wrong, and no temperature mends a probability of zero.
VOTE_SMOOTHING = 0.05  # shared among all answers
_BINS = 15
_SPREADS = (1e-2, 1e2)  # the least and the most that calibrated logits may deviate
_HALVINGS = 16
_USUAL_SHIFT = 2.0  # the deviation of its prior, which holds back a class with few labels


class Calibration(NamedTuple):
    """An affine map of outputs, which folds into a linear head."""

    scale: float = 1.0
    shift: Tensor | float = 0.0  # one for each output

    def __call__(self, outputs: Tensor) -> Tensor:
        return outputs * self.scale + self.shift


def temperature_scaling(logits: Tensor, targets: Tensor) -> Calibration:
    """The scale with the least cross-entropy, for logits [N, C] and classes [N].

    As in Platt's method, one more answer is taken to be wrong. Without that, a few right ones
    would call for certainty.
    """
    logits = logits.float() - logits.float().mean(dim=1, keepdim=True)
    (count, width), spread = logits.shape, _spread(logits)
    if not spread:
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


def prior_scaling(logits: Tensor, targets: np.ndarray, counts: np.ndarray) -> Calibration:
    """Temperature scaling for logits that ignore the `counts` of each class's training labels.

    The shift holds the prior. It also makes up for the noise in the mean of a few wide features,
    which moves that mean away from every image by an amount in proportion to 1 / count.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    centred = logits.double() - logits.double().mean(dim=1, keepdim=True)
    if not (spread := _spread(centred)):
        return Calibration()
    prior, noise = np.log(counts / counts.max() + 1e-6), (counts > 0) / counts.clip(min=1)
    scores, noise = centred.numpy() / spread, noise - noise.mean()
    doubt = (counts > 0) / (counts > 0).sum() * 2 / (len(targets) + 2)
    wanted = doubt + (targets[:, None] == np.arange(len(counts))) * (1 - doubt.sum())

    def objective(point: np.ndarray) -> tuple[float, list[float]]:
        logs = log_softmax(point[0] * scores + point[1] * noise + prior, axis=1)
        residuals = np.exp(logs) - wanted
        return -float((wanted * logs).sum()), [(x * residuals).sum() for x in (scores, noise)]

    scale, lift = minimize(objective, [1.0, 0.0], jac=True, bounds=[_SPREADS, (0, None)]).x
    return Calibration(float(scale) / spread, torch.from_numpy(prior + lift * noise).float())


def platt_scaling(logits: Tensor, targets: np.ndarray) -> Calibration:
    """One scale, and a shift for each class, for logits and targets of 1 or 0 [N, C].

    It scales about each class's mean logit, which says how common that class is.
    """
    from scipy.optimize import minimize

    centres = logits.double().mean(dim=0)
    if not (spread := _spread(logits - centres)):
        return Calibration()
    offsets, is_positive = (logits - centres) / spread, torch.from_numpy(targets == 1)
    positives, negatives = int(is_positive.sum()), int((~is_positive).sum())
    wanted = torch.where(is_positive, 1 - 1 / (positives + 2), 1 / (negatives + 2))

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        shifts = torch.tensor(point[1:])
        outputs = point[0] * offsets + centres + shifts
        # The classes may move together as they like.
        apart = (shifts - shifts.mean()) / _USUAL_SHIFT
        loss = (F.softplus(outputs) - outputs * wanted).sum() + apart.square().sum() / 2
        residuals = outputs.sigmoid() - wanted
        to_shifts = residuals.sum(dim=0) + apart / _USUAL_SHIFT
        return float(loss), np.r_[float((residuals * offsets).sum()), to_shifts.numpy()]

    start, bounds = np.r_[1.0, np.zeros(len(centres))], [_SPREADS, *[(None, None)] * len(centres)]
    found = minimize(objective, start, jac=True, bounds=bounds, tol=1e-7).x
    scale = float(found[0]) / spread
    return Calibration(scale, (torch.tensor(found[1:]) + (1 - scale) * centres).float())


def _spread(centred: Tensor) -> float:
    """The root mean square, or 0 if that is not finite."""
    return float(centred.square().mean().sqrt().nan_to_num(nan=0, posinf=0))


def calibration_error(confidences: np.ndarray, is_right: np.ndarray) -> float:
    """The mean gap in percent between confidence and accuracy, in bins of equal width."""
    bins = np.minimum(np.nan_to_num(confidences) * _BINS, _BINS - 1).astype(np.int64)
    return 100 * float(np.abs(np.bincount(bins, confidences - is_right)).sum()) / len(bins)
