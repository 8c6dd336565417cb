"""Linear solvers work on standardised features and targets. This goes there and back."""

from typing import NamedTuple

import torch
from torch import Tensor

from feature_eval._probing.examples import Examples
from feature_eval._shared.heads import Head

_LEAST_SCALE = 1e-3  # of the typical one, so that a nearly constant feature is not blown up


class Linear(NamedTuple):
    """In standardised units."""

    weight: Tensor  # [D, outputs]
    bias: Tensor


class Scaling:
    def __init__(self, train: Examples, classes: list[str], device: torch.device) -> None:
        self.classes, self.device, self.outputs = classes, device, max(1, len(classes))
        # Moments about the first row, which keeps their sums well-conditioned in float32.
        origin = train.subset(slice(1)).load(device)[0]
        moments = torch.zeros(2, train.width, dtype=torch.float64)
        for chunk in train.chunks(device):
            offsets = chunk.load(device).sub_(origin)
            moments += torch.stack([offsets.sum(dim=0), offsets.square_().sum(dim=0)]).cpu()
        first, second = moments / len(train)
        variance = (second - first**2).clamp(min=0)
        floor = _LEAST_SCALE * float(variance.mean().sqrt()) or 1.0
        self._mean = origin + first.float().to(device)
        self._scale = variance.sqrt().clamp(min=floor).float().to(device)
        self._shift = 0.0 if classes else float(train.targets.mean())
        self._unit = 1.0 if classes else float(train.targets.std()) or 1.0

    def features(self, examples: Examples) -> Tensor:
        return examples.load(self.device).sub_(self._mean).div_(self._scale)

    def targets(self, examples: Examples) -> Tensor:
        if self.classes:
            return torch.from_numpy(examples.targets).to(self.device)
        values = (examples.targets - self._shift) / self._unit
        return torch.from_numpy(values).float().to(self.device)

    def outputs_of(self, linear: Linear, examples: Examples) -> Tensor:
        """Logits, or values in the targets' own units."""
        chunks = map(self.features, examples.chunks(self.device))
        outputs = torch.cat([torch.addmm(linear.bias, x, linear.weight).cpu() for x in chunks])
        return outputs if self.classes else outputs.double() * self._unit + self._shift

    def to_head(self, linear: Linear) -> Head:
        weight = (linear.weight / self._scale[:, None]).T.cpu() * self._unit
        bias = linear.bias.cpu().double() * self._unit + self._shift
        return Head(weight, bias - weight.double() @ self._mean.cpu().double(), self.classes)

    def start_from(self, head: Head | None) -> Linear:
        if head is None:
            zeros = torch.zeros(len(self._mean), self.outputs, device=self.device)
            return Linear(zeros, zeros[0].clone())
        bias = head.bias.double() + head.weight.double() @ self._mean.cpu().double() - self._shift
        weight = head.weight.T.to(self.device, torch.float32) * self._scale[:, None] / self._unit
        return Linear(weight, (bias / self._unit).float().to(self.device))


def loss_and_residuals(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """For outputs [..., C, N]: the loss summed over N, and its gradient."""
    if targets.is_floating_point():
        residuals = outputs - targets
        return residuals.square().sum(dim=(-2, -1)) / 2, residuals
    logs = outputs.log_softmax(dim=-2)
    truth = targets.expand(*outputs.shape[:-2], 1, -1)
    loss = -logs.gather(-2, truth).sum(dim=(-2, -1))
    # Clamped, since a CPU is slow on denormals.
    chances = logs.clamp_(min=-40).exp_()
    return loss, chances.scatter_add_(-2, truth, chances.new_full(truth.shape, -1))
