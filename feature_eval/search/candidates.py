"""The candidate encoders of a fit, cheapest first, with the rules for when each is tried."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from feature_eval.core.settings import DEFAULT_PUBLIC
from feature_eval.search.job import FitJob, leave_out
from feature_eval.search.search import MAX_UPSCALING, SMALL_SCALE, Search
from feature_eval.search.trial import FitEncoder
from feature_eval.search.tuning import tune
from feature_eval.train.pretraining import pretrain_for
from feature_eval.train.supervised import is_small
from simclr.io.clock import now
from simclr.io.console import notice
from simclr.io.errors import TrainingError, UserError
from simclr.io.run_folder import RunFolder
from simclr.models import JoinedWeights, Weights, is_resizable, squashed
from simclr.training import EncoderSource

_LARGE_SCALE = 1.5  # an input size, relative to the encoder's own
_MIN_TESTED = 200  # an encoder must have time for this many test images, and for the labels
# SigLIP was trained on captions, and so makes other errors than DINOv2.
_SIGLIP, _LARGER = "hf:google/siglip-base-patch16-224", "hf:facebook/dinov2-base"
_MIN_SECONDS, _MIN_SPARE_SECONDS = 2.0, 60  # for any candidate, and to pretrain in leftover time
# Pretraining competes with a public encoder only if there are this many images, and if the free
# time would be enough for that encoder to embed `_AMPLE_IMAGES`.
_ENOUGH_IMAGES, _AMPLE_IMAGES = 500, 10_000


def _resized(search: Search, seconds: float, folder: Path) -> FitEncoder | None:
    """The whole image at half size, or larger if the baseline had no time for all the labels."""
    start = search.trials[0].encoder

    def choose() -> float:
        affordable = start.affordable_side(seconds, search.labels)
        small = SMALL_SCALE * start.side
        if len(search.trials[0].data.train) == len(search.data.train):
            return small if affordable >= small or search.job.names("resized") else 0.0
        largest = min(affordable, MAX_UPSCALING * search.job.image_side, start.side)
        return max(largest, small)

    side = search.job.journal.get_or_record("resized to", choose)
    return FitEncoder(folder.name, squashed(start.weights, side), search.job) if side else None


def _whole(search: Search, seconds: float, folder: Path) -> FitEncoder | None:
    """The whole image at the encoder's own size, or larger if the images and the time allow."""
    start = search.trials[0].encoder
    own = start.weights.preprocessing

    def choose() -> float:
        affordable = start.affordable_side(seconds, search.labels + _MIN_TESTED)
        if min(affordable, search.job.image_side) >= _LARGE_SCALE * start.side:
            return _LARGE_SCALE * start.side
        is_cropped = own.center_crop < 1 or own.crop_mode != "squash"
        is_wanted = search.job.names("whole") or (is_cropped and affordable >= start.side)
        return start.side if is_wanted else 0

    side = search.job.journal.get_or_record("whole at", choose)
    return FitEncoder(folder.name, squashed(start.weights, side), search.job) if side else None


def _public(
    name: str, factor: float, search: Search, seconds: float, folder: Path
) -> FitEncoder | None:
    """Opens another public encoder, if there is time. It is `factor` times slower than DINOv2."""
    job, start, is_named = search.job, search.trials[0].encoder, search.job.names(folder.name)
    if not (is_named or start.key == DEFAULT_PUBLIC):
        return None
    needed = (search.labels + _MIN_TESTED) * factor * start.cost
    if not job.journal.get_or_record(f"affords {name}", lambda: is_named or needed <= seconds):
        notice(f"there is no time to try {name}. A larger max_minutes would allow it")
        return None
    dataset = job.inputs.source.settings.updated(input_shape="auto")
    try:
        weights = EncoderSource.open(name, dataset).weights
    except UserError as error:
        if is_named:
            raise
        job.left_out.update(leave_out(name, error))
        return None
    return FitEncoder(name, job.inputs.source.measured(weights, job.inputs.images.manifest), job)


class Candidate(NamedTuple):
    """A way to make an encoder. `make` gets the search, its seconds and a folder of its own."""

    name: str  # also the key of its encoder
    make: Callable[[Search, float, Path], FitEncoder | None]
    fraction: float  # of the free time that it may use
    takes: Callable[[Weights], bool] | None  # the starting encoders that suit it, if it needs one
    is_promising: Callable[[Search], bool] = lambda _: True

    def applies_to(self, job: FitJob) -> bool:
        return self.takes is None or any(self.takes(x.weights) for x in job.inputs.encoders[:1])


def _pretrain(search: Search, seconds: float, folder: Path, *recipe: Any) -> FitEncoder:
    """Pretrains with SimCLR, by default from scratch with `--config fast`."""
    job, configs, views = search.job, list(recipe or ["fast"]), search.job.views(search.data)
    weights = pretrain_for(job.inputs, job.settings, configs, views, seconds, folder, job.world)
    return FitEncoder(folder.name, weights, job)


