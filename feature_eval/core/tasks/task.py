"""Task: the targets, loss, metrics and output columns of one kind of label."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.tasks.calibration import Calibration
from simclr.data import ImageSet
from simclr.manifest import Manifest

Columns = dict[str, list[Any]]  # a table's columns, by name


class TargetScale(NamedTuple):
    """A network learns (target - shift) / unit, so one learning rate suits any target scale."""

    shift: float = 0.0
    unit: float = 1.0

    def undo(self, outputs: Tensor) -> Tensor:
        return outputs if self == TargetScale() else outputs.double() * self.unit + self.shift


@dataclass(frozen=True)
class Task(ABC):
    """A kind of label. The defaults here are those of tasks with classes.

    Targets are an array with a row for each image, and outputs are a tensor [N, width].
    """

    classes: list[str] = field(default_factory=list)

    name: ClassVar[str]  # the value of the setting `task`
    main_metric: ClassVar[str]  # a key of `metrics`
    main_metric_title: ClassVar[str]
    constant_answer: ClassVar[str]  # describes the best constant prediction
    column: ClassVar[str] = "label"  # the name of the label column in a CSV file
    best_score: ClassVar[float] = 100
    worst_score: ClassVar[float] = 0
    score_format: ClassVar[str] = "{:.1f}%"
    gap_format: ClassVar[str] = "{:+.1f} points"
    output_dtype: ClassVar[torch.dtype] = torch.float32
    tolerance: ClassVar[float] = 1e-5  # the change in the loss at which L-BFGS stops

    # Reading targets

    @staticmethod
    def read_labels(manifest: Manifest) -> Manifest:
        """Converts the manifest's labels to the form that this task needs."""
        return manifest

    @classmethod
    @abstractmethod
    def from_images(cls, images: ImageSet) -> tuple[Self, np.ndarray]:
        """Returns the task and each image's target."""

    @classmethod
    @abstractmethod
    def from_values(
        cls, values: np.ndarray, names: list[str], origin: str
    ) -> tuple[Self, np.ndarray]:
        """Like `from_images`, for the targets of a feature file. `names` are its class names."""

    @classmethod
    def from_tensors(cls, values: np.ndarray, names: list[str]) -> tuple[Self, np.ndarray]:
        """Like `from_values`, but keeps the class numbers, which index a user's model's outputs."""
        return cls.from_values(values, [], "the data")

    @abstractmethod
    def is_labelled(self, targets: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def strata(self, targets: np.ndarray) -> np.ndarray:
        """An integer for each target, by which samples and folds are stratified."""

    @abstractmethod
    def cells(self, targets: np.ndarray) -> list[Any]:
        """The targets as a CSV file holds them."""

    def classes_in(self, targets: np.ndarray) -> list[str]:
        return []

    def convert_targets(self, targets: np.ndarray, theirs: Self) -> np.ndarray:
        """Renumbers targets from the classes of `theirs` to those of this task."""
        return targets

    # Fitting

    @property
    def width(self) -> int:
        """The number of a head's outputs."""
        return len(self.classes)

    @property
    def curvature(self) -> float:
        """The approximate second derivative of the loss, which preconditions L-BFGS."""
        return 1.0

    def target_scale(self, targets: np.ndarray) -> TargetScale:
        return TargetScale()

    def as_tensor(self, targets: np.ndarray, scale: TargetScale) -> Tensor:
        return torch.from_numpy(targets)

    def loss_inputs(self, outputs: Tensor) -> Tensor:
        return outputs

    @abstractmethod
    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def loss_and_gradient(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """For outputs [..., width, N]: the loss summed over N, and its gradient."""

    @abstractmethod
    def vote(self, similarities: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """The kNN outputs, given the similarities and the targets of the neighbours [N, k]."""

    def guess(self, targets: Tensor) -> Tensor:
        """The best constant output [1, width] for these targets."""
        return self.vote(torch.zeros(1, len(targets)), targets[None], 1.0)

    def calibration(self, outputs: Tensor, targets: np.ndarray) -> Calibration:
        """Fits a calibration to the outputs on held-out images."""
        return Calibration()

    # Scoring

    @abstractmethod
    def batch_metrics(
        self, outputs: Tensor, targets: Tensor, scale: TargetScale
    ) -> dict[str, Tensor]:
        """The metrics to log for a training batch, as tensors on its device."""

    @abstractmethod
    def selection_metrics(self, outputs: Tensor, targets: np.ndarray) -> dict[str, float]:
        """The `loss`, and for classes the main metric. This is cheaper than `metrics`."""

    @abstractmethod
    def metrics(self, outputs: Tensor, targets: np.ndarray) -> dict[str, Any]:
        """The scores in results.json. Rates are in percent, and AUROC is from 0 to 1."""

    @abstractmethod
    def per_sample_scores(self, outputs: Tensor, targets: np.ndarray) -> np.ndarray:
        """A score for each image. Their mean is the main metric, and their spread its error."""

    def auroc(self, outputs: Tensor, targets: np.ndarray) -> dict[str, float]:
        """The mean one-vs-rest AUROC. `metrics` includes it only for two classes."""
        return {}

    @abstractmethod
    def mistakes(self, outputs: Tensor, targets: np.ndarray) -> tuple[Tensor, list[str]]:
        """The size of each output's error (0 if it is right), and a caption for its image."""

    # Predicting

    @abstractmethod
    def activate(self, outputs: Tensor) -> Tensor:
        """Probabilities or values [N, width]."""

    @abstractmethod
    def agree(self, outputs: Tensor, reference: Tensor) -> Tensor:
        """[N]: whether two models give the same answer."""

    def confidence(self, outputs: Tensor) -> Tensor:
        """[N]: the probability that the answer is right, for a task with classes."""
        return self.activate(outputs).amax(dim=1)

    @abstractmethod
    def average(self, outputs: Tensor) -> Tensor:
        """The output [width] whose activation is the mean of these outputs' activations."""

    @abstractmethod
    def columns(self, outputs: Tensor, top_k: int, all_scores: bool) -> Columns:
        """The columns that `predict` writes for these outputs."""
