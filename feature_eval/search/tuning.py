"""The candidate `tuned`: adapters that the labels train, followed by a round of self-training.

Two stand-ins, each trained on half of the labels, are judged on the other half. If they earn a
place, one goes on with all the labels, and then with its own surest guesses too.
"""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from feature_eval.core.eval_data import EvalData
from feature_eval.core.settings import LinearSettings
from feature_eval.core.tasks.classification import Classification
from feature_eval.estimators.lda import Lda
from feature_eval.search.adapter_run import BATCH, FIRST_IMAGES, train_adapters
from feature_eval.search.encoder import FitEncoder, embed_for
from feature_eval.search.frozen import SMALL_SHARE
from feature_eval.search.job import FitJob
from feature_eval.search.search import Search
from simclr.data.image_set import CPU
from simclr.io.console import notice
from simclr.models.adaptation import is_resizable, squashed
from simclr.models.architecture import SMALL
from simclr.models.weights import JoinedWeights, Weights

_TRAINING_COST = 2.5  # of a forward pass
_SETUP_SECONDS = 4  # to build, merge and save a network
_SMALLEST_SHARE, _ENLARGEMENT = 0.32, 2  # of the encoder's own side, and of the images'
_WANTED_STEPS, _FEWEST_STEPS = 900, 150  # that the whole time is to hold
# Of the time that is left at each.
_STAND_IN_SHARE, _ALL_LABELS_SHARE, _GUESSING_SHARE, _HEAD_SHARE = 0.4, 0.4, 0.2, 0.06
_MOST_EPOCHS, _MOST_GUESS_EPOCHS, _STEPS_BESIDES = 12, 6, 40
_ERRORS, _RATES, _FULL_RATE_STEPS = (0.15, 0.4), (0.002, 0.006), 400
_MOST_GUESSES, _SURE_SHARE = 20_000, 0.6
_FEWEST_FOR_A_HEAD = 500  # labels, if there are as many


@dataclass(frozen=True)
class _Runs:
    """Trains one run after another, each in a folder of its own."""

    job: FitJob
    folder: Path
    step_seconds: float
    rate: float

    def train(
        self, name: str, start: Weights, data: EvalData, guessed: np.ndarray, seconds: float
    ) -> Weights:
        image_seconds = self.step_seconds / (BATCH * _TRAINING_COST)
        seconds -= _SETUP_SECONDS + min(len(data.train), FIRST_IMAGES) * image_seconds
        views = _MOST_EPOCHS * len(data.train) + _MOST_GUESS_EPOCHS * len(guessed)
        seconds = max(0.1, min(seconds, (views / BATCH + _STEPS_BESIDES) * self.step_seconds))
        seconds = self.job.journal.get_or_record(f"seconds for {name}", lambda: seconds)
        notice(f"training adapters for {seconds:.0f} seconds, in {self.folder / name}")
        rate = self.rate * min(1, _FULL_RATE_STEPS * self.step_seconds / seconds) ** 0.5
        return train_adapters(self.job, start, data, guessed, seconds, rate, self.folder / name)