def _adapt(search: Search, seconds: float, folder: Path) -> FitEncoder | None:
    """Continues the first given encoder with `--config adapt`, if it can be trained."""
    start = search.trials[0].encoder
    try:
        return _pretrain(search, seconds, folder, "adapt", {"fine_tune_from": start.key})
    except UserError as error:
        if search.job.names("adapted") or RunFolder(folder).checkpoints.newest():
            raise
        search.job.warn(f"{start.name} is not adapted: {error}")
        return None


def _has_public_start(search: Search) -> bool:
    return bool(search.start and search.start.weights.kind.has_public_base)


def _seconds_to_pretrain(search: Search) -> float:
    """The free time, minus the time to embed the labelled images with two more encoders."""
    return search.seconds_free() - 2 * search.labels * search.trials[0].encoder.cost


def _gains_from_size(search: Search) -> bool:
    return search.start in search.kept or search.best.encoder.key != "resized"


def _has_enough_images(search: Search) -> bool:
    return len(search.data.train) + len(search.data.unlabeled) >= _ENOUGH_IMAGES


def _suits_pretraining(search: Search) -> bool:
    """Whether pretraining may beat the given encoder.

    That takes a long time, and images unlike those that a public encoder knows. A lead for the
    multi-layer readout is a sign of such images.
    """
    if not (search.start and _has_public_start(search)):
        return True
    is_ample = _seconds_to_pretrain(search) > _AMPLE_IMAGES * search.start.cost
    return _has_enough_images(search) and bool(search.best.readout) and is_ample


def _has_spare_time(search: Search) -> bool:
    return _has_enough_images(search) and _seconds_to_pretrain(search) > _MIN_SPARE_SECONDS


def _is_single(weights: Weights) -> bool:
    return not isinstance(weights, JoinedWeights)


CANDIDATES = (
    Candidate("resized", _resized, 0.8, is_resizable),
    Candidate("siglip", partial(_public, _SIGLIP, 3.0), 0.55, bool),
    Candidate("whole", _whole, 0.25, is_resizable, _gains_from_size),
    Candidate("larger", partial(_public, _LARGER, 3.8), 0.35, bool, _gains_from_size),
    Candidate("own", _pretrain, 0.2, None, _suits_pretraining),
    Candidate("adapted", _adapt, 0.5, _is_single, _suits_pretraining),
    Candidate("tuned", tune, 1.0, lambda weights: _is_single(weights) and not is_small(weights)),
)
# These use any time that the other candidates and label propagation have left.
_LAST_CANDIDATES = (
    Candidate("adapted", _adapt, 0.55, _is_single, _has_spare_time),
    Candidate("own", _pretrain, 0.7, None, _has_spare_time),
)


def try_candidates(search: Search) -> None:
    """Tries each candidate. Label propagation is tested after the first, and applied at the end."""
    for candidate in CANDIDATES:
        _try(candidate, search, "seconds")
        if candidate is CANDIDATES[0]:
            search.try_propagation()
    search.propagate("spread")
    for candidate in _LAST_CANDIDATES:
        _try(candidate, search, "spare seconds")
    search.propagate("last spread")


def _try(candidate: Candidate, search: Search, stage: str) -> None:
    """Makes and evaluates a candidate, if it is promising or requested and the time allows."""
    job, name, folder = search.job, candidate.name, search.job.out / candidate.name
    seconds = job.journal.get_or_record(f"{stage} for {name}", lambda: _allotted(candidate, search))
    if seconds < _MIN_SECONDS and (candidate in _LAST_CANDIDATES or not job.names(name)):
        return
    began, is_resumed = now(), folder.exists()
    # A frozen encoder is as good without time as with it, so a named one may overrun the budget.
    has_time = seconds >= _MIN_SECONDS or name not in ("own", "adapted", "tuned")
    try:
        if has_time and (encoder := candidate.make(search, max(seconds, _MIN_SECONDS), folder)):
            search.add(search.evaluate(encoder))
            name = encoder.key
        elif job.names(name):
            raise UserError(
                f"too little time is left to train the candidate {name}. Raise max_minutes or "
                "drop it from candidates, and choose another --out."
            )
    except TrainingError as error:
        if job.names(name) or not search.trials:
            raise
        job.warn(f"the {name} encoder is left out, since {error}")
    job.journal.finish_stage(name, seconds if is_resumed else 0, now() - began)


def _allotted(candidate: Candidate, search: Search) -> float:
    job = search.job
    if job.journal.seconds_of(candidate.name) or not candidate.applies_to(job):  # or it was tried
        return 0.0
    if not search.trials:  # without a given encoder, only pretraining can provide one
        return max(_MIN_SECONDS, 0.7 * search.seconds_free()) if candidate.name == "own" else 0.0
    is_auto = job.settings.candidates == "auto" and not job.reuses_only
    if not (candidate.is_promising(search) if is_auto else job.names(candidate.name)):
        return 0.0
    added_cost = min(each.cost for each in search.encoders)
    free = search.seconds_free(added_cost) - search.seconds_to_propagate()
    # Without a public encoder, no later candidate could use the time.
    is_last = candidate.name == "adapted" and not _has_public_start(search)
    return round(free * (1 if is_last else candidate.fraction), 1)
