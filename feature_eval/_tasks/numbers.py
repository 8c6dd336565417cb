"""Regression: one number for each image."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feature_eval._tasks.calibration import Calibration
from feature_eval._tasks.task import Task, Units, one_each
from simclr._data.image_set import ImageSet
from simclr._data.sources.catalog import Catalog
from simclr._errors import UserError

_FRACTIONS, _FEWEST_LABELS = (0.01, 0.1), 10


class Numbers(Task):
    """A target is a value, or NaN for none. Outputs are values [N, 1]."""

    name, column = "regression", "target"
    headline, headline_title, headline_format = "r2", "test R²", "{:.3f}"
    gap_format, full_marks = "{:+.3f}", 1
    is_augmented, tolerance = False, 1e-10

    def __str__(self) -> str:
        return "regression"

    @staticmethod
    def prepared(catalog: Catalog) -> Catalog:
        """Whole numbers are read as classes, until the task says that they are values."""
        if catalog.targets is None and catalog.labels:
            try:
                catalog.targets = np.array([label or "nan" for label in catalog.labels], np.float64)
            except ValueError as error:
                raise UserError(
                    "task=regression needs numbers, and the labels are names. Give a CSV with a "
                    "target column, or drop task."
                ) from error
            catalog.labels = None
        return catalog

    @classmethod
    def of_images(cls, images: ImageSet) -> tuple[Self, np.ndarray]:
        return cls(), images.targets

    @classmethod
    def of_values(
        cls, values: np.ndarray, names: list[str], origin: str
    ) -> tuple[Self, np.ndarray]:
        values = one_each(values, origin)
        try:
            values = np.where(values == "", "nan", values) if values.dtype.kind == "U" else values
            return cls(), (np.array([*names, "nan"])[values] if names else values).astype(float)
        except (ValueError, IndexError) as error:
            raise UserError(f"{origin} has classes, not numbers. Drop task=regression.") from error

    @classmethod
    def of_tensors(cls, values: np.ndarray, names: list[str]) -> tuple[Self, np.ndarray]:
        return cls(), one_each(values, "the data").astype(np.float64)

    def is_labelled(self, targets: np.ndarray) -> np.ndarray:
        return np.isfinite(targets)

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return np.zeros(len(targets), np.int64)

    def present(self, targets: np.ndarray) -> list[str]:
        return []

    def translated(self, targets: np.ndarray, theirs: Self) -> np.ndarray:
        return targets

    def budgets(self, labels: int, most: float) -> list[dict[str, Any]]:
        shares = (share for share in _FRACTIONS if _FEWEST_LABELS <= share * labels <= most)
        return [{"label_fraction": share} for share in shares]

    @property
    def width(self) -> int:
        return 1

    @property
    def curvature(self) -> float:
        return 1.0

    def units(self, targets: np.ndarray) -> Units:
        return Units(float(targets.mean()), float(targets.std()) or 1.0)

    def as_tensor(self, targets: np.ndarray, units: Units) -> Tensor:
        return torch.from_numpy((targets - units.shift) / units.unit).float()

    def guesses(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0]

    def loss(self, guesses: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(guesses, targets)

    def loss_and_residuals(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        residuals = outputs - targets
        return residuals.square().sum(dim=(-2, -1)) / 2, residuals

    def vote(self, similarities: Tensor, targets: Tensor, temperature: float) -> Tensor:
        weights = (similarities.double() / temperature).softmax(dim=1)
        return (weights * targets).sum(dim=1, keepdim=True)

    def calibration(self, outputs: Tensor, targets: np.ndarray) -> Calibration:
        return Calibration()

    def measure(self, outputs: Tensor, targets: Tensor, units: Units) -> dict[str, Tensor]:
        return {"train_mae": units.unit * (outputs[:, 0] - targets).abs().mean()}

    def merit(self, outputs: Tensor, targets: np.ndarray) -> dict[str, float]:
        return {"loss": float(np.mean(_errors(outputs, targets) ** 2))}

    def score(
        self, outputs: Tensor, targets: np.ndarray, groups: np.ndarray | None = None
    ) -> dict[str, Any]:
        squared, spread = self.merit(outputs, targets)["loss"], float(np.var(targets))
        return {
            "mae": float(np.abs(_errors(outputs, targets)).mean()),
            "rmse": squared**0.5,
            "r2": 1 - squared / spread if spread else float(squared == 0),
            "loss": squared,
        }

    def auroc(self, outputs: Tensor, targets: np.ndarray) -> dict[str, float]:
        return {}

    def intervals(self, marks: np.ndarray, groups: np.ndarray | None) -> dict[str, list[float]]:
        return {}

    def marks(self, outputs: Tensor, targets: np.ndarray) -> np.ndarray:
        return 1 - _errors(outputs, targets) ** 2 / (float(np.var(targets)) or 1.0)

    def account(self, results: dict[str, Any]) -> str:
        return (
            "A linear fit on this encoder's features is off by {mae:.3g} on average, over "
            "{n_test:,} test images. Its R² is {r2:.3f}, where 1 is perfect and 0 is no better "
            "than the mean."
        ).format_map(results)

    def mistakes(self, outputs: Tensor, targets: np.ndarray) -> tuple[Tensor, list[str]]:
        pairs = zip(targets, outputs[:, 0].tolist(), strict=True)
        captions = [f"is {truth:.4g}\nsaid {guess:.4g}" for truth, guess in pairs]
        return torch.from_numpy(np.abs(_errors(outputs, targets))), captions

    def shown(self, outputs: Tensor) -> Tensor:
        return outputs

    def average(self, outputs: Tensor) -> Tensor:
        return outputs.mean(dim=0)

    def cells(self, targets: np.ndarray) -> list[Any]:
        return [target if np.isfinite(target) else "" for target in targets.tolist()]

    def prediction_header(self, top_k: int, all_scores: bool) -> list[str]:
        if top_k > 1 or all_scores:
            raise UserError("this model regresses a value. Drop top_k and all_scores.")
        return ["value"]

    def predictions(self, outputs: Tensor, top_k: int, all_scores: bool) -> Iterator[list[Any]]:
        return ([float(f"{value:.7g}")] for value in outputs.flatten().tolist())


def _errors(outputs: Tensor, targets: np.ndarray) -> np.ndarray:
    return np.asarray(outputs.double().numpy().ravel() - targets)
