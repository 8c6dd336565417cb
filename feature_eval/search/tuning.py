"""The candidate `tuned`: adapters trained on the labels, followed by a round of self-training.

Two fold models are each trained on half of the labels, and evaluated on the other half. If they
enter the ensemble, one is trained further on all labels, and then on its own pseudo-labels too.
"""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from feature_eval.core.eval_data import EvalData
from feature_eval.core.settings import LinearSettings
from feature_eval.core.tasks.kinds import Classification
from feature_eval.estimators.solvers import Lda
from feature_eval.search.adapter_run import BATCH, HEAD_INIT_IMAGES, train_adapters
from feature_eval.search.encoder import FitEncoder, embed_for
from feature_eval.search.frozen import MAX_UPSCALING, SMALL_SCALE
from feature_eval.search.job import FitJob
from feature_eval.search.search import Search
from feature_eval.train.feeds import resized_for_training
from simclr.data import CPU
from simclr.io.console import notice
from simclr.models import SMALL, JoinedWeights, Weights, is_resizable, squashed

_TRAINING_COST = 2.5  # the time to train on an image, relative to embedding it
_SETUP_SECONDS = 4  # to build, merge and save a network
_MIN_SCALE = 0.32  # the smallest input size, relative to the encoder's own
_WANTED_STEPS, _MIN_STEPS = 900, 150  # in all runs together. The input size is chosen for them
# The fraction of the remaining time that each stage gets.
_FOLDS_FRACTION, _ALL_LABELS_FRACTION, _LABELLING_FRACTION, _HEAD_FRACTION = 0.4, 0.4, 0.2, 0.06
# A run ends after these epochs of the labels and of the pseudo-labels, plus some steps.
_MAX_EPOCHS, _MAX_PSEUDO_EPOCHS, _EXTRA_STEPS = 12, 6, 40
# The learning rate rises with the baseline's error rate, and falls in runs of more steps.
_ERRORS, _RATES, _FULL_RATE_STEPS = (0.15, 0.4), (0.002, 0.006), 400
_MAX_PSEUDO_LABELS, _KEPT_FRACTION = 20_000, 0.6  # only the most confident are kept
_MIN_HEAD_LABELS = 500  # labels, if there are as many


@dataclass(frozen=True)
class _Runs:
    """Starts the adapter runs, each in a subfolder of its own."""

    job: FitJob
    folder: Path
    step_seconds: float
    rate: float

    def train(
        self, name: str, start: Weights, data: EvalData, pseudo_rows: np.ndarray, seconds: float
    ) -> Weights:
        image_seconds = self.step_seconds / (BATCH * _TRAINING_COST)
        seconds -= _SETUP_SECONDS + min(len(data.train), HEAD_INIT_IMAGES) * image_seconds
        views = _MAX_EPOCHS * len(data.train) + _MAX_PSEUDO_EPOCHS * len(pseudo_rows)
        seconds = max(0.1, min(seconds, (views / BATCH + _EXTRA_STEPS) * self.step_seconds))
        seconds = self.job.journal.get_or_record(f"seconds for {name}", lambda: seconds)
        notice(f"training adapters for {seconds:.0f} seconds, in {self.folder / name}")
        rate = self.rate * min(1, _FULL_RATE_STEPS * self.step_seconds / seconds) ** 0.5
        return train_adapters(self.job, start, data, pseudo_rows, seconds, rate, self.folder / name)


