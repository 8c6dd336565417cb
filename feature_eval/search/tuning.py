"""The candidate `tuned`: adapters trained on the labels, followed by a round of self-training.

Two fold models are each trained on half of the labels, and evaluated on the other half. If they
enter the ensemble, one is trained further on all labels, and then on its own pseudo-labels too.
"""

import copy
import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feature_eval.core.eval_data import EvalData
from feature_eval.core.settings import LinearSettings
from feature_eval.core.tasks.kinds import Classification
from feature_eval.core.tasks.task import Task
from feature_eval.estimators.solvers import Lda
from feature_eval.search.job import FitJob
from feature_eval.search.search import MAX_UPSCALING, SMALL_SCALE, Search
from feature_eval.search.trial import FitEncoder, embed_for
from feature_eval.train.feeds import LightFeed, resized_for_training
from feature_eval.train.supervised import BackboneWithHead, Supervised
from feature_eval.train.training import Defaults, TrainingSet, build_training
from simclr.config.schema import ResolvedTraining, TrainingSettings
from simclr.data import CPU, History, in_batches
from simclr.engine import Request, Run, locked_run_dir, with_precision
from simclr.io.clock import now
from simclr.io.console import notice
from simclr.io.run_folder import ENCODER, RunFolder
from simclr.io.tensor_files import FORMAT, save_tensors
from simclr.models import (
    DEFAULT_ADAPTER_RANK,
    Weights,
    is_resizable,
    read_weights,
    squashed,
)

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
_BATCH = 16
_HEAD_INIT_IMAGES = 256  # the head is initialised from this many, or from two of each class
_LOGIT_SCALE, _REGRESSION_SCALE = 16.0, 4.0  # of the cosine head
_LABEL_SMOOTHING = 0.1
_MIN_LABELLED_FRACTION = 0.3  # of a batch. The other images have pseudo-labels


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
        image_seconds = self.step_seconds / (_BATCH * _TRAINING_COST)
        seconds -= _SETUP_SECONDS + min(len(data.train), _HEAD_INIT_IMAGES) * image_seconds
        views = _MAX_EPOCHS * len(data.train) + _MAX_PSEUDO_EPOCHS * len(pseudo_rows)
        seconds = max(0.1, min(seconds, (views / _BATCH + _EXTRA_STEPS) * self.step_seconds))
        seconds = self.job.journal.get_or_record(f"seconds for {name}", lambda: seconds)
        notice(f"training adapters for {seconds:.0f} seconds, in {self.folder / name}")
        rate = self.rate * min(1, _FULL_RATE_STEPS * self.step_seconds / seconds) ** 0.5
        return train_adapters(self.job, start, data, pseudo_rows, seconds, rate, self.folder / name)


def tune(search: Search, seconds: float, folder: Path) -> FitEncoder | None:
    """Trains the first given encoder, or the adapted one if that is in the ensemble."""
    job, data, end = search.job, search.data, now() + seconds
    if not (plan := job.journal.get_or_record("tuning", lambda: _plan(search, seconds))):
        return None
    base = next(each for each in search.encoders if each.key == plan["from"]).weights
    if plan["side"]:
        base = resized_for_training(base, plan["side"])
    runs = _Runs(job, folder, _BATCH * _TRAINING_COST * plan["cost"], _learning_rate(search))
    none = data.train[:0]
    job.views(data)  # they are chosen with all the labels, before any run sees half of them
    max_labels = max(_MIN_HEAD_LABELS, int(_HEAD_FRACTION * seconds / plan["cost"]))

    def encoder_of(weights: Weights, fold_models: list[FitEncoder]) -> FitEncoder:
        return FitEncoder(folder.name, weights, job, fold_models, max_labels)

    pairs, fold_models = search.folds.pairs, list[FitEncoder]()
    parts = data.halves(job.settings.seed) if len(pairs) > 1 else [pairs[0][0]]
    for number, rows in enumerate(parts, 1):
        part, time_each = replace(data, train=rows), _FOLDS_FRACTION * seconds / len(parts)
        weights = runs.train(f"stand-in-{number}", base, part, none, time_each)
        fold_models.append(encoder_of(weights, []))
    first, began = copy.copy(fold_models[0]), now()
    first.fold_models = fold_models[1:]
    trials = search.evaluate(first)
    end -= (now() - began) / len(fold_models)  # to evaluate the final encoder
    is_kept = first in search.ensemble_with(trials).encoders
    if not job.journal.get_or_record("tuning goes on", lambda: is_kept):
        notice("the fold models score below the other encoders, so tuning stops")
        return first

    left = end - now()
    has_unlabeled = isinstance(data.task, Classification) and len(data.unlabeled) >= len(data.train)
    has_time = left > _MIN_STEPS * 1.5 * runs.step_seconds
    if not job.journal.get_or_record("self-training", lambda: has_unlabeled and has_time):
        return encoder_of(runs.train("all-labels", first.weights, data, none, left), fold_models)
    teacher = runs.train("all-labels", first.weights, data, none, _ALL_LABELS_FRACTION * left)
    labelled, left = replace(data, train=trials[0].data.train), end - now()
    targets, pseudo_rows = _pseudo_labels(encoder_of(teacher, []), labelled, left)
    extended, left = replace(data, targets=targets), end - now()
    return encoder_of(runs.train("self-trained", teacher, extended, pseudo_rows, left), fold_models)


def _learning_rate(search: Search) -> float:
    """The worse the frozen encoder scores, the further its features have to move."""
    score = max(trial.score for trial in search.trials if trial.encoder is search.start)
    return float(np.interp(1 - score / search.data.task.best_score, _ERRORS, _RATES))


