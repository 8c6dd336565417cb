"""The three tasks: classification, multilabel classification and regression."""

from itertools import compress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feature_eval.core.tasks import calibration, metrics
from feature_eval.core.tasks.calibration import VOTE_SMOOTHING, Calibration
from feature_eval.core.tasks.task import Columns, TargetScale, Task
from simclr.data import ImageSet
from simclr.ingest import with_label_sets
from simclr.io.console import some
from simclr.io.errors import UserError
from simclr.labels import SEPARATOR, LabelSets, cell_of, in_class_order
from simclr.manifest import Manifest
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
        values = _one_each(values, origin)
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
        values = _one_each(values, "the data")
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
        return calibration.temperature_scaling(outputs, torch.from_numpy(targets))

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
        return scores | metrics.classification_metrics(outputs, targets, self.classes)

    def auroc(self, outputs: Tensor, targets: np.ndarray) -> dict[str, float]:
        is_true = targets[:, None] == np.arange(self.width)
        return metrics.mean_auroc(outputs.double().log_softmax(1), is_true)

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
        return columns | _score_columns(self.classes, probabilities) if all_scores else columns


class Multilabel(Task):
    """Any number of classes for each image. Outputs are logits.

    A target is a row with a 1 or a 0 for each class, or of -1 for an image without a label.
    """

    name, constant_answer = "multilabel", "the same labels"
    main_metric, main_metric_title = "map", "mean average precision"
    curvature = 0.1
    read_labels = staticmethod(with_label_sets)

    def __str__(self) -> str:
        return f"{len(self.classes):,} classes, any number an image"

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
        padded = np.pad(targets, ((0, 0), (0, 1)))  # zeros for the classes that they lack
        ours = padded[:, [positions.get(name, -1) for name in self.classes]]
        ours[~theirs.is_labelled(targets)] = -1
        return ours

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
        return calibration.platt_scaling(outputs, targets)

    def batch_metrics(
        self, outputs: Tensor, targets: Tensor, scale: TargetScale
    ) -> dict[str, Tensor]:
        said = outputs > 0
        total = (said.sum() + targets.sum()).clamp(min=1)
        return {"train_micro_f1": 200 * (said * targets).sum() / total}

    def selection_metrics(self, outputs: Tensor, targets: np.ndarray) -> dict[str, float]:
        loss = float(self.loss(outputs.float(), torch.from_numpy(targets)))
        return {"map": metrics.mean_average_precision(outputs, targets), "loss": loss}

    def metrics(self, outputs: Tensor, targets: np.ndarray) -> dict[str, Any]:
        scores = self.selection_metrics(outputs, targets)
        return scores | metrics.multilabel_metrics(outputs, targets, self.classes)

    def auroc(self, outputs: Tensor, targets: np.ndarray) -> dict[str, float]:
        return metrics.mean_auroc(outputs, targets == 1)

    def per_sample_scores(self, outputs: Tensor, targets: np.ndarray) -> np.ndarray:
        return metrics.per_sample_precision(outputs, targets)

    def mistakes(self, outputs: Tensor, targets: np.ndarray) -> tuple[Tensor, list[str]]:
        def listed(row: list[Any]) -> str:
            return some(list(compress(self.classes, row)), 4) or "none"

        pairs = zip(targets.tolist(), (outputs > 0).tolist(), strict=True)
        captions = [f"is {listed(truth)}\nsaid {listed(said)}" for truth, said in pairs]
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
        columns = {"class": said, "confidence": self.confidence(outputs).numpy().round(6).tolist()}
        probabilities = self.activate(outputs).numpy().round(6)
        return columns | _score_columns(self.classes, probabilities) if all_scores else columns


