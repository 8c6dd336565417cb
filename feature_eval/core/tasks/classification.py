"""Classification: one class for each image."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feature_eval.core.tasks.calibration import VOTE_SMOOTHING, Calibration, temperature_scaling
from feature_eval.core.tasks.intervals import accuracy_interval
from feature_eval.core.tasks.metrics import classification_metrics, mean_auroc
from feature_eval.core.tasks.task import Columns, TargetScale, Task, one_each
from simclr.data.image_set import ImageSet
from simclr.io.errors import UserError
from simclr.labels import in_class_order
from simclr.neighbours import votes


class Classification(Task):
    """A target is an index into `classes`, or -1 for no label. Outputs are logits."""

    name, constant_answer = "classification", "the commonest class"
    main_metric, main_metric_title = "top1", "accuracy"

    def __str__(self) -> str:
        return f"{len(self.classes):,} classes"

    @classmethod
    def from_images(cls, images: ImageSet) -> tuple[Self, np.ndarray]:
        return cls(images.classes), images.labels

    @classmethod
    def from_values(
        cls, values: np.ndarray, names: list[str], origin: str
    ) -> tuple[Self, np.ndarray]:
        """If there are `names`, the values are indices into them."""
        values = one_each(values, origin)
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
    def from_tensors(cls, values: np.ndarray, names: list[str]) -> tuple[Self, np.ndarray]:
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

    def classes_in(self, targets: np.ndarray) -> list[str]:
        return self.cells(np.unique(targets[targets >= 0]))

    def convert_targets(self, targets: np.ndarray, theirs: Self) -> np.ndarray:
        positions = {name: position for position, name in enumerate(self.classes)}
        return np.array([*(positions.get(name, -1) for name in theirs.classes), -1])[targets]

    @property
    def curvature(self) -> float:
        return 0.5 / self.width

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(inputs, targets)

    def loss_and_gradient(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logs = outputs.log_softmax(dim=-2)
        truth = targets.expand(*outputs.shape[:-2], 1, -1)
        loss = -logs.gather(-2, truth).sum(dim=(-2, -1))
        # Clamped, since CPUs are slow on denormals.
        probabilities = logs.clamp_(min=-40).exp_()
        return loss, probabilities.scatter_add_(-2, truth, probabilities.new_full(truth.shape, -1))

    def vote(self, similarities: Tensor, targets: Tensor, temperature: float) -> Tensor:
        shares = votes(similarities, targets, self.width, temperature)
        return (shares + VOTE_SMOOTHING / self.width).log()

    def calibration(self, outputs: Tensor, targets: np.ndarray) -> Calibration:
        return temperature_scaling(outputs, torch.from_numpy(targets))

    def batch_metrics(
        self, outputs: Tensor, targets: Tensor, scale: TargetScale
    ) -> dict[str, Tensor]:
        return {"train_top1": 100 * (outputs.argmax(dim=1) == targets).float().mean()}

    def selection_metrics(self, outputs: Tensor, targets: np.ndarray) -> dict[str, float]:
        truth = torch.from_numpy(targets)
        top1 = 100 * int((outputs.argmax(dim=1) == truth).sum()) / len(truth)
        return {"top1": top1, "loss": float(self.loss(outputs, truth))}

    def metrics(self, outputs: Tensor, targets: np.ndarray) -> dict[str, Any]:
        scores = self.selection_metrics(outputs, targets)
        return scores | classification_metrics(outputs, targets, self.classes)

    def auroc(self, outputs: Tensor, targets: np.ndarray) -> dict[str, float]:
        is_true = targets[:, None] == np.arange(self.width)
        return mean_auroc(outputs.double().log_softmax(1), is_true)

    def interval(self, scores: np.ndarray, groups: np.ndarray | None) -> list[float]:
        return accuracy_interval(scores, groups)

    def per_sample_scores(self, outputs: Tensor, targets: np.ndarray) -> np.ndarray:
        return np.asarray(100.0 * (outputs.argmax(dim=1).numpy() == targets))

    def mistakes(self, outputs: Tensor, targets: np.ndarray) -> tuple[Tensor, list[str]]:
        probabilities, guesses = self.activate(outputs).max(dim=1)
        rows = zip(self.cells(targets), self.cells(guesses.numpy()), probabilities, strict=True)
        captions = [f"is {truth}\nsaid {guess} ({float(x):.0%})" for truth, guess, x in rows]
        return outputs.amax(dim=1) - outputs[range(len(targets)), targets], captions

    def activate(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=1)

    def agree(self, outputs: Tensor, reference: Tensor) -> Tensor:
        return outputs.argmax(dim=1) == reference.argmax(dim=1)

    def average(self, outputs: Tensor) -> Tensor:
        return outputs.log_softmax(dim=1).logsumexp(dim=0).log_softmax(dim=0)

    def cells(self, targets: np.ndarray) -> list[Any]:
        return [self.classes[target] if target >= 0 else "" for target in targets.tolist()]

    def columns(self, outputs: Tensor, top_k: int, all_scores: bool) -> Columns:
        probabilities, columns = self.activate(outputs.double()).numpy().round(6), Columns()
        for rank, labels in enumerate(outputs.topk(min(top_k, self.width)).indices.T.numpy(), 1):
            suffix = f"_{rank}" if rank > 1 else ""
            columns[f"class{suffix}"] = self.cells(labels)
            columns[f"confidence{suffix}"] = probabilities[np.arange(len(labels)), labels].tolist()
        return columns | (self._score_columns(probabilities) if all_scores else {})
