"""Estimator: fits a model on features, for each point of a grid of hyperparameters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.examples import Examples
from feature_eval.core.head import Head
from feature_eval.core.settings import LinearSettings
from feature_eval.core.tasks.calibration import Calibration
from feature_eval.core.tasks.task import Task
from feature_eval.estimators.standardization import Standardization

Params = dict[str, Any]  # one point of a grid, such as {"weight_decay": 0.1}
Curves = list[tuple[str, int, float]]  # name, step and value, for TensorBoard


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

    def validate(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        """The outputs on `held_out` for each point of the grid. Override it to share work."""
        return (self.fit(fitting, params).outputs(held_out) for params in self.grid)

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
        return Standardization(self.train, self.task, device)

    @abstractmethod
    def prepare(self) -> None:
        """Sets the grid, and computes what all fits share."""
