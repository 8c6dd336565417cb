"""Classification: one class for each image."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feature_eval._tasks.calibration import SPARE_VOTE, Calibration, temperature_for
from feature_eval._tasks.intervals import accuracy_interval
from feature_eval._tasks.rates import auroc_of, rates_of
from feature_eval._tasks.task import Task, Units, one_each
from simclr._console import notice
from simclr._data.image_set import ImageSet
from simclr._data.sources.catalog import Catalog
from simclr._data.sources.labels import SEPARATOR, in_class_order
from simclr._errors import UserError
from simclr._monitor.knn import votes

_LABELS_A_CLASS = (1, 5, 25, 100)


class Classes(Task):
    """A target is a position in `classes`, or -1 for none. Outputs are logits."""

    name, column = "classification", "label"
    headline, headline_title, headline_format = "top1", "test accuracy, %", "{:.1f}%"
    gap_format, full_marks = "{:+.1f} points", 100
    is_augmented, tolerance = True, 1e-5

    def __str__(self) -> str:
        return f"{len(self.classes):,} classes"

    @staticmethod
    def prepared(catalog: Catalog) -> Catalog:
        _notice_sets(set(catalog.labels or ()))
        return catalog

    @classmethod
    def of_images(cls, images: ImageSet) -> tuple[Self, np.ndarray]:
        return cls(images.classes), images.labels

    @classmethod
    def of_values(
        cls, values: np.ndarray, names: list[str], origin: str
    ) -> tuple[Self, np.ndarray]:
        task, targets = cls.named_by(one_each(values, origin), names, origin)
        _notice_sets(task.classes)
        return task, targets

    @classmethod
    def named_by(cls, values: np.ndarray, names: list[str], origin: str) -> tuple[Self, np.ndarray]:
        """If there are `names`, the values are positions among them."""
        if values.dtype.kind == "U":
            names = in_class_order(set(values.tolist()) - {""})
            positions = {name: position for position, name in enumerate(names)}
            return cls(names), np.array([positions.get(name, -1) for name in values.tolist()])
        if (np.nan_to_num(values) % 1).any():
            raise UserError(
                f"{origin} has targets that are not whole numbers. Set task=regression."
            )
        labels = np.nan_to_num(values.astype(np.float64), nan=-1).astype(np.int64)
        if labels.min() < -1 or (names and labels.max() >= len(names)):
            raise UserError(
                f"{origin} has targets from {labels.min()} to {labels.max()}. Each must be the "
                "position of a class, from 0, or -1 for none."
            )
        if names:
            return cls(names), labels
        present = np.unique(labels[labels >= 0])
        renumbered = np.where(labels < 0, -1, np.searchsorted(present, labels))
        return cls(list(map(str, present))), renumbered

    @classmethod
    def of_tensors(cls, values: np.ndarray, names: list[str]) -> tuple[Self, np.ndarray]:
        values = one_each(values, "the data")
        if (values < 0).any() or (values % 1).any():
            raise UserError(
                "classes must be whole numbers from 0. For values, set task='regression'."
            )
        unnamed = map(str, range(len(names), int(values.max()) + 1))
        return cls([*names, *unnamed]), values.astype(np.int64)

    def is_labelled(self, targets: np.ndarray) -> np.ndarray:
        return targets >= 0

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def present(self, targets: np.ndarray) -> list[str]:
        return self.cells(np.unique(targets[targets >= 0]))

    def translated(self, targets: np.ndarray, theirs: Self) -> np.ndarray:
        positions = {name: position for position, name in enumerate(self.classes)}
        return np.array([*(positions.get(name, -1) for name in theirs.classes), -1])[targets]

    def budgets(self, labels: int, most: float) -> list[dict[str, Any]]:
        counts = (count for count in _LABELS_A_CLASS if count * self.width <= most)
        return [{"labels_per_class": count} for count in counts]

    @property
    def width(self) -> int:
        return len(self.classes)

    @property
    def curvature(self) -> float:
        return 0.5 / self.width

    def units(self, targets: np.ndarray) -> Units:
        return Units()

    def as_tensor(self, targets: np.ndarray, units: Units) -> Tensor:
        return torch.from_numpy(targets)

    def guesses(self, outputs: Tensor) -> Tensor:
        return outputs

    def loss(self, guesses: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(guesses, targets)

    def loss_and_residuals(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logs = outputs.log_softmax(dim=-2)
        truth = targets.expand(*outputs.shape[:-2], 1, -1)
        loss = -logs.gather(-2, truth).sum(dim=(-2, -1))
        # Clamped, since a CPU is slow on denormals.
        chances = logs.clamp_(min=-40).exp_()
        return loss, chances.scatter_add_(-2, truth, chances.new_full(truth.shape, -1))

    def vote(self, similarities: Tensor, targets: Tensor, temperature: float) -> Tensor:
        shares = votes(similarities, targets, self.width, temperature)
        return (shares + SPARE_VOTE / self.width).log()

    def calibration(self, outputs: Tensor, targets: np.ndarray) -> Calibration:
        return temperature_for(outputs, torch.from_numpy(targets))

    def measure(self, outputs: Tensor, targets: Tensor, units: Units) -> dict[str, Tensor]:
        return {"train_top1": 100 * (outputs.argmax(dim=1) == targets).float().mean()}

    def merit(self, outputs: Tensor, targets: np.ndarray) -> dict[str, float]:
        truth = torch.from_numpy(targets)
        top1 = 100 * int((outputs.argmax(dim=1) == truth).sum()) / len(truth)
        return {"top1": top1, "loss": float(self.loss(outputs, truth))}

    def score(
        self, outputs: Tensor, targets: np.ndarray, groups: np.ndarray | None = None
    ) -> dict[str, Any]:
        interval = self.intervals(self.marks(outputs, targets), groups)
        return self.merit(outputs, targets) | interval | rates_of(outputs, targets, self.classes)

    def auroc(self, outputs: Tensor, targets: np.ndarray) -> dict[str, float]:
        return auroc_of(outputs.double().log_softmax(1), targets[:, None] == np.arange(self.width))

    def intervals(self, marks: np.ndarray, groups: np.ndarray | None) -> dict[str, list[float]]:
        return {"top1_interval": accuracy_interval(marks, groups)}

    def marks(self, outputs: Tensor, targets: np.ndarray) -> np.ndarray:
        return np.asarray(100.0 * (outputs.argmax(dim=1).numpy() == targets))

    def account(self, results: dict[str, Any]) -> str:
        return (
            "A simple classifier on this encoder's features gets {top1:.1f}% of {n_test:,} test "
            "images right (95% interval: {top1_interval[0]:.1f} to {top1_interval[1]:.1f})."
        ).format_map(results)

    def mistakes(self, outputs: Tensor, targets: np.ndarray) -> tuple[Tensor, list[str]]:
        chances, guesses = self.shown(outputs).max(dim=1)
        captions = [
            f"is {self.classes[truth]}\nsaid {self.classes[guess]} ({chance:.0%})"
            for truth, guess, chance in zip(
                targets, guesses.tolist(), chances.tolist(), strict=True
            )
        ]
        return outputs.amax(dim=1) - outputs[range(len(targets)), targets], captions

    def shown(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=1)

    def average(self, outputs: Tensor) -> Tensor:
        return outputs.log_softmax(dim=1).logsumexp(dim=0).log_softmax(dim=0)

    def cells(self, targets: np.ndarray) -> list[Any]:
        return [self.classes[target] if target >= 0 else "" for target in targets.tolist()]

    def prediction_header(self, top_k: int, all_scores: bool) -> list[str]:
        header = ["class", "confidence"]
        for place in range(2, min(top_k, self.width) + 1):
            header += [f"class_{place}", f"confidence_{place}"]
        return header + [f"score_{name}" for name in self.classes if all_scores]

    def predictions(self, outputs: Tensor, top_k: int, all_scores: bool) -> Iterator[list[Any]]:
        ranked = outputs.topk(min(top_k, self.width)).indices.tolist()
        everyone = np.round(self.shown(outputs.double()).numpy(), 6).tolist()
        for labels, chances in zip(ranked, everyone, strict=True):
            likeliest = [cell for label in labels for cell in (self.classes[label], chances[label])]
            yield likeliest + (chances if all_scores else [])


def _notice_sets(labels: Iterable[str]) -> None:
    if sets := sorted(label for label in labels if SEPARATOR in label):
        notice(
            f"a label such as {sets[0]} counts as one class. If it lists several, set "
            "task=multilabel"
        )