def tune(search: Search, seconds: float, folder: Path) -> FitEncoder | None:
    """Trains the first given encoder, or the adapted one if that is in the ensemble."""
    job, data, end = search.job, search.data, time.monotonic() + seconds
    if not (plan := job.journal.get_or_record("tuning", lambda: _plan(search, seconds))):
        return None
    base = next(each for each in search.encoders if each.key == plan["from"]).weights
    if plan["side"]:
        base = resized_for_training(base, plan["side"])
    runs = _Runs(job, folder, BATCH * _TRAINING_COST * plan["cost"], _learning_rate(search))
    none = data.train[:0]
    max_labels = max(_MIN_HEAD_LABELS, int(_HEAD_FRACTION * seconds / plan["cost"]))

    def encoder_of(weights: Weights, fold_models: list[FitEncoder]) -> FitEncoder:
        return FitEncoder(folder.name, weights, job, fold_models, max_labels)

    pairs, fold_models = search.folds.pairs, list[FitEncoder]()
    parts = data.halves(job.settings.seed) if len(pairs) > 1 else [pairs[0][0]]
    for number, rows in enumerate(parts, 1):
        part, time_each = replace(data, train=rows), _FOLDS_FRACTION * seconds / len(parts)
        weights = runs.train(f"stand-in-{number}", base, part, none, time_each)
        fold_models.append(encoder_of(weights, []))
    first, began = fold_models[0].with_fold_models(fold_models[1:]), time.monotonic()
    trials = search.evaluate(first)
    end -= (time.monotonic() - began) / len(fold_models)  # to evaluate the final encoder
    is_kept = first in search.ensemble_with(trials).encoders
    if not job.journal.get_or_record("tuning goes on", lambda: is_kept):
        notice("the fold models score below the other encoders, so tuning stops")
        return first

    left = end - time.monotonic()
    has_unlabeled = isinstance(data.task, Classification) and len(data.unlabeled) >= len(data.train)
    has_time = left > _MIN_STEPS * 1.5 * runs.step_seconds
    if not job.journal.get_or_record("self-training", lambda: has_unlabeled and has_time):
        return encoder_of(runs.train("all-labels", first.weights, data, none, left), fold_models)
    teacher = runs.train("all-labels", first.weights, data, none, _ALL_LABELS_FRACTION * left)
    labelled, left = replace(data, train=trials[0].data.train), end - time.monotonic()
    targets, pseudo_rows = _pseudo_labels(encoder_of(teacher, []), labelled, job, left)
    extended, left = replace(data, targets=targets), end - time.monotonic()
    return encoder_of(runs.train("self-trained", teacher, extended, pseudo_rows, left), fold_models)


def _learning_rate(search: Search) -> float:
    """The worse the frozen encoder scores, the further its features have to move."""
    score = max(trial.score for trial in search.trials if trial.encoder is search.start)
    return float(np.interp(1 - score / search.data.task.best_score, _ERRORS, _RATES))


def _plan(search: Search, seconds: float) -> dict[str, Any] | None:
    """Chooses the encoder and its input size, and estimates its seconds per image."""
    start = search.start
    if not start or isinstance(start.weights, JoinedWeights):
        return None
    if start.weights.architecture.base_model == SMALL:
        return None
    base = next((each for each in search.kept if each.key == "adapted"), start)
    side, cost, image_side = 0, base.cost, search.job.image_side
    if is_resizable(base.weights):
        small = SMALL_SCALE * base.side
        largest = min(base.side, max(MAX_UPSCALING * image_side, small))
        smallest = min(small, max(image_side, _MIN_SCALE * base.side))
        affordable = base.affordable_side(seconds, _WANTED_STEPS * BATCH * _TRAINING_COST)
        weights = squashed(base.weights, max(smallest, min(affordable, largest)))
        side = weights.preprocessing.input_shape[0]
        cost *= (side / base.side) ** 2
    if len(search.folds.pairs) > 1:  # both fold models and the final encoder embed all labels
        seconds -= 3 * search.labels * cost
    is_too_short = seconds < _MIN_STEPS * BATCH * _TRAINING_COST * cost
    return None if is_too_short else {"from": base.key, "side": side, "cost": cost}


def _pseudo_labels(
    teacher: FitEncoder, data: EvalData, job: FitJob, seconds_left: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the targets with pseudo-labels for some unlabelled rows, and those rows.

    The most confident are kept class by class, so that easy classes do not crowd out hard ones.
    """
    rows = job.inputs.images.shuffled(data.unlabeled)[:_MAX_PSEUDO_LABELS]
    seconds = _LABELLING_FRACTION * seconds_left
    rows = np.sort(rows[: job.count("guessed", lambda: embed_for(seconds, [teacher], rows, 1))])
    features = teacher.features_of(np.union1d(data.train, rows), teacher.width)
    train = data.examples(features, data.train)
    head = Lda(train, data.task, LinearSettings(), None, CPU).fit(train, {"weight_decay": 0.3})
    best = head.outputs(data.examples(features, rows)).topk(2)
    predicted = best.indices[:, 0].numpy()
    ranked = np.argsort(best.values.diff()[:, 0].numpy(), kind="stable")  # the widest margin first
    by_class = (ranked[predicted[ranked] == each] for each in np.unique(predicted))
    kept = np.concatenate([each[: math.ceil(_KEPT_FRACTION * len(each))] for each in by_class])
    targets = data.targets.copy()
    targets[rows[kept]] = predicted[kept]
    return targets, np.sort(rows[kept])
