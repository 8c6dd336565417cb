"""What a kind of label decides: its targets, head, loss, metrics and output columns."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor

from feature_eval._tasks.calibration import Calibration
from simclr._console import some, warn
from simclr._data.image_set import ImageSet
from simclr._data.sources.catalog import Catalog
from simclr._errors import UserError


class Units(NamedTuple):
    """A network learns (target - shift) / unit, so that rates need not suit the targets."""

    shift: float = 0.0
    unit: float = 1.0

    def restored(self, outputs: Tensor) -> Tensor:
        return outputs if self == Units() else outputs.double() * self.unit + self.shift


@dataclass(frozen=True)
class Task(ABC):
    """Targets are an array with a row for each image, and outputs a tensor [N, width]."""

    classes: list[str] = field(default_factory=list)

    name: ClassVar[str]  # as the setting `task` has it
    column: ClassVar[str]  # of a list
    headline: ClassVar[str]  # the metric that sums a result up
    headline_title: ClassVar[str]
    headline_format: ClassVar[str]
    gap_format: ClassVar[str]
    full_marks: ClassVar[float]  # the best headline there is
    is_augmented: ClassVar[bool]  # whether crops and flips can be trusted to keep the target
    tolerance: ClassVar[float]  # the change in the loss at which a linear fit ends

    # Reading targets

    @staticmethod
    @abstractmethod
    def prepared(catalog: Catalog) -> Catalog:
        """With its labels read as this task reads them."""

    @classmethod
    @abstractmethod
    def of_images(cls, images: ImageSet) -> tuple[Self, np.ndarray]: ...

    @classmethod
    @abstractmethod
    def of_values(
        cls, values: np.ndarray, names: list[str], origin: str
    ) -> tuple[Self, np.ndarray]:
        """From numbers or text [N] or [N, K]. Any `names` are those of the classes."""

    @classmethod
    @abstractmethod
    def of_tensors(cls, values: np.ndarray, names: list[str]) -> tuple[Self, np.ndarray]:
        """For a caller's model, whose outputs the values refer to as they are."""

    @abstractmethod
    def is_labelled(self, targets: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Whole numbers, each of which a sample should hold in proportion."""

    @abstractmethod
    def present(self, targets: np.ndarray) -> list[str]:
        """The classes that occur."""

    @abstractmethod
    def translated(self, targets: np.ndarray, theirs: Self) -> np.ndarray:
        """Another task's targets in this one's terms."""

    def check_splits(self, train: np.ndarray, other: np.ndarray, split: str) -> None:
        """Refuses a split whose classes have nothing in common with those of training."""
        learnt, scored = (dict.fromkeys(self.present(targets)) for targets in (train, other))
        unlearnt = [name for name in scored if name not in learnt]
        unscored = [name for name in learnt if name not in scored]
        if self.classes and len(unlearnt) == len(scored):
            raise UserError(
                f"the training and {split} splits share no class: one has {some(unscored)}, and "
                f"the other {some(unlearnt) or 'none'}. Give each class the same name in both."
            )
        if unlearnt:
            warn(
                f"these {split} classes have no training images, so they count as errors: "
                f"{some(unlearnt, 10)}"
            )
        if unscored:
            warn(f"these classes have no {split} images, so they go unjudged: {some(unscored, 10)}")

    @abstractmethod
    def budgets(self, labels: int, most: float) -> list[dict[str, Any]]:
        """Settings that draw ever more of so many labels, up to `most`."""

    # Fitting

    @property
    @abstractmethod
    def width(self) -> int:
        """The outputs of a head."""

    @property
    @abstractmethod
    def curvature(self) -> float:
        """Roughly, of the loss in each output."""

    @abstractmethod
    def units(self, targets: np.ndarray) -> Units: ...

    @abstractmethod
    def as_tensor(self, targets: np.ndarray, units: Units) -> Tensor: ...

    @abstractmethod
    def guesses(self, outputs: Tensor) -> Tensor:
        """The outputs as a loss takes them."""

    @abstractmethod
    def loss(self, guesses: Tensor, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def loss_and_residuals(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """For outputs [..., width, N]: the loss summed over N, and its gradient."""

    @abstractmethod
    def vote(self, similarities: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """Outputs, from the similarities and the targets of neighbours [N, k]."""

    @abstractmethod
    def calibration(self, outputs: Tensor, targets: np.ndarray) -> Calibration:
        """From the outputs on images that were not fitted on."""

    # Scoring

    @abstractmethod
    def measure(self, outputs: Tensor, targets: Tensor, units: Units) -> dict[str, Tensor]:
        """What to log about a training batch."""

    @abstractmethod
    def merit(self, outputs: Tensor, targets: np.ndarray) -> dict[str, float]:
        """The `loss`, and the headline if that says more. It is cheaper than `score`."""

    @abstractmethod
    def score(
        self, outputs: Tensor, targets: np.ndarray, groups: np.ndarray | None = None
    ) -> dict[str, Any]:
        """What results.json holds. Rates are in percent, and AUROC is from 0 to 1."""

    @abstractmethod
    def auroc(self, outputs: Tensor, targets: np.ndarray) -> dict[str, float]:
        """Of each class against the rest, which `score` gives only for two classes."""

    @abstractmethod
    def intervals(self, marks: np.ndarray, groups: np.ndarray | None) -> dict[str, list[float]]:
        """For the headline. The marks may be means over draws, and `groups` has each image's."""

    @abstractmethod
    def marks(self, outputs: Tensor, targets: np.ndarray) -> np.ndarray:
        """A number for each image. Their mean is the headline, and is as uncertain as that."""

    @abstractmethod
    def account(self, results: dict[str, Any]) -> str:
        """A probe's results in a sentence or two."""

    @abstractmethod
    def mistakes(self, outputs: Tensor, targets: np.ndarray) -> tuple[Tensor, list[str]]:
        """How wrong each output is, 0 if it is right, and a caption that says so."""

    # Writing

    @abstractmethod
    def shown(self, outputs: Tensor) -> Tensor:
        """What a user sees of them [N, width]."""

    @abstractmethod
    def average(self, outputs: Tensor) -> Tensor:
        """The output [width] that shows the mean of what these show."""

    @abstractmethod
    def cells(self, targets: np.ndarray) -> list[Any]:
        """As a list holds them."""

    @abstractmethod
    def prediction_header(self, top_k: int, all_scores: bool) -> list[str]: ...

    @abstractmethod
    def predictions(self, outputs: Tensor, top_k: int, all_scores: bool) -> Iterator[list[Any]]: ...


def one_each(values: np.ndarray, origin: str) -> np.ndarray:
    """For a task with one target an image."""
    if values.size != len(values):
        raise UserError(
            f"{origin} has {values.size // len(values)} targets for each image. Give one, or set "
            "task=multilabel if they are a 1 or a 0 for each class."
        )
    return values.ravel()
