"""Multilabel classification: a yes or a no for each class."""

from itertools import compress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feature_eval.core.tasks.calibration import VOTE_SMOOTHING, Calibration, platt_scaling
from feature_eval.core.tasks.classification import Classification
from feature_eval.core.tasks.metrics import (
    mean_auroc,
    mean_average_precision,
    multilabel_metrics,
    per_sample_precision,
)
from feature_eval.core.tasks.task import Columns, TargetScale, Task
from simclr.data.image_set import ImageSet
from simclr.ingest.labels import with_label_sets
from simclr.io.console import some
from simclr.io.errors import UserError
from simclr.labels import SEPARATOR, LabelSets, cell_of
from simclr.manifest import Manifest


class Multilabel(Task):
    """Any number of classes for each image. Outputs are logits.

    A target is a row with a 1 or a 0 for each class, or of -1 for an image without a label.
    """

    name, constant_answer = "multilabel", "the same labels"
    main_metric, main_metric_title = "map", "mean average precision"

    def __str__(self) -> str:
        return f"{len(self.classes):,} classes, any number an image"

    @staticmethod
    def read_labels(manifest: Manifest) -> Manifest:
        return with_label_sets(manifest)

    @classmethod
    def from_images(cls, images: ImageSet) -> tuple[Self, np.ndarray]:
        sets = images.manifest.label_sets or LabelSets.of_cells([""] * len(images.labels))
        return cls(sets.classes), sets.marks

    @classmethod
    def from_values(
        cls, values: np.ndarray, names: list[str], origin: str
    ) -> tuple[Self, np.ndarray]:
        if values.ndim == 1 or (values.dtype.kind == "U" and values.shape[1] == 1):
            named, positions = Classification.from_values(values.ravel(), names, origin)
            sets = LabelSets.of_cells(named.cells(positions))
            return cls(sets.classes), sets.marks
        if values.dtype.kind != "U":
            values = np.nan_to_num(values.astype(np.float32), nan=-1)
        has_none = (values == -1).all(axis=1)
        if not np.isin(values[~has_none], (0, 1)).all():
            raise UserError(
                f"{origin} has targets other than 1 and 0. Give one of these for each class, or a "
                "whole row of -1 for an image that is not labelled."
            )
        if names and len(names) != values.shape[1]:
            raise UserError(
                f"{origin} names {len(names)} classes, and its targets have {values.shape[1]} "
                "columns. Give a name for each column."
            )
        return cls(names or list(map(str, range(values.shape[1])))), values.astype(np.int8)

    @classmethod
    def from_tensors(cls, values: np.ndarray, names: list[str]) -> tuple[Self, np.ndarray]:
        values = values.reshape(len(values), -1)
        if not np.isin(values, (0, 1)).all():
            raise UserError("for task='multilabel', give each input a 1 or a 0 for each class.")
        return cls.from_values(values, names, "the data")

    def is_labelled(self, targets: np.ndarray) -> np.ndarray:
        return np.asarray((targets >= 0).any(axis=1))

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return LabelSets(self.classes, targets).strata()

    def classes_in(self, targets: np.ndarray) -> list[str]:
        return list(compress(self.classes, (targets == 1).any(axis=0)))

    def convert_targets(self, targets: np.ndarray, theirs: Self) -> np.ndarray:
        positions = {name: position for position, name in enumerate(theirs.classes)}
        padded = np.pad(
            targets, ((0, 0), (0, 1))
        )  # a column of zeros for the classes that they lack
        ours = padded[:, [positions.get(name, -1) for name in self.classes]]
        ours[~theirs.is_labelled(targets)] = -1
        return ours

    @property
    def curvature(self) -> float:
        return 0.1

    def as_tensor(self, targets: np.ndarray, scale: TargetScale) -> Tensor:
        return torch.from_numpy(targets).float()

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(inputs, targets.to(inputs.dtype))

    def loss_and_gradient(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        loss = (F.softplus(outputs) - outputs * targets.T).sum(dim=(-2, -1))
        # Clamped, since CPUs are slow on denormals.
        return loss, outputs.clamp(min=-40).sigmoid_().sub_(targets.T)

    def vote(self, similarities: Tensor, targets: Tensor, temperature: float) -> Tensor:
        weights = (similarities.double() / temperature).softmax(dim=1)
        # Summed in float64, so that neighbours that all agree give a tie.
        shares = (weights[:, None] @ targets.double())[:, 0].float()
        return ((shares + VOTE_SMOOTHING / 2) / (1 + VOTE_SMOOTHING)).logit()

    def calibration(self, outputs: Tensor, targets: np.ndarray) -> Calibration:
        return platt_scaling(outputs, targets)

    def batch_metrics(
        self, outputs: Tensor, targets: Tensor, scale: TargetScale
    ) -> dict[str, Tensor]:
        said = outputs > 0
        total = (said.sum() + targets.sum()).clamp(min=1)
        return {"train_micro_f1": 200 * (said * targets).sum() / total}

    def selection_metrics(self, outputs: Tensor, targets: np.ndarray) -> dict[str, float]:
        loss = float(self.loss(outputs.float(), torch.from_numpy(targets)))
        return {"map": mean_average_precision(outputs.float().numpy(), targets), "loss": loss}

    def metrics(self, outputs: Tensor, targets: np.ndarray) -> dict[str, Any]:
        scores = self.selection_metrics(outputs, targets)
        return scores | multilabel_metrics(outputs, targets, self.classes)

    def auroc(self, outputs: Tensor, targets: np.ndarray) -> dict[str, float]:
        return mean_auroc(outputs, targets == 1)

    def per_sample_scores(self, outputs: Tensor, targets: np.ndarray) -> np.ndarray:
        return per_sample_precision(outputs.float().numpy(), targets)

    def mistakes(self, outputs: Tensor, targets: np.ndarray) -> tuple[Tensor, list[str]]:
        captions = [
            f"is {self._listed(truth)}\nsaid {self._listed(said)}"
            for truth, said in zip(targets.tolist(), (outputs > 0).tolist(), strict=True)
        ]
        return (outputs * (1 - 2 * torch.from_numpy(targets))).clamp(min=0).sum(dim=1), captions

    def activate(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def confidence(self, outputs: Tensor) -> Tensor:
        """The probability of the whole predicted set, treating the classes as independent."""
        return self.activate(outputs.abs()).prod(dim=1)

    def agree(self, outputs: Tensor, reference: Tensor) -> Tensor:
        return ((outputs > 0) == (reference > 0)).all(dim=1)

    def average(self, outputs: Tensor) -> Tensor:
        return F.logsigmoid(outputs).logsumexp(dim=0) - F.logsigmoid(-outputs).logsumexp(dim=0)

    def cells(self, targets: np.ndarray) -> list[Any]:
        return [
            cell_of(list(compress(self.classes, row)) if is_labelled else None)
            for row, is_labelled in zip(targets.tolist(), self.is_labelled(targets), strict=True)
        ]

    def columns(self, outputs: Tensor, top_k: int, all_scores: bool) -> Columns:
        if top_k > 1:
            raise UserError(
                "this model gives every class that it finds likely. Drop top_k, and set "
                "all_scores=true to see the others."
            )
        outputs = outputs.double()
        said = [SEPARATOR.join(compress(self.classes, row)) for row in (outputs > 0).tolist()]
        confidences = self.confidence(outputs).numpy().round(6).tolist()
        scores = self._score_columns(self.activate(outputs).numpy().round(6)) if all_scores else {}
        return {"class": said, "confidence": confidences, **scores}

    def _listed(self, row: list[Any]) -> str:
        return some(list(compress(self.classes, row)), 4) or "none"
