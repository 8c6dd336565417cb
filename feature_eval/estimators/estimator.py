"""Estimator: fits a model on features, for each point of a grid of hyperparameters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.head import Examples, Head
from feature_eval.core.settings import LinearSettings
from feature_eval.core.tasks.calibration import Calibration
from feature_eval.core.tasks.task import Task

_LEAST_SCALE = 1e-3  # relative to the typical one, so a nearly constant feature is not amplified
Params = dict[str, Any]  # one point of a grid, such as {"weight_decay": 0.1}
Curves = list[tuple[str, int, float]]  # name, step and value, for TensorBoard


class Linear(NamedTuple):
    """A linear map between standardised features and targets."""

    weight: Tensor  # [D, outputs]
    bias: Tensor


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
        scales = []
        for part in parts:
            softened = part + softness * part.mean()
            least = _LEAST_SCALE * float(softened.mean().sqrt()) or 1.0
            share = len(part) * len(parts) / train.width
            scales.append(softened.sqrt().clamp(min=least) * share**0.5)
        self.scale = torch.cat(scales).float().to(device)

    def features(self, examples: Examples) -> Tensor:
        return examples.load(self.device).sub_(self._mean).div_(self.scale)

    def targets(self, examples: Examples) -> Tensor:
        return self.task.as_tensor(examples.targets, self._targets).to(self.device)

    def outputs(self, linear: Linear, examples: Examples) -> Tensor:
        """Logits, or values in the targets' own units."""
        chunks = map(self.features, examples.chunks(self.device))
        outputs = torch.cat([torch.addmm(linear.bias, x, linear.weight).cpu() for x in chunks])
        return self._targets.undo(outputs)

    def to_head(self, linear: Linear) -> Head:
        weight = (linear.weight / self.scale[:, None]).T.cpu() * self._targets.unit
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
        weight = head.weight.T.to(self.device, torch.float32) * self.scale[:, None]
        return Linear(weight / self._targets.unit, bias.float().to(self.device))


class Model(Protocol):
    """A fitted model: a Head, or the Neighbours of kNN."""

    def outputs(self, examples: Examples) -> Tensor: ...

    def calibrated(self, calibration: Calibration) -> Self: ...


class Estimator(ABC):
    """Fits models on one set of training examples, or on subsets of it."""

    def __init__(self, train: Examples, task: Task) -> None:
        self.train, self.task = train, task
        self.grid: list[Params] = [{}]
        self.patience: int | None = None  # stop after this many grid points without improvement
        self.curves = Curves()  # of the last fit

    @abstractmethod
    def fit(self, examples: Examples, params: Params) -> Model:
        """Fits on the training examples, or on some of them."""

    @abstractmethod
    def validate(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        """The outputs on `held_out` for each point of the grid."""

    def calibration(self, outputs: Tensor, targets: np.ndarray) -> Calibration:
        """Fits a calibration to the outputs of `validate`."""
        return self.task.calibration(outputs, targets)


MakeEstimator = Callable[[Examples], Estimator]


class Wrapper(Estimator):
    """An estimator that changes what another is fitted or validated on."""

    def __init__(self, train: Examples, inner: Estimator) -> None:
        super().__init__(train, inner.task)
        self.inner, self.grid = inner, inner.grid

    def calibration(self, outputs: Tensor, targets: np.ndarray) -> Calibration:
        return self.inner.calibration(outputs, targets)


class LinearEstimator(Estimator):
    """An estimator of a Head, which it fits on standardised features and targets."""

    softness = 0.0  # see Standardization

    def __init__(
        self,
        train: Examples,
        task: Task,
        settings: LinearSettings,
        start: Head | None,
        device: torch.device,
    ) -> None:
        super().__init__(train, task)
        self.settings, self.standard = settings, self.standardization(device)
        self.start = self.standard.from_head(start)
        self.prepare()

    def standardization(self, device: torch.device) -> Standardization:
        return Standardization(self.train, self.task, device, self.softness)

    @abstractmethod
    def prepare(self) -> None:
        """Sets the grid, and computes what all fits share."""

    @abstractmethod
    def solve(self, examples: Examples, grid: list[Params]) -> Iterable[Linear]:
        """The solution for each point of the grid."""

    def fit(self, examples: Examples, params: Params) -> Head:
        (linear,) = self.solve(examples, [params])
        return self.standard.to_head(linear)

    def validate(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        return (self.standard.outputs(x, held_out) for x in self.solve(fitting, self.grid))


class CrossFitted(Wrapper):
    """Validates each image with the features of a fold model that never saw its label."""

    def __init__(
        self, train: Examples, make: MakeEstimator, features: Sequence[Tensor], judges: np.ndarray
    ) -> None:
        """`features` has a matrix for each fold model, and `judges` indexes it for each example."""
        super().__init__(train, make(train))
        self._judges = judges
        self._by_fold_model = [make(replace(train, features=each)) for each in features]

    def fit(self, examples: Examples, params: Params) -> Model:
        return self.inner.fit(examples, params)

    def validate(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        judges, parts = self._judges[held_out.places], []
        for judge in np.unique(judges):
            estimator = self._by_fold_model[judge]
            features, judged = estimator.train.features, held_out.subset(judges == judge)
            pair = replace(fitting, features=features), replace(judged, features=features)
            parts.append(estimator.validate(*pair))
        order = np.argsort(np.argsort(judges, kind="stable"))
        return (torch.cat(pieces)[order] for pieces in zip(*parts, strict=True))
