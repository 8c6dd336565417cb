"""Classifier: an encoder and a head that predict, save, load and export together."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from feature_eval.core.head import Head
from feature_eval.core.novelty import Novelty
from feature_eval.core.tasks.task import Columns
from simclr.config.dataset import DatasetSettings
from simclr.data import CPU
from simclr.engine import choose_frozen_precision
from simclr.exporters import write_export
from simclr.io.console import print_notes, say, some
from simclr.io.errors import UserError
from simclr.io.fingerprints import fingerprint
from simclr.io.run_folder import RunFolder
from simclr.io.tensor_files import save_tensors
from simclr.models import (
    Encoder,
    Weights,
    adjusted,
    embed_readable,
    preprocessing_settings,
    read_saved,
    with_shared_copies,
)

OK, UNFAMILIAR, UNREADABLE = "ok", "unfamiliar", "unreadable"


@dataclass(frozen=True, repr=False)
class Classifier:
    """An encoder with a linear head, as `linear`, `finetune`, `fit` and `distill` save it.

    Open one with `load_classifier`. It preprocesses images as it did in training, and several
    threads may share it. `predict` and `probabilities` label images, and `classes` names the
    outputs. A model for `task=regression` is a Classifier without classes.

    Example:
        >>> classifier = feature_eval.load_classifier("runs/fit")
        >>> classifier.predict("new_images/a.jpg")[0]["class"]
    """

    weights: Weights
    head: Head
    novelty: Novelty | None = None  # None for regression, and in files from earlier releases
    scored_head: Head | None = None  # the head before `fit` refitted it with the test labels
    precision: str = "fp32"  # in which its encoder was scored

    @classmethod
    def load(cls, folder: str | os.PathLike[str], dataset: DatasetSettings) -> Self:
        """Opens a saved classifier. Any preprocessing that `dataset` sets replaces its own."""
        name = os.fspath(folder)
        path, content, notes = read_saved(name)
        head = Head.from_content(content, name)
        if "backbone" not in content:
            raise UserError(
                f"{name} was fitted on feature files, so it holds no encoder. Fit it again with "
                "--ckpt, or score it on features with score_only=true."
            )
        weights = adjusted(replace(Weights.from_content(content, str(path)), notes=notes), dataset)
        print_notes(weights.notes)
        scored = Head.from_content(content["scored"], name) if "scored" in content else None
        novelty = Novelty(**content["novelty"]) if "novelty" in content else None
        return cls(
            weights.with_fixed_size(), head, novelty, scored, content.get("scored_in", "fp32")
        )

    def to_content(self) -> dict[str, Any]:
        weights = replace(self.weights, backbone=with_shared_copies(self.weights.backbone))
        return weights.to_content() | self.beside_weights()

    def beside_weights(self) -> dict[str, Any]:
        """The entries that a model.pt has in addition to those of an encoder.pt."""
        novelty = self.novelty.to_content() if self.novelty else {}
        scored = {"scored": self.scored_head.to_content()} if self.scored_head else {}
        return self.head.to_content() | novelty | scored | {"scored_in": self.precision}

    def precision_on(self, device: torch.device) -> str:
        """The precision that was scored if the device is fast in it, and otherwise fp32."""
        is_fast = choose_frozen_precision("auto", device) == self.precision
        return self.precision if is_fast else "fp32"

    def as_scored(self) -> Self:
        """The classifier as it was scored, with a head that has not seen the test labels."""
        return replace(self, head=self.scored_head or self.head, scored_head=None)

    def digest(self) -> str:
        weight, bias = self.head.weight.numpy(), self.head.bias.numpy()
        return fingerprint(self.weights.digest(), weight, bias, *self.classes)

    def save(self, folder: Path) -> None:
        save_tensors(self.to_content(), RunFolder(folder).model)

    def export(self, path: Path, rewrite: Callable[[Path], str] | None = None) -> None:
        """Writes an ONNX file that gives, for decoded images, what `predict` gives."""
        head = OnnxHead(self.head, self.novelty)
        metadata = {"task": self.head.task.name, "classes": json.dumps(self.classes)}
        write_export(self.weights, "onnx", path, head, metadata, rewrite)
        classes = f", of {some(self.classes, 10)}" if self.classes else ""
        say(f"Its outputs are `features` and `{head.output_name}`{classes}.")
        if self.novelty:
            say("The last is `novelty`, which is above 1 for an unfamiliar image.")
        if self.head.query is not None:
            say("It was fitted on whole groups: give it the images of one group as one batch.")

    def __repr__(self) -> str:
        return f"Classifier({self.weights.origin}: {self.head.task})"

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the outputs. The list is empty for regression."""
        return list(self.head.task.classes)

    @cached_property
    def encoder(self) -> Encoder:
        """The encoder without the head, as `simclr.load_encoder` returns it."""
        return Encoder(self.weights)

    @cached_property
    def _as_scored_on_cpu(self) -> Encoder:
        precision = self.precision_on(CPU)
        return self.encoder if precision == "fp32" else Encoder(self.weights, precision)

    @property
    def _predicting(self) -> Encoder:
        """`encoder` if the user has taken it, perhaps to move it to a GPU."""
        return self.encoder if "encoder" in vars(self) else self._as_scored_on_cpu

    def probabilities(self, images: Any) -> Tensor:
        """Computes the probability of each class for each image.

        Args:
            images: A folder, a table, or one or many images, as for `Encoder.embed`.

        Returns:
            A tensor [N, len(classes)]. With `task=multilabel`, a row need not sum to 1.

        Example:
            >>> classifier.probabilities(["a.jpg", "b.jpg"]).argmax(dim=1)
        """
        if not self.classes:
            raise UserError("this model regresses a value. Call predict, and read `value`.")
        return self.head.task.activate(self.head(self._predicting.embed(images)))

    def predict(
        self, images: Any, *, top_k: int = 1, all_scores: bool = False
    ) -> list[dict[str, Any]]:
        """Labels images, as the command `predict` does.

        Args:
            images: A folder, a table, or one or many images, as for `Encoder.embed`.
            top_k: The number of classes to give for each image, the likeliest first.
            all_scores: Whether to add each class's probability, as `score_NAME`.

        Returns:
            A dict for each image, with `path`, `class`, `confidence`, `status` and `novelty`.
            For regression, `value` replaces the class and its confidence. `status` is `ok`,
            `unfamiliar` or `unreadable`, and an unreadable image has None for its answers.

        Example:
            >>> for row in classifier.predict("new_images", top_k=2):
            ...     print(row["path"], row["class"], row["class_2"], row["status"])
        """
        if top_k < 1:
            raise UserError(f"top_k is {top_k}. Give 1 or more.")
        features, names, errors = embed_readable(self._predicting, images)
        is_readable = ~np.isin(np.arange(len(names)), list(errors))
        outputs = self.head(features)
        columns = {
            "path": names,
            **with_gaps(self.head.task.columns(outputs, top_k, all_scores), is_readable),
            **status_columns(self.novelties(features, outputs), is_readable),
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def novelties(self, features: Tensor, outputs: Tensor) -> np.ndarray:
        """Each image's novelty, or NaN if this classifier has no novelty detector."""
        if not self.novelty:
            return np.full(len(features), np.nan)
        return self.novelty(features, self.head.task.confidence(outputs)).double().numpy()


def load_classifier(folder: str | os.PathLike[str], **preprocessing: Any) -> Classifier:
    """Opens the classifier that `linear`, `finetune`, `fit` or `distill` saved.

    Args:
        folder: That command's output folder, or the model.pt in it.
        **preprocessing: Settings such as `uint16_range`, which replace the saved ones. They are
            the keywords of `simclr.load_encoder`.

    Returns:
        A `Classifier`.

    Example:
        >>> feature_eval.load_classifier("runs/x/eval/linear").predict("new_images")
    """
    return Classifier.load(folder, preprocessing_settings(preprocessing))


class OnnxHead(nn.Module):
    """Maps features to probabilities or values. A head for groups pools the whole batch."""

    def __init__(self, head: Head, novelty: Novelty | None) -> None:
        super().__init__()
        self.novelty = novelty
        self.head, name = head, "probabilities" if head.task.classes else "value"
        self.output_name = name if head.query is None else f"group_{name}"

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        task, found = self.head.task, {}
        if self.novelty:
            found["novelty"] = self.novelty(features, task.confidence(self.head(features)))
        if self.head.query is not None:
            features = features.double()
            features = (self.head.query.double() @ features.T).softmax(dim=1) @ features
        return {self.output_name: task.activate(self.head(features)), **found}


def with_gaps(columns: Columns, is_readable: np.ndarray) -> Columns:
    """Expands columns that cover the readable images, with None for each unreadable one."""
    places = np.where(is_readable, is_readable.cumsum() - 1, -1).tolist()
    return {name: [x[at] if at >= 0 else None for at in places] for name, x in columns.items()}


def status_columns(novelties: np.ndarray, is_readable: np.ndarray) -> Columns:
    """The columns `status` and `novelty`, given the novelties of the readable images."""
    statuses = np.full(len(is_readable), UNREADABLE, object)
    statuses[is_readable] = np.where(novelties > 1, UNFAMILIAR, OK)
    known = [None if np.isnan(each) else round(each, 4) for each in novelties.tolist()]
    return {"status": statuses.tolist(), **with_gaps({"novelty": known}, is_readable)}