def _plan(search: Search, seconds: float) -> dict[str, Any] | None:
    """Chooses the encoder and its input size, and estimates its seconds per image."""
    assert search.start
    base = next((each for each in search.kept if each.key == "adapted"), search.start)
    side, cost, image_side = 0, base.cost, search.job.image_side
    if is_resizable(base.weights):
        small = SMALL_SCALE * base.side
        largest = min(base.side, max(MAX_UPSCALING * image_side, small))
        smallest = min(small, max(image_side, _MIN_SCALE * base.side))
        affordable = base.affordable_side(seconds, _WANTED_STEPS * _BATCH * _TRAINING_COST)
        weights = squashed(base.weights, max(smallest, min(affordable, largest)))
        side = weights.preprocessing.input_shape[0]
        cost *= (side / base.side) ** 2
    if len(search.folds.pairs) > 1:  # both fold models and the final encoder embed all labels
        seconds -= 3 * search.labels * cost
    is_too_short = seconds < _MIN_STEPS * _BATCH * _TRAINING_COST * cost
    return None if is_too_short else {"from": base.key, "side": side, "cost": cost}


def _pseudo_labels(
    teacher: FitEncoder, data: EvalData, seconds_left: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the targets with pseudo-labels for some unlabelled rows, and those rows.

    The most confident are kept class by class, so that easy classes do not crowd out hard ones.
    """
    job, seconds = teacher.job, _LABELLING_FRACTION * seconds_left
    rows = job.inputs.images.shuffled(data.unlabeled)[:_MAX_PSEUDO_LABELS]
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


def train_adapters(
    job: FitJob,
    start: Weights,
    data: EvalData,
    pseudo_labelled: np.ndarray,
    seconds: float,
    learning_rate: float,
    folder: Path,
) -> Weights:
    """Trains on the rows `data.train` and `pseudo_labelled`, or resumes the run in the folder."""
    if RunFolder(folder).encoder.exists():
        return read_weights(folder)
    world, task, seed, images = job.world, data.task, job.settings.seed, job.inputs.images
    views = job.views(data)
    feed = LightFeed(job.inputs, start.preprocessing, views.kind, world.device, **views.overrides)
    scale = task.target_scale(data.targets[data.train])
    targets = task.as_tensor(data.targets, scale)
    rows, probabilities = np.concatenate([data.train, pseudo_labelled]), None
    if len(pseudo_labelled):
        labelled = max(_MIN_LABELLED_FRACTION, len(data.train) / len(rows))
        counts = np.array([len(data.train), len(pseudo_labelled)])
        probabilities = np.repeat([labelled, 1 - labelled] / counts, counts)
    fingerprints = {"training images": (len(rows), images.fingerprint(rows))}
    examples = TrainingSet(feed, rows, targets, fingerprints, probabilities)

    cosine_scale = _LOGIT_SCALE if task.classes else _REGRESSION_SCALE
    network = BackboneWithHead(
        start, task.width, seed, rank=DEFAULT_ADAPTER_RANK, cosine_scale=cosine_scale
    )
    network.eval().to(world.device).omit_backbone_from_checkpoints()
    first = data.at_most(data.train, max(_HEAD_INIT_IMAGES, 2 * task.width), seed)
    _initialise_head(network, feed, first, targets[first], task)
    smooth = partial(F.cross_entropy, label_smoothing=_LABEL_SMOOTHING)
    method = Supervised(network, task, scale, smooth if isinstance(task, Classification) else None)

    given = TrainingSettings(
        **job.settings.model_dump(include={"device", "precision", "seed"}),
        epochs=None,
        max_minutes=seconds / 60,
        warmup_epochs="8%",
        optimizer="adam",
        weight_decay=0.01,
        clip_grad_norm=1.0,
        log_every_n_steps=5,
        checkpoint_every_n_minutes=0.5,
        compile=False,
    )
    request = Request(given, (), folder, folder, folder.exists())
    with locked_run_dir(request, ENCODER, world) as run_dir:
        settings = with_precision(run_dir.settings, world).updated(micro_batch_size=_BATCH)
        defaults = Defaults(_BATCH, learning_rate, epochs=float)
        training = build_training(
            ResolvedTraining, settings, defaults, method, examples, lambda: FORMAT, world
        )
        with Run(training, run_dir, world) as run:
            run.train()
        unlabelled = History(pretrained_on=np.unique(images.contents(pseudo_labelled)))
        history = start.history | data.history_of(data.train) | unlabelled
        save_tensors(network.to_weights(start, history).to_content(), run_dir.folder.encoder)
    return read_weights(folder)


@torch.no_grad()
def _initialise_head(
    network: BackboneWithHead, feed: LightFeed, rows: np.ndarray, targets: Tensor, task: Task
) -> None:
    """Points each output's weights at the mean direction of its images, which saves many steps."""
    batches = feed.plain(in_batches(rows, _BATCH))
    features = torch.cat([network.backbone(batch).float().cpu() for batch in batches])
    columns = F.one_hot(targets, task.width) if isinstance(task, Classification) else targets
    columns = columns.view(len(rows), -1).float()
    directions = (columns - columns.mean(dim=0)).T @ F.normalize(features - features.mean(dim=0))
    network.centre.copy_(features.mean(dim=0))
    network.head.weight.copy_(F.normalize(directions + 1e-6))
    network.head.bias.copy_(task.guess(targets)[0])
