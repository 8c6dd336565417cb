"""A linear head on an encoder's features: what a probe and a fine-tune both save."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from feature_eval._tasks import TASKS, Calibration, Classes, Numbers, Task
from simclr._console import some
from simclr._errors import UserError
from simclr._models.architecture import is_hub_name
from simclr._models.loading import joined_names, locate, read_content
from simclr._tensor_files import FORMAT, check_version, is_simclr_file


@dataclass(frozen=True)
class Head:
    weight: Tensor  # [classes, D], or [1, D] for regression; it takes the features as they are
    bias: Tensor
    classes: list[str] | None  # empty for regression; None if its file does not say
    fitted_on: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # digests
    name: str = ""  # for messages
    input_shape: tuple[int, int, int] | None = None  # of the encoder, where its file has one
    kind: type[Task] | None = None  # None if its file does not say
    pooling: Tensor | None = None  # for a model of groups: the attention's query [width, D]

    @classmethod
    def of(cls, task: Task, weight: Tensor, bias: Tensor, fitted_on: ArrayLike = ()) -> "Head":
        return cls(weight, bias, task.classes, np.asarray(fitted_on, np.int64), kind=type(task))

    @property
    def task(self) -> Task:
        kind = self.kind or (Classes if len(self.weight) > 1 else Numbers)
        return kind(self.classes or [])

    def __call__(self, features: Tensor) -> Tensor:
        # In float64, since features with a large mean would otherwise cancel against the bias.
        weight, bias = self.weight.double(), self.bias.double()
        return torch.addmm(bias, features.double(), weight.T).float()

    def calibrated(self, calibration: Calibration) -> "Head":
        return replace(self, weight=self.weight * calibration.scale, bias=calibration(self.bias))

    def to_content(self) -> dict[str, Any]:
        tensors = {
            "weight": self.weight.contiguous(),
            "bias": self.bias,
            "fitted_on": torch.from_numpy(self.fitted_on),
        }
        predictor = {"task": self.task.name, "classes": self.classes, **tensors}
        pooling = {} if self.pooling is None else {"pooling": {"query": self.pooling}}
        return FORMAT | {"predictor": predictor} | pooling

    def named_like(self, task: Task) -> "Head":
        """A head whose file names no classes must have one row for each, in the data's order."""
        if self.classes is not None:
            return self
        if len(self.weight) != task.width:
            raise UserError(
                f"the head in {self.name} has {len(self.weight)} outputs, and the data needs "
                f"{task.width}. Give the head that was fitted for this task."
            )
        return replace(self, classes=task.classes, kind=type(task))

    def for_start(self, task: Task) -> "Head":
        """With its rows in the order of the task's classes."""
        theirs = self.named_like(task).task
        if theirs.name != task.name:
            raise UserError(
                f"the head in {self.name} is for task={theirs.name}, and this is task={task.name}. "
                "Drop head, or set the same task."
            )
        if sorted(theirs.classes) != sorted(task.classes):
            raise UserError(
                f"the head in {self.name} is for {some(theirs.classes)}, and the data is "
                f"for {some(task.classes)}. Drop head, or give one for these classes."
            )
        rows = [theirs.classes.index(name) for name in task.classes] or [0]
        start = Head.of(task, self.weight[rows], self.bias[rows], self.fitted_on)
        return replace(start, name=self.name, input_shape=self.input_shape)

    def check_width(self, features: int) -> None:
        if self.weight.shape[1] != features:
            raise UserError(
                f"the head in {self.name} takes {self.weight.shape[1]} features, and there are "
                f"{features}. Use it with the encoder that it was fitted on."
            )


def read_head(name: str) -> Head:
    """From an output folder, its model.pt, or the state dict of an nn.Linear."""
    is_file = not is_hub_name(name) and len(joined_names(name)) == 1
    path, content = read_content(locate(name)) if is_file else (Path(name), {})
    shape = pooling = None
    if is_simclr_file(content):
        check_version(content, path)
        if "preprocessing" in content and not content.get("parts"):
            shape = tuple(content["preprocessing"]["input_shape"])
        pooling = content.get("pooling", {}).get("query")
        content = content.get("predictor")
    found = content if isinstance(content, Mapping) else {}
    weight, bias = found.get("weight"), found.get("bias")
    if not (
        isinstance(weight, Tensor)
        and isinstance(bias, Tensor)
        and weight.ndim == 2
        and bias.shape == weight.shape[:1]
    ):
        raise UserError(
            f"{path} holds no head that predicts labels. Give the output folder of "
            "feature_eval.linear or feature_eval.finetune, such as runs/x/eval/linear."
        )
    fitted_on, kind = np.asarray(found.get("fitted_on", ()), np.int64), found.get("task")
    if kind is not None and kind not in TASKS:
        raise UserError(f"{path} has a head for task={kind}, which is unknown. Upgrade simclr.")
    head = Head(weight.detach(), bias.detach(), found.get("classes"), fitted_on, name, shape)
    return replace(head, kind=TASKS[kind] if kind else None, pooling=pooling)
