"""The candidate encoders of a fit, cheapest first, with the rules for when each is tried."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from feature_eval.search.job import FitJob, leave_out
from feature_eval.search.search import MAX_UPSCALING, SMALL_SCALE, Search
from feature_eval.search.teaching import add_labels, pretrained, teach
from feature_eval.search.trial import FitEncoder, Trial
from feature_eval.search.tuning import tune
from feature_eval.train.supervised import is_small
from simclr.config.schema import DEFAULT_PUBLIC
from simclr.io.clock import now
from simclr.io.console import notice, stage
from simclr.io.errors import TrainingError, UserError
from simclr.io.run_folder import RunFolder
from simclr.models import JoinedWeights, Weights, is_resizable, squashed
from simclr.training import EncoderSource

# SigLIP was trained on captions, and so makes other errors than DINOv2.
_SIGLIP, _LARGER = "hf:google/siglip-base-patch16-224", "hf:facebook/dinov2-base"
_TRAINED = "own", "semi", "adapted", "tuned"
_MIN_SECONDS = 2.0  # for any candidate
# Pretraining competes with a public encoder only if there are this many images, and if its time
# would be enough for that encoder to embed `_AMPLE_IMAGES`.
_ENOUGH_IMAGES, _AMPLE_IMAGES = 500, 1000


def _resized(search: Search, seconds: float, folder: Path) -> list[Trial]:
    """The whole image at half size, or larger if the start had no time for all the labels."""
    start, job, (decoding, network) = search.start, search.job, search.start.features.speed
    side = small = SMALL_SCALE * start.side
    work = max(0.0, seconds / search.labels - decoding) / max(network, 1e-9)
    if len(search.trials[0].data.train) < len(search.data.train):
        useful = min(MAX_UPSCALING * job.inputs.images.typical_side, start.side)
        side = max(small, min(math.sqrt(work) * start.side, useful))
    elif work < SMALL_SCALE**2 and not job.names("resized"):
        side = 0
    side = job.journal.get_or_record("resized to", lambda: side)
    return _whole(search, seconds, folder, side) if side else []


def _whole(search: Search, seconds: float, folder: Path, side: float = 0) -> list[Trial]:
    """The starting encoder on the whole image, by default at its own size."""
    weights = squashed(search.start.weights, side or search.start.side)
    return search.evaluate(FitEncoder(folder.name, weights, search.job))


def _public(name: str, factor: float, search: Search, seconds: float, folder: Path) -> list[Trial]:
    """Another public encoder, if there is time. It takes `factor` times the work of DINOv2."""
    job, is_named = search.job, search.job.names(folder.name)
    if not (is_named or search.start.key == DEFAULT_PUBLIC):
        return []
    cost = search.start.features.speed.scaled(factor)
    is_affordable = is_named or (search.labels * cost <= seconds and search.budget.can_test(cost))
    if not job.journal.get_or_record(f"affords {name}", lambda: is_affordable):
        notice(f"there is no time to try {name}. A larger max_minutes would allow it")
        return []
    dataset = job.inputs.source.settings.updated(input_shape="auto")
    try:
        weights = EncoderSource.open(name, dataset).weights
    except UserError as error:
        if is_named:
            raise
        job.left_out.update(leave_out(name, error))
        return []
    weights = job.inputs.source.measured(weights, job.inputs.images.manifest)
    return search.evaluate(FitEncoder(name, weights, job))


def _adapt(search: Search, seconds: float, folder: Path) -> list[Trial]:
    """Continues the starting encoder with `--config adapt`."""
    recipe = ["adapt", {"fine_tune_from": search.start.key}]
    return search.evaluate(pretrained(search, recipe, seconds, folder))


def _has_private_start(search: Search) -> bool:
    return not search.start.weights.kind.has_public_base


def _suits_pretraining(search: Search) -> bool:
    """Whether there are the images and the time to beat the starting encoder."""
    has_time = search.budget.allot("own") > _AMPLE_IMAGES * search.start.cost
    has_images = len(search.data.train) + len(search.unlabeled) >= _ENOUGH_IMAGES
    return _has_private_start(search) or (has_time and has_images and search.has_classes_to_guess)


def _is_single(weights: Weights) -> bool:
    return not isinstance(weights, JoinedWeights)


class Candidate(NamedTuple):
    """A way to make an encoder. `make` gets the search, its seconds and a folder of its own."""

    name: str  # also the key of its encoder
    make: Callable[[Search, float, Path], list[Trial]]
    takes: Callable[[Weights], bool] | None  # the starting encoders that suit it, if it needs one
    is_promising: Callable[[Search], bool] = lambda _: True

    def applies_to(self, job: FitJob) -> bool:
        return self.takes is None or any(self.takes(x.weights) for x in job.inputs.encoders[:1])


CANDIDATES = (
    Candidate("resized", _resized, is_resizable),
    Candidate("siglip", partial(_public, _SIGLIP, 3.0), bool),
    Candidate("whole", _whole, is_resizable, lambda _: False),
    Candidate("larger", partial(_public, _LARGER, 3.8), bool),
    Candidate("adapted", _adapt, _is_single, _has_private_start),
    Candidate("own", teach, None, _suits_pretraining),
    Candidate("semi", add_labels, None, lambda search: search.wants_semi),
    Candidate("tuned", tune, lambda weights: _is_single(weights) and not is_small(weights)),
)


def try_candidates(search: Search) -> None:
    """Tries each candidate, and gives any time that is left to label propagation."""
    for candidate in CANDIDATES:
        with stage(candidate.name):
            _try(candidate, search)
    if not search.job.reuses_only:
        with stage("label propagation"):
            search.propagate_in("last spread", search.chosen.encoders)


def _try(candidate: Candidate, search: Search) -> None:
    """Makes and evaluates a candidate, if it is promising or requested and the time allows."""
    job, name, folder = search.job, candidate.name, search.job.out / candidate.name
    seconds = job.journal.get_or_record(f"seconds for {name}", lambda: _allotted(candidate, search))
    began, is_resumed = now(), folder.exists()
    if seconds < _MIN_SECONDS and not is_resumed:
        if not job.names(name):
            return
        if name in _TRAINED:  # a frozen encoder is as good without time, so it may overrun
            raise _no_time_for(name)
    try:
        trials = candidate.make(search, max(seconds, _MIN_SECONDS), folder)
    except (TrainingError, UserError) as error:
        cannot_begin = name in ("adapted", "own") and not RunFolder(folder).checkpoints.newest()
        may_go_on = search.trials and (cannot_begin or isinstance(error, TrainingError))
        if job.names(name) or not may_go_on:
            raise
        job.warn(f"the {name} encoder is left out, since {error}")
        trials = []
    if trials:
        search.add(trials)
    elif job.names(name):
        raise _no_time_for(name)
    key = trials[0].encoder.key if trials else name
    job.journal.finish_stage(key, seconds if is_resumed else 0, now() - began)


def _allotted(candidate: Candidate, search: Search) -> float:
    job, name = search.job, candidate.name
    if not search.trials:  # without a given encoder, only pretraining can provide one
        return max(_MIN_SECONDS, search.budget.allot(name)) if name == "own" else 0.0
    is_auto = job.settings.candidates == "auto" and not job.reuses_only
    is_wanted = candidate.is_promising(search) if is_auto else job.names(name)
    if not (candidate.applies_to(job) and is_wanted):
        return 0.0
    is_before_tuning = name in _TRAINED[:-1] and job.names("tuned")
    return round(search.budget.allot(name) / (2 if is_before_tuning else 1), 1)


def _no_time_for(name: str) -> UserError:
    return UserError(
        f"too little time is left to train the candidate {name}. Raise max_minutes or drop it from "
        "candidates, and choose another --out."
    )
