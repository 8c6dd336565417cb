"""The candidate encoders of a fit, cheapest first, and when each is worth its share of the time."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from feature_eval.core.settings import FitSettings
from feature_eval.search import frozen
from feature_eval.search.encoder import FitEncoder
from feature_eval.search.pretraining import adapt_public, pretrain_own
from feature_eval.search.search import Search
from feature_eval.search.tuning import tune
from simclr.io.errors import TrainingError, UserError

_SHORTEST, _LEAST_SPARE = 2.0, 60  # seconds
_ENOUGH_IMAGES = 500  # to pretrain on, beside a public encoder
_AMPLE_IMAGES = 10_000  # that the free time could embed at the public encoder's own size


class Candidate(NamedTuple):
    """A way to make an encoder from the training data in so many seconds, in a folder of its own.

    One that reads labels brings stand-ins that did not, on which it is judged.
    """

    name: str
    make: Callable[[Search, float, Path], FitEncoder | None]
    share: float  # the most of the free time
    is_promising: Callable[[Search], bool] = lambda _: True


def _has_public_start(search: Search) -> bool:
    return bool(search.start and search.start.weights.kind.has_public_base)


def _seconds_to_pretrain(search: Search) -> float:
    """The free time, less enough to embed the labels with two more encoders."""
    return search.seconds_free() - 2 * search.labels * search.trials[0].encoder.cost


def _is_ample(search: Search) -> bool:
    return bool(search.start and _seconds_to_pretrain(search) > _AMPLE_IMAGES * search.start.cost)


def _gains_from_size(search: Search) -> bool:
    is_start_kept = bool(search.ensemble and search.start in search.ensemble.encoders)
    return is_start_kept or search.best.encoder.name != "resized"


def _has_enough_images(search: Search) -> bool:
    return len(search.data.train) + len(search.data.unlabeled) >= _ENOUGH_IMAGES


def _suits_pretraining(search: Search) -> bool:
    """Beside a public encoder it takes long to pay, and only on images that are foreign to that."""
    if not _has_public_start(search):
        return True
    return _has_enough_images(search) and bool(search.best.readout) and _is_ample(search)


def _has_spare_time(search: Search) -> bool:
    return _has_enough_images(search) and _seconds_to_pretrain(search) > _LEAST_SPARE


CANDIDATES = (
    Candidate("resized", frozen.resized, 0.8),
    Candidate("siglip", frozen.siglip, 0.55),
    Candidate("whole", frozen.whole, 0.25, _gains_from_size),
    Candidate("larger", frozen.larger, 0.35, _gains_from_size),
    Candidate("own", pretrain_own, 0.2, _suits_pretraining),
    Candidate("adapted", adapt_public, 0.5, _suits_pretraining),
    Candidate("tuned", tune, 1.0),
)
# Those that can use any time that the others, and spreading, have left.
_LAST_CANDIDATES = (
    Candidate("adapted", adapt_public, 0.55, _has_spare_time),
    Candidate("own", pretrain_own, 0.7, _has_spare_time),
)


def check_names(settings: FitSettings) -> None:
    names = [each.name for each in CANDIDATES]
    if settings.candidates != "auto" and (unknown := {*settings.candidates} - {*names, "none"}):
        raise UserError(f"candidates has {min(unknown)}. Name any of {', '.join(names)}, or none.")


def try_candidates(search: Search) -> None:
    """Tries each in turn, and spreads the labels: early for a first look, and last in earnest."""
    for candidate in CANDIDATES:
        _try(candidate, search, "seconds")
        if candidate is CANDIDATES[0]:
            search.try_spreading()
    search.spread("spread")
    for candidate in _LAST_CANDIDATES:
        _try(candidate, search, "spare seconds")
    search.spread("last spread")


def _try(candidate: Candidate, search: Search, stage: str) -> None:
    """Makes and judges it, if it is promising or asked for, and the time allows."""
    job, name, folder = search.job, candidate.name, search.job.out / candidate.name
    seconds = job.journal.get_or_record(f"{stage} for {name}", lambda: _allotted(candidate, search))
    if seconds < _SHORTEST:
        return
    began, is_resumed = time.monotonic(), folder.exists()
    try:
        if encoder := candidate.make(search, seconds, folder):
            search.add(search.judge(encoder))
            name = encoder.key
    except TrainingError as error:
        if not search.trials:
            raise
        job.warn(f"the {name} encoder is left out, since {error}")
    job.journal.finish_stage(name, seconds * is_resumed, time.monotonic() - began)


def _allotted(candidate: Candidate, search: Search) -> float:
    job = search.job
    if job.journal.seconds_of(candidate.name):  # it has had its turn
        return 0.0
    if not search.trials:  # nothing else could be the classifier
        return max(_SHORTEST, 0.7 * search.seconds_free()) * (candidate.name == "own")
    named = job.settings.candidates
    if job.reuses_only or not (
        candidate.is_promising(search) if named == "auto" else candidate.name in named
    ):
        return 0.0
    added_cost = min(each.cost for each in search.encoders)
    free = search.seconds_free(added_cost) - search.seconds_to_spread()
    # Without a public encoder, nothing follows pretraining that could use the time.
    is_last = candidate.name == "adapted" and not _has_public_start(search)
    return round(free * (1 if is_last else candidate.share), 1)