class Regression(Task):
    """A target is a number, or NaN for no label. Outputs are values [N, 1]."""

    name, constant_answer, column = "regression", "the mean", "target"
    main_metric, main_metric_title = "r2", "R²"
    best_score, worst_score, score_format, gap_format = 1, -np.inf, "{:.3f}", "{:+.3f}"
    output_dtype = torch.float64  # a target such as a time stamp has more digits than float32
    tolerance = 1e-10
    width = 1

    def __str__(self) -> str:
        return "regression"

    @staticmethod
    def read_labels(manifest: Manifest) -> Manifest:
        """Converts labels that were read as classes, such as whole numbers, to targets."""
        if manifest.targets is None and manifest.labels:
            try:
                targets = np.array([label or "nan" for label in manifest.labels], np.float64)
            except ValueError as error:
                raise UserError(
                    "task=regression needs numbers, and the labels are names. Give a CSV with a "
                    "target column, or drop task."
                ) from error
            return manifest.with_columns(labels=None, targets=targets)
        return manifest

    @classmethod
    def from_images(cls, images: ImageSet) -> tuple[Self, np.ndarray]:
        return cls(), images.targets

    @classmethod
    def from_values(
        cls, values: np.ndarray, names: list[str], origin: str
    ) -> tuple[Self, np.ndarray]:
        values = _one_each(values, origin)
        try:
            values = np.where(values == "", "nan", values) if values.dtype.kind == "U" else values
            return cls(), (np.array([*names, "nan"])[values] if names else values).astype(float)
        except (ValueError, IndexError) as error:
            raise UserError(f"{origin} has classes, not numbers. Drop task=regression.") from error

    def is_labelled(self, targets: np.ndarray) -> np.ndarray:
        return np.isfinite(targets)

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return np.zeros(len(targets), np.int64)

    def target_scale(self, targets: np.ndarray) -> TargetScale:
        return TargetScale(float(targets.mean()), float(targets.std()) or 1.0)

    def as_tensor(self, targets: np.ndarray, scale: TargetScale) -> Tensor:
        return torch.from_numpy((targets - scale.shift) / scale.unit).float()

    def loss_inputs(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0]

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(inputs, targets)

    def loss_and_gradient(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        residuals = outputs - targets
        return residuals.square().sum(dim=(-2, -1)) / 2, residuals

    def vote(self, similarities: Tensor, targets: Tensor, temperature: float) -> Tensor:
        weights = (similarities.double() / temperature).softmax(dim=1)
        return (weights * targets).sum(dim=1, keepdim=True)

    def batch_metrics(
        self, outputs: Tensor, targets: Tensor, scale: TargetScale
    ) -> dict[str, Tensor]:
        return {"train_mae": scale.unit * (outputs[:, 0] - targets).abs().mean()}

    def selection_metrics(self, outputs: Tensor, targets: np.ndarray) -> dict[str, float]:
        return {"loss": float(np.mean(_errors(outputs, targets) ** 2))}

    def metrics(self, outputs: Tensor, targets: np.ndarray) -> dict[str, Any]:
        squared, spread = self.selection_metrics(outputs, targets)["loss"], float(np.var(targets))
        return {
            "mae": float(np.abs(_errors(outputs, targets)).mean()),
            "rmse": squared**0.5,
            "r2": 1 - squared / spread if spread else float(squared == 0),
            "loss": squared,
        }

    def per_sample_scores(self, outputs: Tensor, targets: np.ndarray) -> np.ndarray:
        return 1 - _errors(outputs, targets) ** 2 / (float(np.var(targets)) or 1.0)

    def mistakes(self, outputs: Tensor, targets: np.ndarray) -> tuple[Tensor, list[str]]:
        pairs = zip(targets, outputs[:, 0].tolist(), strict=True)
        captions = [f"is {truth:.4g}\nsaid {guess:.4g}" for truth, guess in pairs]
        return torch.from_numpy(np.abs(_errors(outputs, targets))), captions

    def activate(self, outputs: Tensor) -> Tensor:
        return outputs

    def agree(self, outputs: Tensor, reference: Tensor) -> Tensor:
        """Whether they differ by at most a quarter of the reference's standard deviation."""
        return (outputs - reference).abs()[:, 0] <= reference.std(correction=0) / 4

    def average(self, outputs: Tensor) -> Tensor:
        return outputs.mean(dim=0)

    def cells(self, targets: np.ndarray) -> list[Any]:
        return [target if np.isfinite(target) else "" for target in targets.tolist()]

    def columns(self, outputs: Tensor, top_k: int, all_scores: bool) -> Columns:
        if top_k > 1 or all_scores:
            raise UserError("this model regresses a value. Drop top_k and all_scores.")
        return {"value": outputs[:, 0].tolist()}


def _errors(outputs: Tensor, targets: np.ndarray) -> np.ndarray:
    return np.asarray(outputs.double().numpy().ravel() - targets)


def _score_columns(classes: list[str], probabilities: np.ndarray) -> Columns:
    return {f"score_{name}": probabilities[:, at].tolist() for at, name in enumerate(classes)}


def _one_each(values: np.ndarray, origin: str) -> np.ndarray:
    """Flattens the values to [N], and refuses more than one target for each image."""
    if values.size != len(values):
        raise UserError(
            f"{origin} has {values.size // len(values)} targets for each image. Give one, or set "
            "task=multilabel if they are a 1 or a 0 for each class."
        )
    return values.ravel()
