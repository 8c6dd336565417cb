"""Standardization of features and targets, in which the linear estimators work."""

from typing import NamedTuple

import torch
from torch import Tensor

from feature_eval.core.examples import Examples
from feature_eval.core.head import Head
from feature_eval.core.tasks.task import Task

_LEAST_SCALE = 1e-3  # relative to the typical one, so a nearly constant feature is not amplified


class Linear(NamedTuple):
    """A linear map between standardised features and targets."""

    weight: Tensor  # [D, outputs]
    bias: Tensor


def _deviations(variance: Tensor) -> Tensor:
    return variance.sqrt().clamp(min=_LEAST_SCALE * float(variance.mean().sqrt()) or 1.0)


class Standardization:
    """Scales examples to zero mean and unit variance, and converts the fitted map to a Head."""

    def __init__(
        self, train: Examples, task: Task, device: torch.device, softness: float = 0.0
    ) -> None:
        """Adds `softness` times the mean variance to each variance, so weak features stay weak."""
        self.task, self.device, self._targets = task, device, task.target_scale(train.targets)
        # Moments about the first row, which keeps their sums well-conditioned in float32.
        origin = train.subset(slice(1)).load(device)[0]
        moments = torch.zeros(2, train.width, dtype=torch.float64)
        for chunk in train.chunks(device):
            offsets = chunk.load(device).sub_(origin)
            moments += torch.stack([offsets.sum(dim=0), offsets.square_().sum(dim=0)]).cpu()
        first, second = moments / len(train)
        variance = (second - first**2).clamp(min=0)
        self._mean = origin + first.float().to(device)
        parts = variance.split(list(train.widths or [train.width]))
        # Joined encoders each get an equal share of the variance, whatever their widths.
        scales = [
            _deviations(part + softness * part.mean())
            * (len(part) * len(parts) / train.width) ** 0.5
            for part in parts
        ]
        self._scale = torch.cat(scales).float().to(device)

    def features(self, examples: Examples) -> Tensor:
        return examples.load(self.device).sub_(self._mean).div_(self._scale)

    def targets(self, examples: Examples) -> Tensor:
        return self.task.as_tensor(examples.targets, self._targets).to(self.device)

    def outputs(self, linear: Linear, examples: Examples) -> Tensor:
        """Logits, or values in the targets' own units."""
        chunks = map(self.features, examples.chunks(self.device))
        outputs = torch.cat([torch.addmm(linear.bias, x, linear.weight).cpu() for x in chunks])
        return self._targets.undo(outputs)

    def to_head(self, linear: Linear) -> Head:
        weight = (linear.weight / self._scale[:, None]).T.cpu() * self._targets.unit
        bias = linear.bias.cpu().double() * self._targets.unit + self._targets.shift
        bias -= weight.double() @ self._mean.cpu().double()
        return Head(self.task, weight, bias)

    def from_head(self, head: Head | None) -> Linear:
        """The reverse of `to_head`. No head gives zeros."""
        if head is None:
            zeros = torch.zeros(len(self._mean), self.task.width, device=self.device)
            return Linear(zeros, zeros[0].clone())
        bias = head.bias.double() + head.weight.double() @ self._mean.cpu().double()
        bias = (bias - self._targets.shift) / self._targets.unit
        weight = head.weight.T.to(self.device, torch.float32) * self._scale[:, None]
        return Linear(weight / self._targets.unit, bias.float().to(self.device))
