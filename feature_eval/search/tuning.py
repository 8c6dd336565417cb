"""The candidate `tuned`: low-rank adapters, trained on the labels.

Two fold models are each trained on half of the labels, and evaluated on the other half. If they
enter the ensemble, one is trained further on all labels.
"""

import copy
import math
from collections import deque
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feature_eval.core.eval_data import EvalData
from feature_eval.core.tasks.kinds import Classification
from feature_eval.core.tasks.task import Task
from feature_eval.search.ensemble import smallest_of_the_best
from feature_eval.search.job import FitJob
from feature_eval.search.search import MAX_UPSCALING, SMALL_SCALE, Search
from feature_eval.search.trial import FitEncoder, Trial
from feature_eval.train.feeds import LightFeed, resized_for_training
from feature_eval.train.supervised import BackboneWithHead, Supervised
from feature_eval.train.training import Defaults, TrainingSet, build_training
from simclr.config.schema import ResolvedTraining, TrainingSettings
from simclr.data import in_batches
from simclr.engine import Request, Run, locked_run_dir, with_precision
from simclr.io.clock import now
from simclr.io.console import notice
from simclr.io.errors import TrainingError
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
_FOLDS_FRACTION, _HEAD_FRACTION = 0.45, 0.06  # of its time: for the fold models, and for a head
_MAX_EPOCHS, _EXTRA_STEPS = 12, 40  # a run ends after these epochs, plus some steps
_LEARNING_RATE, _FULL_RATE_STEPS = 0.002, 400  # the learning rate falls in runs of more steps
# A run has diverged if its mean loss over some steps has risen by a fraction, to near chance.
_AVERAGED_STEPS, _MAX_RISE, _NEAR_CHANCE = 20, 0.25, 0.9
_MIN_HEAD_LABELS = 500  # labels, if there are as many
_BATCHES = {"cpu": 16, "mps": 32, "cuda": 64}
_HEAD_INIT_IMAGES = 256  # the head is initialised from this many, or from two of each class
_LOGIT_SCALE, _REGRESSION_SCALE = 16.0, 4.0  # of the cosine head
_LABEL_SMOOTHING = 0.1


def tune(search: Search, seconds: float, folder: Path) -> list[Trial]:
    """Trains the starting encoder, or the adapted one if that is in the ensemble."""
    job, data, end = search.job, search.data, now() + seconds
    if not (plan := job.journal.get_or_record("tuning", lambda: _plan(search, seconds))):
        return []
    base = next(each for each in search.encoders if each.key == plan["from"]).weights
    if plan["side"]:
        base = resized_for_training(base, plan["side"])
    cost, batch = plan["cost"], _BATCHES[job.world.device.type]
    max_labels = max(_MIN_HEAD_LABELS, int(_HEAD_FRACTION * seconds / cost))
    job.views(data)  # they are chosen with all the labels, before any run sees half of them

    def trained(name: str, start: Weights, rows: np.ndarray, seconds: float) -> FitEncoder:
        step_seconds = batch * _TRAINING_COST * cost
        seconds -= _SETUP_SECONDS + min(len(rows), _HEAD_INIT_IMAGES) * cost
        most = (_MAX_EPOCHS * len(rows) / batch + _EXTRA_STEPS) * step_seconds
        seconds = job.journal.get_or_record(
            f"seconds for {name}", lambda: max(0.1, min(seconds, most))
        )
        notice(f"training adapters for {seconds:.0f} seconds, in {folder / name}")
        rate = _LEARNING_RATE * min(1, _FULL_RATE_STEPS * step_seconds / seconds) ** 0.5
        weights = train_adapters(
            job, start, replace(data, train=rows), seconds, rate, folder / name
        )
        return FitEncoder(folder.name, weights, job, max_labels=max_labels)

    pairs = search.folds.pairs
    parts = data.halves(job.settings.seed) if len(pairs) > 1 else [pairs[0][0]]
    fold_models = [
        trained(f"stand-in-{number}", base, rows, _FOLDS_FRACTION * seconds / len(parts))
        for number, rows in enumerate(parts, 1)
    ]
    first, began = copy.copy(fold_models[0]), now()
    first.fold_models = fold_models[1:]
    trials = search.evaluate(first)
    end -= (now() - began) / len(fold_models)  # to evaluate the final encoder
    is_kept = first in smallest_of_the_best(search.ensembles_with(trials)).encoders
    if not job.journal.get_or_record("tuning goes on", lambda: is_kept):
        notice("the fold models do not enter the ensemble, so tuning stops")
        return trials
    final = trained("all-labels", first.weights, data.train, end - now())
    final.fold_models = fold_models
    return search.evaluate(final)


