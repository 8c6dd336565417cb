"""EarlierFit: what a next round of labelling reuses from the fit before it."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from feature_eval.core.call import Call
from feature_eval.core.output import RESULTS
from feature_eval.search.journal import JOURNAL, Journal
from simclr.config.layers import from_python
from simclr.data import History, RecordedSplits
from simclr.io.files import read_text
from simclr.io.run_folder import RUNS, RunFolder
from simclr.models import Weights, read_weights

TEST_IMAGES, _MEMBERS = "test images", "members"  # names in the journal
_NOT_INHERITED = (
    *("ckpt", "dataset.source", "dataset.more_sources", "dataset.infer", "device"),
    *("labels_per_class", "label_fraction", "candidates", "max_minutes"),
)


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
        """Adds this fit's unlabelled images and settings to a call, unless it names others."""
        request = self.journal.get("request")
        taken = {key: value for key, value in request.items() if key not in _NOT_INHERITED}
        return replace(call, layer=from_python(taken) | call.layer)

    @property
    def recorded_splits(self) -> RecordedSplits:
        """Its test split, by content if that was recorded, since names change with the sources."""
        digests, history = self.journal.get(TEST_IMAGES), self.weights.history
        if digests is None:
            return RecordedSplits(RunFolder(self.folder).recorded("test"), history)
        return RecordedSplits(None, history, test_digests=np.array(digests, np.int64))

    @property
    def tested(self) -> int:
        """How many test images it had."""
        digests = self.journal.get(TEST_IMAGES)
        return len(digests) if digests else json.loads(read_text(self.folder / RESULTS))["n_test"]

    def members(self) -> Iterator[tuple[Weights, list[Weights]]]:
        """Each encoder of its classifier, with that encoder's fold models."""
        recorded, whole = self.journal.get(_MEMBERS) or {}, self.weights.history
        for weights in self.weights.members():
            facts = recorded.get(weights.origin, {"saw_labels": True, "stand_ins": []})
            history = whole if facts["saw_labels"] else History(pretrained_on=whole.pretrained_on)
            paths = [self.folder / path for path in facts["stand_ins"]]
            yield replace(weights, history=history), [read_weights(x) for x in paths if x.exists()]


def record_members(
    journal: Journal, folder: Path, encoders: Iterable[tuple[str, Weights, list[Weights]]]
) -> None:
    """Records what `EarlierFit.members` needs, given (key, weights, fold models) of each."""
    facts = {
        key: {
            "saw_labels": bool(len(weights.history.fitted_on)),
            "stand_ins": [os.path.relpath(each.origin, folder) for each in fold_models],
        }
        for key, weights, fold_models in encoders
    }
    journal.record(_MEMBERS, facts)
