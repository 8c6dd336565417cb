"""Shares a fit's time out, and spends the larger part on pretraining."""

import io
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from feature_eval._fitting.journal import Journal
from feature_eval._fitting.material import Material
from feature_eval._fitting.members import ADAPTED, OWN, Member
from feature_eval._fitting.settings import FitSettings
from feature_eval._fitting.upright import can_be_turned
from feature_eval._shared.labels import Labels
from feature_eval._tasks import Classes
from simclr._config.dataset import DatasetSettings
from simclr._console import notice, warn
from simclr._data.image_set import sample
from simclr._engine.distributed import World
from simclr._errors import UserError
from simclr._models.loading import read_weights
from simclr._models.weights import Weights
from simclr._pretraining.api import pretrain_without
from simclr._runs.run_folder import RunFolder

# Shares of the budget.
_LABELLED, _TEST = 0.4, 0.2  # the most for embedding those images
_SPREADING, _JUDGING, _OWN, _OWN_ALONE = 0.15, 0.08, 0.15, 0.8  # the last is of what is left
_FEWEST_LABELLED, _FEWEST_TEST, _MOST_UNLABELLED = 200, 100, 20_000
_SHORTEST_RUN, _RUN_OVERHEAD = 2.0, 8.0  # seconds


@dataclass(frozen=True)
class Encoders:
    public: list[Member]
    adapted: Member | None
    own: Member | None
    labels: Labels  # as many as there is time to embed


@dataclass(frozen=True)
class Workshop:
    material: Material
    settings: FitSettings
    journal: Journal
    out: Path
    world: World

    @property
    def budget(self) -> float:
        return 60 * self.settings.max_minutes

    @property
    def left(self) -> float:
        return self.budget - self.journal.spent

    def encoders(self) -> Encoders:
        given = self.material.given
        # One that has come within reach since the first start has no share of the time.
        usable = self.journal.decided("encoders", lambda: [resolved(each.name) for each in given])
        public = [self._member(o.name, o.weights) for o in given if resolved(o.name) in usable]
        cost = self.journal.decided("seconds an image", lambda: seconds_an_image(public))
        labels = self._affordable(self.material.labels, cost)
        embedding = cost * (len(labels.train) + len(labels.valid) + len(labels.test))
        spreading = min(cost * count_to_spread_over(labels), _SPREADING * self.budget)
        reserve = embedding + spreading + _JUDGING * self.budget

        if not public:
            seconds = max(_SHORTEST_RUN, _OWN_ALONE * (self.left - reserve) - _RUN_OVERHEAD)
            return Encoders([], None, self._pretrained(OWN, seconds, ["fast"]), labels)
        own = self._pretrained(OWN, min(_OWN * self.budget, (self.left - reserve) / 2), ["fast"])
        reserve += seconds_an_image([own] if own else []) * (embedding + spreading) / cost
        seconds, first = self.left - reserve - _RUN_OVERHEAD, public[0].name
        try:
            adapted = self._pretrained(
                ADAPTED, seconds, ["adapt", {"fine_tune_from": resolved(first)}]
            )
        except UserError as error:
            if RunFolder(self.out / ADAPTED).checkpoints.newest():
                raise
            adapted = None
            self._note(f"{first} is not adapted: {error}")
        return Encoders(public, adapted, own, labels)

    def _affordable(self, labels: Labels, cost: float) -> Labels:
        def most(share: float, fewest: int) -> int:
            return max(fewest, int(share * self.budget / max(cost, 1e-9)))

        count = most(_LABELLED, max(_FEWEST_LABELLED, 2 * labels.task.width))
        valid = labels.at_most(labels.valid, count // 4, self.settings.seed)
        train = labels.at_most(labels.train, count - len(valid), self.settings.seed)
        test = sample(labels.test, most(_TEST, _FEWEST_TEST))
        for name, used, every in (("training", train, labels.train), ("test", test, labels.test)):
            if len(used) < len(every):
                self._note(
                    f"the time allows {len(used):,} of the {len(every):,} labelled {name} images. "
                    "Raise max_minutes to use more."
                )
        return replace(labels, train=train, valid=valid, test=test)

    def _pretrained(self, name: str, seconds: float, recipe: list[Any]) -> Member | None:
        seconds = self.journal.decided(f"seconds for {name}", lambda: round(seconds, 1))
        if seconds < _SHORTEST_RUN:
            self._note(f"there is no time to train the {name} encoder. Raise max_minutes.")
            return None
        images, folder = self.material.images, self.out / name
        notice(f"training the {name} encoder for {seconds:.0f} seconds, in {folder}")
        # The run's own train.log keeps its plan. Its pictures and measures would take the time.
        settings = self.settings.model_dump(include={"device", "precision", "seed"}) | {
            "max_minutes": seconds / 60,
            "dataset": self._dataset(),
            "monitor": {"enabled": False},
            "checkpoint_every_n_minutes": 1,
        }
        made_test = images.names(images.splits.made_test)
        with self.journal.stage(name, seconds), redirect_stdout(io.StringIO()):
            configs = [*recipe, *self._views(), settings]
            pretrain_without(made_test, configs, self.material.source.python_data, folder)
        return self._member(name, read_weights(folder))

    def _dataset(self) -> dict[str, Any]:
        usual, given = DatasetSettings().model_dump(), self.material.source.settings.model_dump()
        stated = {key: value for key, value in given.items() if value != usual[key]}
        if self.settings.task == "multilabel":  # to pretraining, `a|b` is one class
            stated.pop("classes", None)
        return stated | {"valid_size": 0}

    def _views(self) -> list[Any]:
        images, views = self.material.images, self.settings.views

        def guess() -> str:
            rows = np.union1d(images.splits.train, images.splits.unlabeled)
            found = "satellite" if can_be_turned(images, rows) else "photos"
            notice(f"views={found}, since these images {_HOW_THEY_LOOK[found]}")
            return found

        name = self.journal.decided("views", guess) if views == "auto" else views
        height, width, _ = images.preprocessing.input_shape
        return [] if name == "photos" else [name, {"augment.quarter_turns": height == width}]

    def _member(self, name: str, weights: Weights) -> Member:
        return Member(
            name, weights, self.material.images, self.world, self.material.source.settings
        )

    def _note(self, text: str) -> None:
        warn(text)
        self.material.notes.append(text)


_HOW_THEY_LOOK = {"satellite": "have no up and down", "photos": "may have an up and a down"}


def resolved(ckpt: str) -> str:
    return str(Path(ckpt).resolve()) if Path(ckpt).exists() else ckpt


def count_to_spread_over(labels: Labels) -> int:
    """Fewer unlabelled images than labels would add little."""
    count = min(len(labels.spare), _MOST_UNLABELLED)
    return count if isinstance(labels.task, Classes) and count >= len(labels.train) else 0


def seconds_an_image(members: list[Member]) -> float:
    return sum(member.seconds_an_image() for member in members)
