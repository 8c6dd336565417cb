"""Builds the `Training` of a fine-tune, of a student and of the adapter runs in a fit."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from feature_eval.core.output import RESULTS
from feature_eval.train.feeds import Feed
from simclr.config.schema import ResolvedTraining, TrainingSettings
from simclr.engine import (
    Batches,
    Fingerprints,
    Method,
    Sampler,
    Training,
    Workload,
    World,
    build_optimizer,
    resolve,
)
from simclr.io.console import say
from simclr.io.files import read_text
from simclr.io.run_folder import RunFolder

Resolved = TypeVar("Resolved", bound=ResolvedTraining)


class TrainingSet(NamedTuple):
    """The examples that a run trains on."""

    feed: Feed
    rows: np.ndarray
    targets: Tensor  # for every row of the source
    fingerprints: Fingerprints  # which must be the same on a resume
    probabilities: np.ndarray | None = None  # of sampling each row, if they are not equal


class Defaults(NamedTuple):
    """The values for the settings that are `auto`."""

    batch_size: int
    learning_rate: float
    epochs: Callable[[int], float]  # given the steps in an epoch


def build_training(
    schema: type[Resolved],
    settings: TrainingSettings,
    defaults: Defaults,
    method: Method,
    examples: TrainingSet,
    snapshot: Callable[[], dict[str, Any]],
    world: World,
    make_optimizer: Callable[[Resolved], Optimizer] | None = None,
) -> Training:
    """Resolves the remaining `auto` settings, and builds the optimizer and the batches.

    The method must be on its device. `snapshot` returns the model as checkpoints store it.
    Without `make_optimizer`, all trainable weights get one learning rate.
    """
    feed, rows, targets, fingerprints, probabilities = examples
    (example,) = feed.plain([rows[:1]])
    work = Workload(method.network, example, len(rows), *defaults)
    resolved = resolve(schema, settings, work, world)
    if make_optimizer:
        optimizer = make_optimizer(resolved)
    else:
        optimizer = build_optimizer([(method, resolved.learning_rate)], resolved)
    sampler = Sampler(rows, resolved.batch_size, resolved.seed, probabilities)
    batches = Batches(sampler, feed.load, targets)

    def record(folder: RunFolder) -> None:
        folder.record_splits([feed.manifest.names[row] for row in feed.splits.made_test], [])

    return Training(
        resolved, method, optimizer, batches, feed.views, snapshot, fingerprints, record
    )


def finished_results(folder: Path) -> dict[str, Any]:
    """What a command returns if it is asked to resume in a folder where it has finished."""
    say(f"{folder} is finished; there is nothing to do.")
    return dict(json.loads(read_text(folder / RESULTS)))