def _plan(search: Search, seconds: float) -> dict[str, Any] | None:
    """Chooses the encoder and its input size, and estimates its seconds per image."""
    base = next((each for each in search.chosen.encoders if each.key == "adapted"), search.start)
    side, image_side = 0, search.job.inputs.images.typical_side
    step_images = _BATCHES[search.job.world.device.type] * _TRAINING_COST
    cost = max(base.features.speed.network, 1e-6)  # a run decodes its images only once
    if is_resizable(base.weights):
        small = SMALL_SCALE * base.side
        largest = min(base.side, max(MAX_UPSCALING * image_side, small))
        smallest = min(small, max(image_side, _MIN_SCALE * base.side))
        affordable = base.side * math.sqrt(seconds / (_WANTED_STEPS * step_images * cost))
        weights = squashed(base.weights, max(smallest, min(affordable, largest)))
        side = weights.preprocessing.input_shape[0]
        cost *= (side / base.side) ** 2
    if len(search.folds.pairs) > 1:  # both fold models and the final encoder embed all labels
        seconds -= 3 * search.labels * base.cost_at(side or base.side)
    is_too_short = seconds < _MIN_STEPS * step_images * cost
    return None if is_too_short else {"from": base.key, "side": side, "cost": cost}


def train_adapters(
    job: FitJob, start: Weights, data: EvalData, seconds: float, learning_rate: float, folder: Path
) -> Weights:
    """Trains on the rows `data.train`, or resumes the run in the folder."""
    if RunFolder(folder).encoder.exists():
        return read_weights(folder)
    world, task, seed, images = job.world, data.task, job.settings.seed, job.inputs.images
    views = job.views(data)
    feed = LightFeed(job.inputs, start.preprocessing, views.kind, world.device, **views.overrides)
    scale = task.target_scale(data.targets[data.train])
    targets = task.as_tensor(data.targets, scale)
    rows, batch = data.train, _BATCHES[world.device.type]
    fingerprints = {"training images": (len(rows), images.fingerprint(rows))}
    examples = TrainingSet(feed, rows, targets, fingerprints)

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
        log_every_n_steps=1,
        checkpoint_every_n_minutes=0.5,
        compile=False,
    )
    request = Request(given, (), folder, folder, folder.exists())
    with locked_run_dir(request, ENCODER, world) as run_dir:
        settings = with_precision(run_dir.settings, world).updated(micro_batch_size=batch)
        defaults = Defaults(batch, learning_rate, epochs=float)
        training = build_training(
            ResolvedTraining, settings, defaults, method, examples, lambda: FORMAT, world
        )
        with Run(training, run_dir, world) as run:
            constant = task.guess(targets[rows]).expand(len(rows), -1)
            _train_while_stable(run, float(task.loss(task.loss_inputs(constant), targets[rows])))
        history = start.history | data.history_of(rows)
        save_tensors(network.to_weights(start, history).to_content(), run_dir.folder.encoder)
    return read_weights(folder)


def _train_while_stable(run: Run, chance_loss: float) -> None:
    losses, lowest = deque[float](maxlen=_AVERAGED_STEPS), math.inf
    with closing(run.steps()) as steps:
        for values in steps:
            losses.append(values["train_loss"])
            if len(losses) < _AVERAGED_STEPS:
                continue
            lowest = min(lowest, loss := fmean(losses))
            has_risen = loss > lowest + _MAX_RISE * max(lowest, chance_loss)
            if has_risen and loss > _NEAR_CHANCE * chance_loss:
                raise TrainingError(
                    f"the adapters diverged: by step {run.clock.step:,}, their loss had risen from "
                    f"{lowest:.2f} to {loss:.2f}. Try the candidate own instead."
                )


@torch.no_grad()
def _initialise_head(
    network: BackboneWithHead, feed: LightFeed, rows: np.ndarray, targets: Tensor, task: Task
) -> None:
    """Points each output's weights at the mean direction of its images, which saves many steps."""
    batches = feed.plain(in_batches(rows, _BATCHES["cpu"]))
    features = torch.cat([network.backbone(batch).float().cpu() for batch in batches])
    columns = F.one_hot(targets, task.width) if isinstance(task, Classification) else targets
    columns = columns.view(len(rows), -1).float()
    directions = (columns - columns.mean(dim=0)).T @ F.normalize(features - features.mean(dim=0))
    network.centre.copy_(features.mean(dim=0))
    network.head.weight.copy_(F.normalize(directions + 1e-6))
    network.head.bias.copy_(task.guess(targets)[0])
