"""Classifier: encoders and a head, which predict, save, load and export as one."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from feature_eval._head import Head, read_model_file
from feature_eval._inputs import with_fixed_size
from feature_eval._tasks.task import Columns
from simclr._config.dataset import DatasetSettings
from simclr._console import say, some
from simclr._errors import UserError
from simclr._export.exporter import write_export
from simclr._models.encoder import Encoder, embed_readable
from simclr._models.loading import adjusted
from simclr._models.weights import Weights
from simclr._runs.run_folder import RunFolder
from simclr._tensor_files import save_tensors

OK, UNREADABLE = "ok", "unreadable"


@dataclass(frozen=True, repr=False)
class Classifier:
    """What a probe, a fine-tune or a fit saves. Several threads may use one at once."""

    weights: Weights
    head: Head

    @classmethod
    def load(cls, folder: str | os.PathLike[str], dataset: DatasetSettings) -> Self:
        """Opens a saved one. Any preprocessing that `dataset` states replaces its own."""
        name = os.fspath(folder)
        path, content = read_model_file(name)
        head = Head.from_content(content, name)
        if "backbone" not in content:
            raise UserError(
                f"{name} was fitted on feature files, so it holds no encoder. Fit it again with "
                "--ckpt, or score it on features with score_only=true."
            )
        weights = adjusted(Weights.from_content(content, str(path)), dataset)
        return cls(with_fixed_size(weights), head)

    def to_content(self) -> dict[str, Any]:
        return self.weights.to_content() | self.head.to_content()

    def save(self, folder: Path) -> None:
        save_tensors(self.to_content(), RunFolder(folder).model)

    def export(self, path: Path) -> None:
        """Writes an ONNX file that gives, for decoded images, what `predict` gives."""
        head = OnnxHead(self.head)
        metadata = {"task": self.head.task.name, "classes": json.dumps(self.classes)}
        write_export(self.weights, "onnx", path, head, metadata)
        classes = f", of {some(self.classes, 10)}" if self.classes else ""
        say(f"Its outputs are `features` and `{head.output_name}`{classes}.")
        if self.head.query is not None:
            say("It was fitted on whole groups: give it the images of one group as one batch.")

    def __repr__(self) -> str:
        return f"Classifier({self.weights.origin}: {self.head.task})"

    @property
    def classes(self) -> list[str]:
        """The names, in the order of the outputs. Regression has none."""
        return list(self.head.task.classes)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.weights)

    def probabilities(self, images: Any) -> Tensor:
        """[N, classes], for a folder, or one or many paths, PIL images or arrays."""
        if not self.classes:
            raise UserError("this model regresses a value. Call predict, and read `value`.")
        return self.head.task.activate(self.head(self.encoder.embed(images)))

    def predict(
        self, images: Any, *, top_k: int = 1, all_scores: bool = False
    ) -> list[dict[str, Any]]:
        """A dict for each image, with the columns that the command `predict` writes."""
        if top_k < 1:
            raise UserError(f"top_k is {top_k}. Give 1 or more.")
        features, names, errors = embed_readable(self.encoder, images)
        is_readable = ~np.isin(np.arange(len(names)), list(errors))
        answers = self.head.task.columns(self.head(features), top_k, all_scores)
        columns = {"path": names, **with_gaps(answers, is_readable), **status(is_readable)}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


class OnnxHead(nn.Module):
    """Maps features to probabilities or values. A head for groups takes them as one group."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head, name = head, "probabilities" if head.task.classes else "value"
        self.output_name = name if head.query is None else f"group_{name}"

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        if self.head.query is not None:
            features = features.double()
            features = (self.head.query.double() @ features.T).softmax(dim=1) @ features
        return {self.output_name: self.head.task.activate(self.head(features))}


def with_gaps(columns: Columns, is_readable: np.ndarray) -> Columns:
    """Columns of the readable images, with None for each of the others."""

    def spread(values: list[Any]) -> list[Any]:
        remaining = iter(values)
        return [next(remaining) if is_there else None for is_there in is_readable.tolist()]

    return {name: spread(values) for name, values in columns.items()}


def status(is_readable: np.ndarray) -> Columns:
    return {"status": np.where(is_readable, OK, UNREADABLE).tolist()}
