"""The candidates that train nothing: the given encoder at other sizes, and other public ones."""

import math
from dataclasses import replace
from pathlib import Path

from feature_eval.core.settings import USUAL_PUBLIC
from feature_eval.search.encoder import FitEncoder
from feature_eval.search.search import Search
from simclr.io.console import notice
from simclr.io.errors import UserError
from simclr.models.adaptation import is_resizable, squashed
from simclr.training.inputs import EncoderSource

SMALL_SHARE = 0.5  # of an encoder's own side
_ENLARGEMENT, _LARGE_SHARE = 2, 1.5
_FEWEST_SCORED = 200  # test images that an encoder must be affordable for, beside the labels
# Each with its cost, over that of the usual one. It is known before the download.
_SIGLIP, _LARGER = ("hf:google/siglip-base-patch16-224", 3.0), ("hf:facebook/dinov2-base", 3.8)


def resized(search: Search, seconds: float, folder: Path) -> FitEncoder | None:
    """The whole image at half the size, or larger where it has labels that the start had not."""
    if not ((start := search.start) and is_resizable(start.weights)):
        return None

    def choose() -> float:
        affordable = start.side * math.sqrt(seconds / (search.labels * start.cost))
        if len(search.trials[0].data.train) == len(search.data.train):
            return SMALL_SHARE * start.side * (affordable >= SMALL_SHARE * start.side)
        largest = min(affordable, _ENLARGEMENT * search.job.image_side, start.side)
        return max(largest, SMALL_SHARE * start.side)

    return _at_side(search, folder.name, search.job.journal.get_or_record("resized to", choose))


def whole(search: Search, seconds: float, folder: Path) -> FitEncoder | None:
    """The whole image at the encoder's own size, or larger if the images and the time allow."""
    if not ((start := search.start) and is_resizable(start.weights)):
        return None
    own = start.weights.preprocessing

    def choose() -> float:
        affordable = start.side * math.sqrt(seconds / _seconds_for(search, start.cost))
        if min(affordable, search.job.image_side) >= _LARGE_SHARE * start.side:
            return _LARGE_SHARE * start.side
        is_other = own.center_crop < 1 or own.crop_mode != "squash"
        return start.side * (is_other and affordable >= start.side)

    return _at_side(search, folder.name, search.job.journal.get_or_record("whole at", choose))


def siglip(search: Search, seconds: float, folder: Path) -> FitEncoder | None:
    """SigLIP, which learnt from captions, and so errs elsewhere than DINOv2."""
    return _other_public(search, seconds, *_SIGLIP)


def larger(search: Search, seconds: float, folder: Path) -> FitEncoder | None:
    """DINOv2-base."""
    return _other_public(search, seconds, *_LARGER)


def _at_side(search: Search, name: str, side: float) -> FitEncoder | None:
    assert search.start
    return FitEncoder(name, squashed(search.start.weights, side), search.job) if side else None


def _seconds_for(search: Search, cost: float) -> float:
    return (search.labels + _FEWEST_SCORED) * cost


def _other_public(search: Search, seconds: float, name: str, factor: float) -> FitEncoder | None:
    job, start = search.job, search.start
    if not (start and start.name == USUAL_PUBLIC):
        return None
    needed = _seconds_for(search, factor * start.cost)
    if not job.journal.get_or_record(f"affords {name}", lambda: needed <= seconds):
        notice(f"there is no time to try {name}. A larger max_minutes would allow it")
        return None
    try:
        weights = EncoderSource.open(
            name, job.inputs.source.settings.updated(input_shape="auto")
        ).weights
    except UserError as error:
        notice(f"{name} is left out: {error}")
        return None
    reading = weights.preprocessing.reading_as(start.weights.preprocessing)
    return FitEncoder(name, replace(weights, preprocessing=reading), job)
