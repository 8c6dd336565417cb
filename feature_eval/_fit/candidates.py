"""The candidate encoders of a fit, and the share of the time that each gets."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feature_eval._data import EvalData
from feature_eval._features import EncoderFeatures
from feature_eval._fit.job import FitJob
from feature_eval._fit.pretraining import adapt_public, pretrain_own
from feature_eval._tasks.classification import Classification
from simclr._console import notice, warn
from simclr._data.image_set import sample
from simclr._models.architecture import SMALL
from simclr._models.weights import Weights


class Candidate(NamedTuple):
    """A way to make an encoder from the training data in so many seconds, in a folder of its own.

    One that reads labels notes them in its weights' history, and is then judged on the others.
    """

    name: str
    train: Callable[[FitJob, EvalData, float, Path], Weights | None]
    share: float  # the most of the budget. The last candidate to run takes all that is left
    starts_from_public: bool


CANDIDATES = (
    Candidate("own", pretrain_own, 0.15, starts_from_public=False),
    Candidate("adapted", adapt_public, 1.0, starts_from_public=True),
)

# The most of the budget for embedding labelled, test and unlabelled images, and for the heads.
_LABELLED_SHARE, _TEST_SHARE, _UNLABELLED_SHARE, _COMPARING_SHARE = 0.4, 0.2, 0.15, 0.08
_BEFORE_ANY_TIMING = 0.8  # of what is left, where nothing tells what embedding will cost
_FEWEST_LABELLED, _FEWEST_TEST, _MOST_UNLABELLED = 200, 100, 20_000
_SHORTEST_RUN, _RUN_OVERHEAD = 2.0, 8.0  # seconds


class FitEncoder:
    """A given or a trained encoder. Its features are L2-normalised, as in a join."""

    def __init__(
        self, name: str, weights: Weights, job: FitJob, candidate: Candidate | None = None
    ) -> None:
        self.name, self.weights, self.candidate = name, weights, candidate
        self.seconds = job.journal.seconds_of(name)  # of training and embedding
        world, inputs = job.world, job.inputs
        if weights.architecture.base_model == SMALL:  # cheap enough to stay exact
            world = replace(world, frozen_precision="fp32")
        joined = Weights.joined([weights])
        self.features = EncoderFeatures(joined, inputs.images, world, inputs.source.settings)

    @property
    def is_given(self) -> bool:
        return self.candidate is None

    @property
    def is_from_public(self) -> bool:
        return self.candidate is not None and self.candidate.starts_from_public

    def embed(self, rows: np.ndarray) -> None:
        began = time.monotonic()
        self.features.prefetch(rows)
        self.seconds += time.monotonic() - began


def train_candidates(job: FitJob, data: EvalData) -> tuple[list[FitEncoder], EvalData]:
    """The given encoders and the trained ones, and as much data as there is time to embed."""
    given = [FitEncoder(each.name, each.weights, job) for each in job.inputs.encoders]
    cost = job.journal.get_or_record("seconds an image", lambda: seconds_an_image(given))
    data, trained = _affordable(job, data, cost), list[FitEncoder]()
    unlabelled = min(count_to_spread_over(data), _UNLABELLED_SHARE * job.budget / max(cost, 1e-9))
    images = len(data.train) + len(data.valid) + len(data.test) + unlabelled
    candidates = [each for each in CANDIDATES if given or not each.starts_from_public]
    for candidate in candidates:
        embedding = images * (cost + seconds_an_image(trained))
        free = job.seconds_left - embedding - _COMPARING_SHARE * job.budget
        if candidate is not candidates[-1]:
            seconds = min(candidate.share * job.budget, free / 2)
        elif given or trained:
            seconds = free - _RUN_OVERHEAD
        else:
            seconds = max(_SHORTEST_RUN, _BEFORE_ANY_TIMING * free - _RUN_OVERHEAD)
        if weights := _train(candidate, job, data, seconds):
            trained.append(FitEncoder(candidate.name, weights, job, candidate))
    return given + trained, data


def _train(candidate: Candidate, job: FitJob, data: EvalData, planned: float) -> Weights | None:
    name, folder = candidate.name, job.out / candidate.name
    seconds = job.journal.get_or_record(f"seconds for {name}", lambda: round(planned, 1))
    if seconds < _SHORTEST_RUN:
        warn(f"there is no time to train the {name} encoder. Raise max_minutes.")
        return None
    notice(f"training the {name} encoder for {seconds:.0f} seconds, in {folder}")
    began = time.monotonic()
    weights = candidate.train(job, replace(data, test=data.test[:0]), seconds, folder)
    if weights:
        job.journal.finish_stage(name, seconds, time.monotonic() - began)
    return weights


def _affordable(job: FitJob, data: EvalData, seconds_an_image: float) -> EvalData:
    def most(share: float, fewest: int) -> int:
        return max(fewest, int(share * job.budget / max(seconds_an_image, 1e-9)))

    count, seed = (
        most(_LABELLED_SHARE, max(_FEWEST_LABELLED, 2 * data.task.width)),
        job.settings.seed,
    )
    valid = data.at_most(data.valid, count // 4, seed)
    train = data.at_most(data.train, count - len(valid), seed)
    test = sample(data.test, most(_TEST_SHARE, _FEWEST_TEST))
    for name, used, every in (("training", train, data.train), ("test", test, data.test)):
        if len(used) < len(every):
            warn(
                f"the time allows {len(used):,} of the {len(every):,} labelled {name} images. "
                "Raise max_minutes to use more."
            )
    return replace(data, train=train, valid=valid, test=test)


def count_to_spread_over(data: EvalData) -> int:
    """How many unlabelled images are worth embedding. Fewer than the labels would add little."""
    count = min(len(data.unlabeled), _MOST_UNLABELLED)
    return count if isinstance(data.task, Classification) and count >= len(data.train) else 0


def seconds_an_image(encoders: Sequence[FitEncoder]) -> float:
    return sum(encoder.features.seconds_an_image() for encoder in encoders)
