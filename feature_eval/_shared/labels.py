"""Which images have labels, and which of those a budget allows."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from feature_eval._shared.settings import LabelSettings
from feature_eval._tasks import Task
from simclr._console import notice
from simclr._data.image_set import ImageSet
from simclr._data.sources.dispatch import source_name
from simclr._errors import UserError
from simclr._inputs import DataSource, EncoderSource

_HOW_TO_LABEL = (
    "Give --data a folder with a subfolder for each class, or a CSV with the columns path and "
    "label (or target, for task=regression). A few labelled images a class are enough."
)


@dataclass
class Labels:
    """`train`, `valid` and `test` are sorted rows that have a label."""

    task: Task
    targets: np.ndarray
    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray
    groups: np.ndarray | None = None
    contents: np.ndarray | None = None  # [N, k] digests of each image
    is_pretrained_on: np.ndarray | None = None
    copies: int | None = None  # test images that were left out, since they had been fitted on
    known: int = 0  # training labels that the model has been fitted on before
    unit: str = "images"  # what a row is, for messages
    group_names: list[str] | None = None  # of each row
    near_copies: int | None = None  # test images that look like a training image
    spare: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # to train, unlabelled

    @classmethod
    def of(
        cls, images: ImageSet, kind: type[Task], source: DataSource, origin: EncoderSource | None
    ) -> "Labels":
        task, targets = kind.of_images(images)
        splits, has_label = images.splits, task.is_labelled(targets)
        parts = [rows[has_label[rows]] for rows in (splits.train, splits.valid, splits.test)]
        if not any(map(len, parts)):
            raise UserError(_why_unlabelled(images, source_name(source.settings)))
        train, valid, test = parts
        groups = group_numbers(images.catalog.groups)
        if origin:
            source.note_other_split(images, origin)
        is_seen = origin.pretrained_on(images) if origin else None
        labels = cls(task, targets, train, valid, test, groups, images.contents(), is_seen)
        spare = np.union1d(np.setdiff1d(splits.train, train), splits.unlabeled)
        return replace(labels, group_names=images.catalog.groups, spare=spare)

    def keeping(self, train: np.ndarray) -> "Labels":
        """The other training images count as unlabelled."""
        spare = np.union1d(self.spare, np.setdiff1d(self.train, train))
        return replace(self, train=train, spare=spare)

    @property
    def strata(self) -> np.ndarray:
        return self.task.strata(self.targets)

    @property
    def test_groups(self) -> np.ndarray | None:
        return shared_groups(self.groups, self.test)

    def check(self, needs_test: bool = True) -> None:
        present = np.unique(self.targets[self.train], axis=0)
        if len(present) < 2:
            raise UserError(
                f"the training split has {len(self.train):,} labelled {self.unit} with "
                f"{len(present)} different labels, and at least 2 are needed. {_HOW_TO_LABEL}"
            )
        if needs_test and not len(self.test):
            raise UserError(
                f"no labelled {self.unit} are left to test on. Add a test split, or more labelled "
                f"{self.unit}, or set dataset.test_size above 0."
            )
        for name, rows in {"validation": self.valid, "test": self.test}.items():
            if len(rows):
                self.task.check_splits(self.targets[self.train], self.targets[rows], name)

    def digests_of(self, rows: np.ndarray) -> np.ndarray:
        return np.empty(0, np.int64) if self.contents is None else np.unique(self.contents[rows])

    def score(self, outputs: Tensor) -> dict[str, Any]:
        """Of the outputs on `test`. It is usual to judge whole slides by AUROC too."""
        task, targets = self.task, self.targets[self.test]
        auroc = {} if self.unit == "images" else task.auroc(outputs, targets)
        return auroc | task.score(outputs, targets, self.test_groups)

    def test_counts(self) -> dict[str, int | None]:
        seen = self.is_pretrained_on
        return {
            "n_test": len(self.test),
            "n_test_copies": self.copies,
            "n_test_near_copies": self.near_copies,
            "n_test_pretrained": None if seen is None else int(seen[self.test].sum()),
        }

    def draw(self, settings: LabelSettings, seed: tuple[int, int]) -> np.ndarray:
        """Training rows within the budget. With one seed, a larger budget holds a smaller one."""
        if not settings.has_budget:
            return self.train
        members = self._shuffled_strata(self.train, seed)
        wanted = settings.labels_per_class
        if wanted and seed[1] == 0 and (short := sum(len(rows) < wanted for rows in members)):
            notice(f"{short} classes have fewer than {wanted} training {self.unit}; all are used")
        fewest = 1 if len(members) > 1 else 2
        chosen = (
            rows[: wanted or max(fewest, round(settings.label_fraction * len(rows)))]
            for rows in members
        )
        return np.sort(np.concatenate(list(chosen)))

    def at_most(self, rows: np.ndarray, count: int | None, seed: int) -> np.ndarray:
        """A stratified sample, with one of each class before two of any."""
        if count is None or len(rows) <= count:
            return rows
        members = self._shuffled_strata(rows, (seed, 0))
        shares = np.concatenate([np.arange(len(part)) / len(part) for part in members])
        return np.sort(np.concatenate(members)[np.argsort(shares, kind="stable")[:count]])

    def folds(self, rows: np.ndarray, count: int, seed: int) -> np.ndarray:
        """Each row's fold. Classes are spread evenly, and no group is divided."""
        groups = rows if self.groups is None else self.groups[rows]
        _, first, unit = np.unique(groups, return_index=True, return_inverse=True)
        dealt = np.concatenate(self._shuffled_strata(rows[first], (seed, 0)))
        fold_of_row = np.zeros(len(self.targets), np.int64)
        fold_of_row[dealt] = np.arange(len(dealt)) % count
        return np.asarray(fold_of_row[rows[first]][unit])

    def _shuffled_strata(self, rows: np.ndarray, seed: tuple[int, int]) -> list[np.ndarray]:
        shuffled = np.random.default_rng(seed).permutation(rows)
        strata = self.task.strata(self.targets[shuffled])  # which no other row's label may sway
        order = np.argsort(strata, kind="stable")
        return np.split(shuffled[order], np.flatnonzero(np.diff(strata[order])) + 1)


def group_numbers(groups: list[str] | None) -> np.ndarray | None:
    """An image without a group is a group of its own."""
    if not groups:
        return None
    numbers: dict[str | int, int] = {}
    return np.array([numbers.setdefault(name or row, row) for row, name in enumerate(groups)])


def shared_groups(groups: np.ndarray | None, rows: np.ndarray) -> np.ndarray | None:
    """The groups of these rows, unless each row is alone in its own."""
    return None if groups is None or len(np.unique(groups[rows])) == len(rows) else groups[rows]


def _why_unlabelled(images: ImageSet, source: str) -> str:
    if np.isfinite(images.targets).any():
        return (
            f"{source} has numeric targets and no classes. Set task=regression, or name the "
            "column of classes as dataset.label_column."
        )
    remedy = images.catalog.label_hint or _HOW_TO_LABEL
    return f"{source} has no labels, or dataset.labels is none. {remedy}"
