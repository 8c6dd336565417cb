"""Examples, which are rows of features with targets, and the linear Head that scores them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.tasks import TASKS
from feature_eval.core.tasks.calibration import Calibration
from feature_eval.core.tasks.kinds import Classification, Regression
from feature_eval.core.tasks.task import Task
from simclr.data import CPU, WORDS, History
from simclr.io.console import some
from simclr.io.errors import UserError
from simclr.io.tensor_files import FORMAT, check_version, is_simclr_file
from simclr.models import read_saved

# Features are read in chunks of this many values. A chunk fits in a CPU's cache.
_CHUNK_VALUES = 2**19
_GPU_CHUNK_VALUES = 2**25


@dataclass(frozen=True, eq=False)
class Examples:
    """Some rows of a matrix of features, which may be far larger than memory, with targets."""

    features: Tensor  # [all, D], perhaps memory-mapped
    places: np.ndarray  # the indices of these examples in `features`
    targets: np.ndarray  # one for each example
    widths: tuple[int, ...] = ()  # the number of features of each concatenated encoder

    def __len__(self) -> int:
        return len(self.places)

    @property
    def width(self) -> int:
        return self.features.shape[1]

    def subset(self, chosen: np.ndarray | slice) -> Self:
        return replace(self, places=self.places[chosen], targets=self.targets[chosen])

    def load(self, device: torch.device = CPU) -> Tensor:
        """A copy of the features, in float32."""
        rows = self.features.index_select(0, torch.from_numpy(self.places))
        return rows.to(device, torch.float32)

    def chunks(self, device: torch.device = CPU) -> Iterator[Self]:
        values = _CHUNK_VALUES if device.type == "cpu" else _GPU_CHUNK_VALUES
        size = max(256, values // self.width)
        return (self.subset(slice(start, start + size)) for start in range(0, len(self), size))


@dataclass(frozen=True, eq=False, kw_only=True)
class Bags(Examples):
    """Groups of tiles as examples. `features` has each group's mean, so any estimator fits them."""

    all_tiles: Examples
    members: list[np.ndarray]  # for each row of `features`, its indices in `all_tiles`

    @classmethod
    def of(cls, tiles: Examples, sizes: list[int]) -> Self:
        """Builds bags from tiles that are ordered by group, given each group's size."""
        members = np.split(np.arange(len(tiles)), np.cumsum(sizes)[:-1])
        means = torch.zeros(len(members), tiles.width, dtype=torch.float64)
        for mean, places in zip(means, members, strict=True):
            for chunk in tiles.subset(places).chunks():
                mean += chunk.load().sum(dim=0, dtype=torch.float64) / len(places)
        rows, targets = np.arange(len(members)), tiles.targets[[each[0] for each in members]]
        return cls(means.float(), rows, targets, tiles.widths, all_tiles=tiles, members=members)

    def sizes(self) -> list[int]:
        return [len(self.members[place]) for place in self.places.tolist()]

    def tiles(self) -> Examples:
        """The tiles, ordered by group."""
        places = [self.members[place] for place in self.places.tolist()]
        return self.all_tiles.subset(np.concatenate(places))

    def in_parts(self, most_values: int) -> list[Self]:
        """Splits into runs of whole groups, each with about `most_values` tile feature values."""
        ends = np.cumsum(self.sizes()) * self.width // most_values
        parts = np.split(np.arange(len(self)), 1 + np.diff(ends).nonzero()[0])
        return list(map(self.subset, parts))


