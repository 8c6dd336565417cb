"""The candidates that train nothing: the given encoder at other sizes, and other public ones."""

from dataclasses import replace
from pathlib import Path

from feature_eval.core.settings import DEFAULT_PUBLIC
from feature_eval.search.encoder import FitEncoder
from feature_eval.search.search import Search
from simclr.io.console import notice
from simclr.io.errors import UserError
from simclr.models import is_resizable, squashed
from simclr.training import EncoderSource

SMALL_SCALE, _LARGE_SCALE = 0.5, 1.5  # input sizes, relative to the encoder's own
MAX_UPSCALING = 2  # of a typical image
_MIN_TESTED = 200  # an encoder must have time for this many test images, and for the labels
# Each name has its time per image relative to DINOv2-small, so that nothing is downloaded in vain.
_SIGLIP, _LARGER = ("hf:google/siglip-base-patch16-224", 3.0), ("hf:facebook/dinov2-base", 3.8)


def resized(search: Search, seconds: float, folder: Path) -> FitEncoder | None:
    """The whole image at half size, or larger if the baseline had no time for all the labels."""
    if not ((start := search.start) and is_resizable(start.weights)):
        return None

    def choose() -> float:
        affordable = start.affordable_side(seconds, search.labels)
        small = SMALL_SCALE * start.side
        if len(search.trials[0].data.train) == len(search.data.train):
            return small if affordable >= small else 0.0
        largest = min(affordable, MAX_UPSCALING * search.job.image_side, start.side)
        return max(largest, small)

    return _at_side(search, folder.name, search.job.journal.get_or_record("resized to", choose))


def whole(search: Search, seconds: float, folder: Path) -> FitEncoder | None:
    """The whole image at the encoder's own size, or larger if the images and the time allow."""
    if not ((start := search.start) and is_resizable(start.weights)):
        return None
    own = start.weights.preprocessing

    def choose() -> float:
        affordable = start.affordable_side(seconds, search.labels + _MIN_TESTED)
        if min(affordable, search.job.image_side) >= _LARGE_SCALE * start.side:
            return _LARGE_SCALE * start.side
        is_cropped = own.center_crop < 1 or own.crop_mode != "squash"
        return start.side if is_cropped and affordable >= start.side else 0

    return _at_side(search, folder.name, search.job.journal.get_or_record("whole at", choose))


def siglip(search: Search, seconds: float, folder: Path) -> FitEncoder | None:
    """SigLIP, which was trained on captions, and so makes other errors than DINOv2."""
    return _other_public(search, seconds, *_SIGLIP)


def larger(search: Search, seconds: float, folder: Path) -> FitEncoder | None:
    """DINOv2-base."""
    return _other_public(search, seconds, *_LARGER)


def _at_side(search: Search, name: str, side: float) -> FitEncoder | None:
    assert search.start
    return FitEncoder(name, squashed(search.start.weights, side), search.job) if side else None


def _other_public(search: Search, seconds: float, name: str, factor: float) -> FitEncoder | None:
    job, start = search.job, search.start
    if not (start and start.key == DEFAULT_PUBLIC):
        return None
    needed = (search.labels + _MIN_TESTED) * factor * start.cost
    if not job.journal.get_or_record(f"affords {name}", lambda: needed <= seconds):
        notice(f"there is no time to try {name}. A larger max_minutes would allow it")
        return None
    dataset = job.inputs.source.settings.updated(input_shape="auto")
    try:
        weights = EncoderSource.open(name, dataset).weights
    except UserError as error:
        notice(f"{name} is left out: {error}")
        return None
    scaled = weights.preprocessing.with_value_scaling_of(start.weights.preprocessing)
    return FitEncoder(name, replace(weights, preprocessing=scaled), job)
