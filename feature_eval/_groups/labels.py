"""The labels of whole groups."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from feature_eval._groups.members import check_one_label_each, check_undivided, members_of
from feature_eval._groups.pooling import Votes
from feature_eval._shared.heads import Head
from feature_eval._shared.labels import Labels
from feature_eval._shared.scoring import score_outputs

_PURPOSE = "level=group"


@dataclass(kw_only=True)
class GroupLabels(Labels):
    """Has a row for each group, so budgets, folds and scores all count groups."""

    tiles: Labels
    members: list[np.ndarray]  # each group's rows of `tiles`

    @classmethod
    def over(cls, tiles: Labels) -> "GroupLabels":
        names, splits = tiles.group_names, (tiles.train, tiles.valid, tiles.test)
        parts = [members_of(names, rows, _PURPOSE) for rows in splits]
        check_undivided(dict(zip(("train", "val", "test"), parts, strict=True)))
        # A tile without a label is in no split, and must not leave its group unnoticed.
        used = {name for part in parts for name in part}
        whole = members_of(names, np.flatnonzero([name in used for name in names or ()]), _PURPOSE)
        check_one_label_each(whole, tiles.task, tiles.targets, _PURPOSE)
        members = [rows for part in parts for rows in part.values()]
        train, valid, test = np.split(np.arange(len(members)), np.cumsum([*map(len, parts[:2])]))
        targets = tiles.targets[[rows[0] for rows in members]]
        return cls(
            tiles.task, targets, train, valid, test, unit="groups", tiles=tiles, members=members
        )

    def places(self, groups: np.ndarray, split: np.ndarray) -> list[np.ndarray]:
        """Where the tiles of these groups lie among the tiles of their split."""
        return [np.searchsorted(split, self.members[group]) for group in groups.tolist()]

    def digests_of(self, rows: np.ndarray) -> np.ndarray:
        return self.tiles.digests_of(np.concatenate([self.members[row] for row in rows.tolist()]))

    def test_counts(self) -> dict[str, Any]:
        counts = {"n_test": len(self.test), "n_test_images": len(self.tiles.test)}
        return self.tiles.test_counts() | counts | {"level": "group"}


def score_groups(head: Head, features: Tensor, tiles: Labels) -> dict[str, Any]:
    """`features` are those of `tiles.test`."""
    head.check_width(features.shape[1])
    labels = GroupLabels.over(tiles)
    votes = Votes.of(head.named_like(tiles.task), features.split(4096))
    return score_outputs(head, votes.pooled(labels.places(labels.test, tiles.test)), labels)
