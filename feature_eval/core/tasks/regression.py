"""Regression: one number for each image."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feature_eval.core.tasks.task import Columns, TargetScale, Task, one_each
from simclr.data.image_set import ImageSet
from simclr.io.errors import UserError
from simclr.manifest import Manifest


class Regression(Task):
    """A target is a number, or NaN for no label. Outputs are values [N, 1]."""

    name, constant_answer, column = "regression", "the mean", "target"
    main_metric, main_metric_title = "r2", "R²"
    best_score, worst_score, score_format, gap_format = 1, -np.inf, "{:.3f}", "{:+.3f}"
    output_dtype = torch.float64  # a target such as a time stamp has more digits than float32
    tolerance = 1e-10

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
        values = one_each(values, origin)
        try:
            values = np.where(values == "", "nan", values) if values.dtype.kind == "U" else values
            return cls(), (np.array([*names, "nan"])[values] if names else values).astype(float)
        except (ValueError, IndexError) as error:
            raise UserError(f"{origin} has classes, not numbers. Drop task=regression.") from error

    def is_labelled(self, targets: np.ndarray) -> np.ndarray:
        return np.isfinite(targets)

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return np.zeros(len(targets), np.int64)

    @property
    def width(self) -> int:
        return 1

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
