"""How wide the small network is, and how large its views are, for the compute at hand.

A short run learns most from many cheap steps, and a long one can afford a better network.
Speeds are nominal, not measured, so that one command always builds one network.
"""

import math

import numpy as np
import torch

from simclr._config.schema import PretrainSettings

_SMALL_STEM_UP_TO, _CLOSE_UPS_UP_TO = 40, 64
_USUAL_SECONDS = 180  # stands in for a length in epochs or steps
_FP32_SPEED, _GPU_SPEED = 0.4, 100  # beside two cores with bf16
_WIDTH_AT_A_MINUTE, _WIDTHS = 52, (32, 192)
_WIDTH_STEP = 16  # of a vector register: width 56 is no quicker than 64
_VIEW_SCALES = {120: 0.5, 1200: 0.625, np.inf: 0.75}  # up to each budget
_CLOSER_BY, _CROPS = 0.125, (0.2, 1.0)
_SMALLEST_VIEW, _FEWEST_PATCHES = 16, 4  # along a side


def small_stem_for(settings: PretrainSettings, side: int) -> str:
    """Close-ups make the full resolution affordable, if the choice of views is ours."""
    augment = settings.augment
    is_ours = augment.crop_scale == augment.view_scale == "auto"
    may_close_up = is_ours and "augment" not in settings.own_parts
    limit = _CLOSE_UPS_UP_TO if may_close_up else _SMALL_STEM_UP_TO
    return "small" if side <= limit else "imagenet"


def budget_of(settings: PretrainSettings, side: int, stem: str, device: torch.device) -> float:
    """In seconds on two cores with bf16, at 32 px."""
    seconds: float = _USUAL_SECONDS
    if settings.max_minutes:
        cpu_speed = (
            torch.get_num_threads() / 2 * (1 if settings.precision == "bf16" else _FP32_SPEED)
        )
        seconds = 60 * settings.max_minutes * (cpu_speed if device.type == "cpu" else _GPU_SPEED)
    first_map = side if stem == "small" else side / 2
    return seconds / max(1, first_map / 32) ** 2


def width_for(budget: float) -> int:
    width = _WIDTH_AT_A_MINUTE * (budget / 60) ** 0.2
    return int(np.clip(_WIDTH_STEP * round(width / _WIDTH_STEP), *_WIDTHS))


def view_scale_for(settings: PretrainSettings, budget: float, side: int, stem: str) -> float:
    """The side of a view is a multiple of four, so that both poolings divide it."""
    scale = next(scale for limit, scale in _VIEW_SCALES.items() if budget <= limit)
    if stem == "small" and side > _SMALL_STEM_UP_TO and settings.augment.crop_scale == "auto":
        scale -= _CLOSER_BY
    return round(min(1, max(_SMALLEST_VIEW, 4 * math.ceil(side * scale / 4)) / side), 4)


def crop_scale_for(view_scale: float) -> tuple[float, float]:
    """A view shrinks its crop by half at most, so training sees detail as evaluation does."""
    least, most = (round(share * min(1, 2 * view_scale) ** 2, 4) for share in _CROPS)
    return least, most


def view_scale_for_patches(side: int, patch: int | None) -> float:
    """A transformer adapts as well on views of half the side, at under a third of the cost."""
    if patch is None or patch == 1:
        return 1.0
    return min(1.0, max(_FEWEST_PATCHES, side // (2 * patch)) * patch / side)
