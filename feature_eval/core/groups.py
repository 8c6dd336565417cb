"""Groups of images with one label each, such as the tiles of a slide: `level=group`."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from feature_eval.core.eval_data import EvalData
from feature_eval.core.head import Bags, Head
from feature_eval.core.tasks.task import Task
from simclr.data import History
from simclr.features import FeatureStore
from simclr.io.console import notice, some
from simclr.io.errors import UserError

Members = dict[str, np.ndarray]  # each group's rows, in order of first appearance
_SETTING = "level=group"
_HOW_TO_GROUP = (
    "Give the tiles.csv that simclr.tile wrote or another list with a column named group, or set "
    "dataset.groups=folder if each slide has a folder."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupData(EvalData):
    """EvalData with a row for each group, so that budgets, folds and scores all count groups."""

    tiles: EvalData
    members: list[np.ndarray]  # each group's rows of `tiles`

    unit = "groups"

    @classmethod
    def over(cls, tiles: EvalData) -> Self:
        names, splits = tiles.bag_names, (tiles.train, tiles.valid, tiles.test)
        parts = [members_of(names, rows, _SETTING) for rows in splits]
        check_undivided(dict(zip(("train", "val", "test"), parts, strict=True)))
        # A tile without a label is in no split, and would otherwise be dropped silently.
        used = {name for part in parts for name in part}
        whole = members_of(names, np.flatnonzero([name in used for name in names or ()]), _SETTING)
        check_one_label_each(whole, tiles.task, tiles.targets, _SETTING)
        members = [rows for part in parts for rows in part.values()]
        train, valid, test = np.split(np.arange(len(members)), np.cumsum([*map(len, parts[:2])]))
        firsts = [rows[0] for rows in members]
        data = cls(
            tiles.task,
            tiles.targets[firsts],
            train,
            valid,
            test,
            groups=None if tiles.groups is None else tiles.groups[firsts],  # such as patients
            input_notes=tiles.input_notes,
            notes=tiles.notes,
            tiles=tiles,
            members=members,
        )
        if len(train):
            data.check_counts()
        return data

    def image_rows(self, rows: np.ndarray) -> np.ndarray:
        return np.sort(self._tiles_of(rows))

    def as_images(self) -> EvalData:
        return self.tiles.with_labels_of(self.image_rows(self.train))

    def examples(self, features: FeatureStore, rows: np.ndarray) -> Bags:
        tiles = self.tiles.examples(features, self._tiles_of(rows))
        return Bags.of(tiles, [len(self.members[row]) for row in rows.tolist()])

    def history_of(self, rows: np.ndarray) -> History:
        return self.tiles.history_of(self._tiles_of(rows))

    def unseen(self, rows: np.ndarray, fitting: np.ndarray) -> np.ndarray:
        """A group counts as seen if most of its tiles are. Blank tiles recur in every slide."""
        unseen = self.tiles.unseen(self._tiles_of(rows), self._tiles_of(fitting))
        is_unseen = np.isin(np.arange(len(self.tiles.targets)), unseen)
        return rows[[is_unseen[self.members[row]].mean() > 0.5 for row in rows.tolist()]]

    def test_counts(self) -> dict[str, Any]:
        counts = {"n_test": len(self.test), "n_test_images": len(self._tiles_of(self.test))}
        return self.tiles.test_counts() | counts | {"level": "group"}

    def _tiles_of(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate([rows[:0], *(self.members[row] for row in rows.tolist())])


def members_of(groups: Sequence[str] | None, rows: np.ndarray, purpose: str) -> Members:
    """Sorts rows into their groups. `purpose` names the setting in the error message."""
    found: dict[str, list[int]] = defaultdict(list)
    for row in rows.tolist():
        found[groups[row] if groups else ""].append(row)
    if loose := len(found.get("", ())):
        which = "the images have none" if len(found) == 1 else f"{loose:,} images have none"
        raise UserError(f"{purpose} needs a group for each image, and {which}. {_HOW_TO_GROUP}")
    return {name: np.array(its_rows) for name, its_rows in found.items()}


def check_undivided(splits: Mapping[str, Members]) -> None:
    counts = Counter(name for members in splits.values() for name in members)
    if divided := [
        f"{name} ({' and '.join(split for split in splits if name in splits[split])})"
        for name, count in counts.items()
        if count > 1
    ]:
        raise UserError(
            f"these groups lie in more than one split: {some(divided)}. Move each into one split, "
            "or give different groups different names."
        )


def labels_within(task: Task, targets: np.ndarray) -> list[str]:
    """The distinct labels among these targets, as they are written in a CSV file."""
    return list(dict.fromkeys(map(str, task.cells(np.unique(targets, axis=0)))))


def check_one_label_each(members: Members, task: Task, targets: np.ndarray, purpose: str) -> None:
    found = {name: labels_within(task, targets[rows]) for name, rows in members.items()}
    if mixed := [
        f"{name} ({some([label or 'no label' for label in labels])})"
        for name, labels in found.items()
        if len(labels) > 1
    ]:
        raise UserError(
            f"{purpose} needs one label for each group, and the images of these disagree: "
            f"{some(mixed)}. Give all images of a group its label, or drop {purpose}."
        )


def note_other_level(head: Head, by_group: bool) -> None:
    """Prints a note if a head for images is used on groups, or the reverse."""
    if by_group and head.query is None:
        notice(
            f"{head.name} was fitted on single images, so a group gets the mean of its images' "
            "scores, in which a small lesion counts for little. feature_eval.linear with "
            "level=group fits a model for whole groups"
        )
    if not by_group and head.query is not None:
        notice(
            f"{head.name} was fitted on whole groups, and level=group labels those. Each image "
            "gets the score of a group that looked like it throughout. That shows where the "
            "evidence lies, and is not a calibrated probability"
        )
