"""Estimator: fits a head on examples, with any of a grid of settings."""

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
    """What an estimator gives: a Head, or the neighbours of kNN."""

    def outputs(self, examples: Examples) -> Tensor: ...

    def calibrated(self, calibration: Calibration) -> Self: ...


class Estimator(ABC):
    """A way to fit a model, made for one set of training examples."""

    def __init__(self, train: Examples, task: Task) -> None:
        self.train, self.task = train, task
        self.grid: list[Params] = [{}]
        self.patience: int | None = None  # stop after this many worse points of the grid in a row
        self.curves = Curves()  # of the last fit

    @abstractmethod
    def fit(self, examples: Examples, params: Params) -> Model:
        """Fits on the training examples, or on some of them."""

    def validate(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        """The outputs on `held_out` for each point of the grid. Override it to share their work."""
        return (self.fit(fitting, params).outputs(held_out) for params in self.grid)

    def calibration(self, outputs: Tensor, targets: np.ndarray) -> Calibration:
        """Fits one to what `validate` gave."""
        return self.task.calibration(outputs, targets)


MakeEstimator = Callable[[Examples], Estimator]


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
        """Sets the grid, and works out what all fits share."""
