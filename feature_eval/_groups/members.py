"""Which rows make up each group, and the one label that they share."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from feature_eval._tasks import Task
from simclr._console import some
from simclr._errors import UserError

Members = dict[str, np.ndarray]  # rows by group, in the order in which the groups first appear
_HOW_TO_GROUP = (
    "Give the tiles.csv that simclr.tile wrote or another list with a column named group, or set "
    "dataset.groups=folder if each slide has a folder."
)


def members_of(groups: Sequence[str] | None, rows: np.ndarray, purpose: str) -> Members:
    """`purpose` is the setting that needs groups."""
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
    """The different labels among these targets, as a list holds them."""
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
