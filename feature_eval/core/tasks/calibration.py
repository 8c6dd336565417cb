"""Probability calibration."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import log_softmax
from torch import Tensor
from torch.nn import functional as F

# Label smoothing for kNN votes, since no temperature can correct a probability of zero.
VOTE_SMOOTHING = 0.05
_SPREADS = (1e-2, 1e2)  # bounds on the standard deviation of calibrated logits
_BISECTION_STEPS = 16
_SHIFT_PRIOR_STD = 2.0  # regularises the shift of a class with few labels


class Calibration(NamedTuple):
    """An affine map of outputs, which can be merged into a linear head."""

    scale: float = 1.0
    shift: Tensor | float = 0.0  # one for each output

    def __call__(self, outputs: Tensor) -> Tensor:
        return outputs * self.scale + self.shift


def temperature_scaling(logits: Tensor, targets: Tensor) -> Calibration:
    """The scale with the least cross-entropy, for logits [N, C] and classes [N].

    As in Platt's method, the targets are smoothed as if one more prediction were wrong. Otherwise
    a few correct predictions would give a confidence of 100%.
    """
    logits = logits.float() - logits.float().mean(dim=1, keepdim=True)
    (count, width), spread = logits.shape, _spread(logits)
    if not spread:
        return Calibration()
    # The other classes' mean is -1 / (width - 1) of the true one's logit, since they are centred.
    smoothing = width / (width - 1) / (count + 2)
    smoothed = (1 - smoothing) * float(logits.gather(1, targets[:, None]).mean())
    low, high = (end / spread for end in _SPREADS)
    for _ in range(_BISECTION_STEPS):  # the expected logit rises with the scale
        scale = (low * high) ** 0.5
        expected = float(torch.linalg.vecdot((scale * logits).softmax(dim=1), logits).mean())
        low, high = (scale, high) if expected < smoothed else (low, scale)
    return Calibration((low * high) ** 0.5)


def prior_scaling(logits: Tensor, targets: np.ndarray, counts: np.ndarray) -> Calibration:
    """Temperature scaling for logits that ignore the `counts` of each class's training labels.

    The shift adds the log prior. It also corrects for the noise in a class mean that is estimated
    from few examples, which moves it away from every image in proportion to 1 / count.
    """
    from scipy.optimize import minimize

    centred = logits.double() - logits.double().mean(dim=1, keepdim=True)
    if not (spread := _spread(centred)):
        return Calibration()
    prior, noise = np.log(counts / counts.max() + 1e-6), (counts > 0) / counts.clip(min=1)
    scores, noise = centred.numpy() / spread, noise - noise.mean()
    smoothing = (counts > 0) / (counts > 0).sum() * 2 / (len(targets) + 2)
    smoothed = smoothing + (targets[:, None] == np.arange(len(counts))) * (1 - smoothing.sum())

    def objective(point: np.ndarray) -> tuple[float, list[float]]:
        logs = log_softmax(point[0] * scores + point[1] * noise + prior, axis=1)
        residuals = np.exp(logs) - smoothed
        return -float((smoothed * logs).sum()), [(x * residuals).sum() for x in (scores, noise)]

    scale, lift = minimize(objective, [1.0, 0.0], jac=True, bounds=[_SPREADS, (0, None)]).x
    return Calibration(float(scale) / spread, torch.from_numpy(prior + lift * noise).float())


def platt_scaling(logits: Tensor, targets: np.ndarray) -> Calibration:
    """One scale, and a shift for each class, for logits and targets of 1 or 0 [N, C].

    It scales around each class's mean logit, which reflects how common that class is.
    """
    from scipy.optimize import minimize

    centres = logits.double().mean(dim=0)
    if not (spread := _spread(logits - centres)):
        return Calibration()
    offsets, is_positive = (logits - centres) / spread, torch.from_numpy(targets == 1)
    positives, negatives = int(is_positive.sum()), int((~is_positive).sum())
    smoothed = torch.where(is_positive, 1 - 1 / (positives + 2), 1 / (negatives + 2))

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        shifts = torch.tensor(point[1:])
        outputs = point[0] * offsets + centres + shifts
        # Only differences between the shifts are penalised.
        apart = (shifts - shifts.mean()) / _SHIFT_PRIOR_STD
        loss = (F.softplus(outputs) - outputs * smoothed).sum() + apart.square().sum() / 2
        residuals = outputs.sigmoid() - smoothed
        to_shifts = residuals.sum(dim=0) + apart / _SHIFT_PRIOR_STD
        return float(loss), np.r_[float((residuals * offsets).sum()), to_shifts.numpy()]

    start, bounds = np.r_[1.0, np.zeros(len(centres))], [_SPREADS, *[(None, None)] * len(centres)]
    found = minimize(objective, start, jac=True, bounds=bounds, tol=1e-7).x
    scale = float(found[0]) / spread
    return Calibration(scale, (torch.tensor(found[1:]) + (1 - scale) * centres).float())


def _spread(centred: Tensor) -> float:
    """The root mean square, or 0 if that is not finite."""
    return float(centred.square().mean().sqrt().nan_to_num(nan=0, posinf=0))