def tune(search: Search, seconds: float, folder: Path) -> FitEncoder | None:
    """Trains the first given encoder, or the adapted one if that has a place."""
    job, data, end = search.job, search.data, time.monotonic() + seconds
    if not (plan := job.journal.get_or_record("tuning", lambda: _plan(search, seconds))):
        return None
    base = next(each for each in search.encoders if each.key == plan["from"]).weights
    if plan["side"]:  # with the filter that training's views have
        base = squashed(base, plan["side"])
        base = replace(base, preprocessing=replace(base.preprocessing, interpolation="bilinear"))
    runs = _Runs(job, folder, BATCH * _TRAINING_COST * plan["cost"], _rate(search))
    none = data.train[:0]
    most_labels = max(_FEWEST_FOR_A_HEAD, int(_HEAD_SHARE * seconds / plan["cost"]))

    def encoder_of(weights: Weights, stand_ins: list[FitEncoder]) -> FitEncoder:
        return FitEncoder(folder.name, weights, job, stand_ins, most_labels)

    pairs, stand_ins = search.folds.pairs, list[FitEncoder]()
    parts = data.halves(job.settings.seed) if len(pairs) > 1 else [pairs[0][0]]
    for number, rows in enumerate(parts, 1):
        part, share = replace(data, train=rows), _STAND_IN_SHARE * seconds / len(parts)
        stand_ins.append(encoder_of(runs.train(f"stand-in-{number}", base, part, none, share), []))
    first, began = stand_ins[0].judged_with(stand_ins[1:]), time.monotonic()
    trials = search.judge(first)
    end -= (time.monotonic() - began) / len(stand_ins)  # the last encoder is judged as well
    is_kept = first in search.with_also(trials).encoders
    if not job.journal.get_or_record("tuning goes on", lambda: is_kept):
        notice("the stand-ins are behind the other encoders, so tuning stops")
        return first

    left = end - time.monotonic()
    can_guess = isinstance(data.task, Classification) and len(data.unlabeled) >= len(data.train)
    has_time = left > _FEWEST_STEPS * 1.5 * runs.step_seconds
    if not job.journal.get_or_record("self-training", lambda: can_guess and has_time):
        return encoder_of(runs.train("all-labels", first.weights, data, none, left), stand_ins)
    teacher = runs.train("all-labels", first.weights, data, none, _ALL_LABELS_SHARE * left)
    labelled = replace(data, train=trials[0].data.train)
    targets, guessed = _guesses(encoder_of(teacher, []), labelled, job, end - time.monotonic())
    with_guesses, left = replace(data, targets=targets), end - time.monotonic()
    return encoder_of(runs.train("self-trained", teacher, with_guesses, guessed, left), stand_ins)


def _rate(search: Search) -> float:
    """The worse the frozen encoder does, the further its features must move, and may."""
    score = max(trial.score for trial in search.trials if trial.encoder is search.start)
    return float(np.interp(1 - score / search.data.task.best_score, _ERRORS, _RATES))


def _plan(search: Search, seconds: float) -> dict[str, Any] | None:
    """The encoder to train, the side to train it at, and what an image will cost there."""
    start = search.start
    if (
        not start
        or isinstance(start.weights, JoinedWeights)
        or start.weights.architecture.base_model == SMALL
    ):
        return None
    kept = search.ensemble.encoders if search.ensemble else []
    base = next((each for each in kept if each.name == "adapted"), start)
    side, cost, image_side = 0, base.cost, search.job.image_side
    if is_resizable(base.weights):
        small = SMALL_SHARE * base.side
        largest = min(base.side, max(_ENLARGEMENT * image_side, small))
        smallest = min(small, max(image_side, _SMALLEST_SHARE * base.side))
        affordable = base.side * math.sqrt(
            seconds / (_WANTED_STEPS * BATCH * _TRAINING_COST * cost)
        )
        weights = squashed(base.weights, max(smallest, min(affordable, largest)))
        side = weights.preprocessing.input_shape[0]
        cost *= (side / base.side) ** 2
    if len(search.folds.pairs) > 1:  # both stand-ins and the last encoder embed every label
        seconds -= 3 * search.labels * cost
    is_too_short = seconds < _FEWEST_STEPS * BATCH * _TRAINING_COST * cost
    return None if is_too_short else {"from": base.key, "side": side, "cost": cost}


def _guesses(
    teacher: FitEncoder, data: EvalData, job: FitJob, seconds_left: float
) -> tuple[np.ndarray, np.ndarray]:
    """The targets with guesses for some unlabelled rows, and those rows.

    They are the surest of each class, so that an easy class does not crowd out a hard one.
    """
    rows, seconds = (
        job.inputs.images.shuffled(data.unlabeled)[:_MOST_GUESSES],
        _GUESSING_SHARE * seconds_left,
    )
    rows = np.sort(rows[: job.count("guessed", lambda: embed_for(seconds, [teacher], rows, 1))])
    features = teacher.features_of(np.union1d(data.train, rows), teacher.width)
    train = data.examples(features, data.train)
    head = Lda(train, data.task, LinearSettings(), None, CPU).fit(train, {"weight_decay": 0.3})
    best = head.outputs(data.examples(features, rows)).topk(2)
    guesses, doubts = best.indices[:, 0].numpy(), best.values.diff()[:, 0].numpy()
    ranked = np.argsort(doubts, kind="stable")
    by_class = (ranked[guesses[ranked] == each] for each in np.unique(guesses))
    sure = np.concatenate([each[: math.ceil(_SURE_SHARE * len(each))] for each in by_class])
    targets = data.targets.copy()
    targets[rows[sure]] = guesses[sure]
    return targets, np.sort(rows[sure])
