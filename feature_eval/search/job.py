"""What all stages of a fit share: its inputs, its journal and an earlier round."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from feature_eval.core.call import Call
from feature_eval.core.eval_data import EvalData
from feature_eval.core.inputs import Inputs
from feature_eval.core.output import RESULTS
from feature_eval.core.settings import CANDIDATE_NAMES, FitSettings
from feature_eval.core.views import resolve_views
from simclr.config.fields import if_auto
from simclr.config.layers import from_python
from simclr.data import History, RecordedSplits
from simclr.engine import World
from simclr.io.clock import now
from simclr.io.console import Notes, warn
from simclr.io.errors import UserError
from simclr.io.files import read_text, write_json
from simclr.io.fingerprints import fingerprint
from simclr.io.run_folder import RUNS, RunFolder
from simclr.io.tensor_files import FORMAT, check_version
from simclr.models import Weights, read_weights
from simclr.training import Views

JOURNAL = "fit.json"
T = TypeVar("T")
_TEST_IMAGES, MEMBERS = "test images", "members"  # names in the journal
_NOT_INHERITED = (
    *("ckpt", "dataset.source", "dataset.more_sources", "dataset.infer", "device"),
    *("labels_per_class", "label_fraction", "public", "candidates", "max_minutes"),
)


class Journal:
    """A fit's clock and decisions, kept in fit.json.

    The names of the decisions are stored, so they must never change.
    """

    def __init__(self, folder: Path, started: float) -> None:
        """`started` is when this process began its work, by `clock.now`."""
        self.folder, self._path, self._started = folder, folder / JOURNAL, started
        self._content: dict[str, Any] = {**FORMAT, "decided": {}, "seconds": {}}
        if self._path.exists():
            try:
                self._content = json.loads(read_text(self._path))
                check_version(self._content, self._path)
                self._started -= sum(self._content["seconds"].values())
            except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
                message = f"{self._path} is damaged. Start again in another --out."
                raise UserError(message) from error

    @property
    def spent(self) -> float:
        """The seconds spent so far, including the stages that were finished before a resume."""
        return now() - self._started

    def get(self, name: str) -> Any:
        return self._content["decided"].get(name)

    def get_or_record(self, name: str, decide: Callable[[], T]) -> T:
        """Calls `decide` once and records its result, which a resumed fit gets again."""
        if name not in self._content["decided"]:
            self.record(name, decide())
        decision: T = self._content["decided"][name]
        return decision

    def record(self, name: str, value: Any) -> None:
        self._content["decided"][name] = value
        write_json(self._path, self._content)

    def finish_stage(self, name: str, planned: float, took: float) -> None:
        """Records a stage's time. A resumed stage counts at least the `planned` seconds."""
        if name not in self._content["seconds"]:
            self._started -= max(0.0, planned - took)
            self._content["seconds"][name] = max(planned, took)
            write_json(self._path, self._content)

    def seconds_of(self, name: str) -> float:
        return float(self._content["seconds"].get(name, 0.0))


@dataclass(frozen=True)
class EarlierFit:
    """A finished fit that `--ckpt` names, and what a next round of labelling reuses from it."""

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
        digests, history = self.journal.get(_TEST_IMAGES), self.weights.history
        if digests is None:
            return RecordedSplits(RunFolder(self.folder).recorded("test"), history)
        return RecordedSplits(None, history, test_digests=np.array(digests, np.int64))

    def members(self) -> Iterator[tuple[Weights, list[Weights]]]:
        """Each encoder of its classifier, with that encoder's fold models."""
        recorded, whole = self.journal.get(MEMBERS) or {}, self.weights.history
        for weights in self.weights.members():
            facts = recorded.get(weights.origin, {"saw_labels": True, "stand_ins": []})
            history = whole if facts["saw_labels"] else History(pretrained_on=whole.pretrained_on)
            paths = [self.folder / path for path in facts["stand_ins"]]
            yield replace(weights, history=history), [read_weights(x) for x in paths if x.exists()]


@dataclass(frozen=True)
class FitJob:
    """A fit's images, given encoders, settings, folder and clock."""

    inputs: Inputs
    settings: FitSettings
    world: World
    out: Path
    journal: Journal
    earlier: EarlierFit | None = None  # the fit of the previous round of labelling
    notes: Notes = field(default_factory=Notes)  # the warnings that become the result's caveats
    left_out: dict[str, str] = field(default_factory=dict)  # why a default encoder is missing

    def names(self, candidate: str) -> bool:
        """Whether the user has asked for this candidate. `semi` needs `own`."""
        named = if_auto(self.settings.candidates, [])
        return candidate in named or (candidate == "own" and "semi" in named)

    def warn(self, text: str) -> None:
        warn(text)
        self.notes.warn(text)

    @property
    def reuses_only(self) -> bool:
        """Whether this is a next round that trains nothing, so that most features are cached."""
        return self.earlier is not None and self.settings.candidates == "auto"

    def test_fingerprint(self, data: EvalData) -> str:
        images = self.inputs.images.fingerprint(data.test)
        return fingerprint(images, data.targets[data.test], *data.task.classes)

    def record_test_data(self, data: EvalData) -> None:
        """Records the test data, which may change until the fit is finished."""
        self.journal.record("scored on", self.test_fingerprint(data))
        self.journal.record(_TEST_IMAGES, self.inputs.images.contents(data.test)[:, 0].tolist())

    def views(self, data: EvalData) -> Views:
        """The augmentations to train with. Earlier releases recorded only their kind."""
        images, settings = self.inputs.images, self.settings
        found = self.journal.get_or_record("views", lambda: resolve_views(images, data, settings))
        return Views(found) if isinstance(found, str) else Views(*found)


def encoder_key(ckpt: str) -> str:
    """Identifies a given encoder from any working directory: its absolute path, or its hub name."""
    if Path(ckpt).exists():
        return str(Path(ckpt).resolve())
    return str((RUNS / ckpt).resolve()) if ckpt in CANDIDATE_NAMES else ckpt


def leave_out(name: str, why: object) -> dict[str, str]:
    """Warns that a default encoder is missing, and returns its entry for `FitJob.left_out`."""
    warn(f"{name} is left out: {why}")
    return {name: str(why)}
