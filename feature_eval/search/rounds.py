"""EarlierFit: what a next round of labelling takes over from the fit before it."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from feature_eval.core.call import Call
from feature_eval.core.output import RESULTS
from feature_eval.search.journal import JOURNAL, Journal
from simclr.config.layers import from_python
from simclr.data.history import History
from simclr.data.splits import RecordedSplits
from simclr.io.files import read_text
from simclr.io.run_folder import RUNS, RunFolder
from simclr.models.loading import read_weights
from simclr.models.weights import Weights

TEST_IMAGES, MEMBERS = "test images", "members"  # in a journal
_NOT_INHERITED = (
    *("ckpt", "dataset.source", "dataset.more_sources", "dataset.infer", "device"),
    *("labels_per_class", "label_fraction", "candidates", "max_minutes"),
)


class Member(NamedTuple):
    """An encoder of a classifier, with the stand-ins that can judge it."""

    weights: Weights
    stand_ins: list[Weights]


@dataclass(frozen=True)
class EarlierFit:
    """A finished fit that `--ckpt` names."""

    folder: Path
    journal: Journal
    weights: Weights

    @classmethod
    def among(cls, ckpts: Sequence[Any]) -> Self | None:
        folders = (x for ckpt in ckpts for x in (Path(ckpt).expanduser(), RUNS / ckpt))
        for folder in folders if len(ckpts) == 1 else ():
            if (folder / JOURNAL).is_file() and (folder / RESULTS).is_file():
                return cls(folder, Journal(folder, 0), read_weights(folder))
        return None

    def inherited_by(self, call: Call) -> Call:
        """The call, with this fit's unlabelled images and settings where it names no others."""
        request = self.journal.get("request")
        taken = {key: value for key, value in request.items() if key not in _NOT_INHERITED}
        return replace(call, layer=from_python(taken) | call.layer)

    @property
    def recorded_splits(self) -> RecordedSplits:
        """Its test split, by content where it noted that, since names change with the sources."""
        digests, history = self.journal.get(TEST_IMAGES), self.weights.history
        if digests is None:
            return RecordedSplits(RunFolder(self.folder).recorded("test"), history)
        return RecordedSplits(None, history, test_digests=np.array(digests, np.int64))

    @property
    def tested(self) -> int:
        """How many test images it had."""
        digests = self.journal.get(TEST_IMAGES)
        return len(digests) if digests else json.loads(read_text(self.folder / RESULTS))["n_test"]

    def members(self) -> list[Member]:
        noted, whole, found = self.journal.get(MEMBERS) or {}, self.weights.history, []
        for weights in self.weights.members():
            facts = noted.get(weights.origin, {"saw_labels": True, "stand_ins": []})
            history = whole if facts["saw_labels"] else History(pretrained_on=whole.pretrained_on)
            paths = [self.folder / path for path in facts["stand_ins"]]
            stand_ins = [read_weights(path) for path in paths if path.exists()]
            found.append(Member(replace(weights, history=history), stand_ins))
        return found


def noted_for_next_round(member: Member, folder: Path) -> dict[str, Any]:
    paths = [os.path.relpath(each.origin, folder) for each in member.stand_ins]
    return {"saw_labels": bool(len(member.weights.history.fitted_on)), "stand_ins": paths}