@dataclass(frozen=True)
class Head:
    """A linear layer on raw features. A head for `level=group` also has an attention query."""

    task: Task
    weight: Tensor  # [task.width, D]
    bias: Tensor
    history: History = field(default_factory=History)  # the images that it was fitted on
    query: Tensor | None = None  # [1, D]; zeros give mean pooling
    name: str = ""  # of its file, for messages
    input_shape: tuple[int, int, int] | None = None  # the encoder's, if the file states it
    decision: dict[str, Any] | None = None  # the settings by which its bias was shifted, if any
    crops: bool = False  # its encoder cropped even long images

    def __call__(self, features: Tensor) -> Tensor:
        self._check_width(features.shape[1])
        # In float64, since features with a large mean would otherwise cancel against the bias.
        outputs = torch.addmm(self.bias.double(), features.double(), self.weight.double().T)
        return outputs.to(self.task.output_dtype)

    def outputs(self, examples: Examples) -> Tensor:
        """[N, width], with a row for each image or for each bag."""
        if not isinstance(examples, Bags):
            return torch.cat([self(chunk.load()) for chunk in examples.chunks()])
        tiles, ends = examples.tiles(), np.cumsum(examples.sizes())
        scores = TileScores.of(self, (chunk.load() for chunk in tiles.chunks()))
        return scores.pooled(np.split(np.arange(len(tiles)), ends[:-1]))

    def calibrated(self, calibration: Calibration) -> Self:
        return replace(self, weight=self.weight * calibration.scale, bias=calibration(self.bias))

    def with_classes_of(self, task: Task) -> Self:
        """Gives the task's class names to a head whose file has none."""
        if self.task.classes or not task.classes:
            return self
        if len(self.weight) != task.width:
            raise UserError(
                f"the head in {self.name} has {len(self.weight)} outputs, and the data needs "
                f"{task.width}. Give the head that was fitted for this task."
            )
        return replace(self, task=task)

    def as_start_for(self, task: Task, width: int) -> Self:
        """Checks that a fit can start from this head, and orders its rows like `task.classes`."""
        theirs = self.with_classes_of(task).task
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
        self._check_width(width)
        rows = [theirs.classes.index(name) for name in task.classes] or [0]
        return replace(self, task=task, weight=self.weight[rows], bias=self.bias[rows], query=None)

    def _check_width(self, width: int) -> None:
        if self.weight.shape[1] != width:
            raise UserError(
                f"the head in {self.name} takes {self.weight.shape[1]} features, and there are "
                f"{width}. Use it with the encoder that it was fitted on."
            )

    def to_content(self) -> dict[str, Any]:
        """The head's entries in a model.pt."""
        predictor = {
            "task": self.task.name,
            "classes": self.task.classes,
            "weight": self.weight.contiguous(),
            "bias": self.bias,
            "fitted_on": torch.from_numpy(self.history.fitted_on),
            "fitted_sketches": torch.from_numpy(self.history.fitted_sketches),
            "decision": self.decision,
        }
        pooling = {} if self.query is None else {"pooling": {"query": self.query}}
        return FORMAT | {"predictor": predictor} | pooling

    @classmethod
    def from_content(cls, content: Any, name: str, task_name: str | None = None) -> Self:
        """Reads a model.pt, or an nn.Linear state dict, where one output implies regression."""
        shape, query, crops = None, None, False
        if is_simclr_file(content):
            check_version(content, name)
            crops = "preprocessing" in content and not content["preprocessing"].get("squash_above")
            if "preprocessing" in content and not content.get("parts"):
                shape = tuple(content["preprocessing"]["input_shape"])
            query, content = content.get("pooling", {}).get("query"), content.get("predictor")
        found: Any = content if isinstance(content, Mapping) else {}
        weight, bias = found.get("weight"), found.get("bias")
        is_matrix = isinstance(weight, Tensor) and weight.ndim == 2
        if not (is_matrix and isinstance(bias, Tensor) and bias.shape == weight.shape[:1]):
            raise UserError(
                f"{name} holds no head that predicts labels. Give the output folder of "
                "feature_eval.linear, finetune or fit, such as runs/x/eval/linear."
            )
        by_width = Classification if len(weight) > 1 else Regression
        task_name = found.get("task") or task_name or by_width.name
        if task_name not in TASKS:
            raise UserError(f"{name} has a head for the unknown task={task_name}. Upgrade simclr.")
        task = TASKS[task_name](found.get("classes") or [])
        fitted_on = np.asarray(found.get("fitted_on", ()), np.int64)
        sketches = np.asarray(found.get("fitted_sketches", ()), np.int64).reshape(-1, WORDS)
        history = History(fitted_on, fitted_sketches=sketches)
        weight, bias, decision = weight.detach(), bias.detach(), found.get("decision")
        return cls(task, weight, bias, history, query, name, shape, decision, crops)


def read_head(name: str, task_name: str | None = None) -> Head:
    """Reads the head in an output folder or a file."""
    return Head.from_content(read_saved(name).content, name, task_name)


def head_beside(origin: str) -> Head | None:
    """The head in the file that an encoder was read from, or None if it has none."""
    content = read_saved(origin).content if os.path.isfile(origin) else {}
    has_head = is_simclr_file(content) and content.get("predictor")
    return Head.from_content(content, origin) if has_head else None


class TileScores(NamedTuple):
    """A head's outputs for each tile, which can be pooled without keeping the features."""

    task: Task
    outputs: Tensor  # [N, width]
    attention_logits: Tensor | None  # [N, 1], or None from a head for single images

    @classmethod
    def of(cls, head: Head, batches: Iterable[Tensor]) -> Self:
        outputs, logits = [], []
        for features in batches:
            outputs.append(head(features))
            if head.query is not None:
                logits.append(features.double() @ head.query.double().T)
        return cls(head.task, torch.cat(outputs), torch.cat(logits) if logits else None)

    def pooled(self, members: Iterable[np.ndarray]) -> Tensor:
        """The outputs [groups, width], given the indices of each group's tiles."""
        places = list(map(torch.from_numpy, members))
        if self.attention_logits is None:
            return torch.stack([self.task.average(self.outputs[each]) for each in places])
        order, sizes = torch.cat(places), list(map(len, places))
        pooled = attention_pool(self.outputs[order].double(), self.attention_logits[order], sizes)
        return pooled.to(self.outputs.dtype)

    def attention(self, members: Iterable[np.ndarray]) -> np.ndarray:
        """Each tile's attention weight, scaled so that the mean in each group is 1."""
        assert self.attention_logits is not None
        weights = np.empty(len(self.outputs))
        for places in members:
            weights[places] = len(places) * self.attention_logits[places, 0].softmax(dim=0).numpy()
        return weights


def attention_pool(outputs: Tensor, logits: Tensor, sizes: list[int]) -> Tensor:
    """The softmax-weighted mean of the outputs [N, ...] in each of the consecutive groups.

    A head is linear, so this equals its output on the weighted mean of the group's features.
    """
    owners = torch.repeat_interleave(torch.tensor(sizes)).to(outputs.device)
    zeros = logits.new_zeros(len(sizes), *logits.shape[1:])
    index = owners.view(-1, *[1] * (logits.ndim - 1)).expand_as(logits)
    most = zeros.scatter_reduce(0, index, logits.detach(), "amax", include_self=False)
    weights = (logits - most[owners]).clamp(min=-40).exp()  # CPUs are slow on denormals
    sums = outputs.new_zeros(len(sizes), *outputs.shape[1:]).index_add(0, owners, weights * outputs)
    return sums / zeros.index_add(0, owners, weights)
