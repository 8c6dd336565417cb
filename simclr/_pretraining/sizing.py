"""How wide the small network is, and how large its views are, for the compute at hand.

A short run learns most from many cheap steps, and a long one can afford a better network.
Speeds are nominal, not measured, so that one command always builds one network.
"""

import math

import numpy as np
import torch

from simclr._config.schema import PretrainSettings

_SMALL_STEM_UP_TO = 40
_USUAL_SECONDS = 180  # stands in for a length in epochs or steps
_FP32_SPEED, _GPU_SPEED = 0.4, 100  # beside two cores with bf16
_WIDTH_AT_A_MINUTE, _WIDTHS = 52, (24, 192)
_VIEW_SCALES = {120: 0.5, 1200: 0.625, np.inf: 0.75}  # up to each budget
_SMALLEST_VIEW, _FEWEST_PATCHES = 16, 4  # along a side


def small_stem_for(side: int) -> str:
    return "small" if side <= _SMALL_STEM_UP_TO else "imagenet"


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
    return int(np.clip(8 * round(_WIDTH_AT_A_MINUTE * (budget / 60) ** 0.2 / 8), *_WIDTHS))


def view_scale_for(budget: float, side: int) -> float:
    """The side of a view is a multiple of four, so that both poolings divide it."""
    scale = next(scale for limit, scale in _VIEW_SCALES.items() if budget <= limit)
    return round(min(1, max(_SMALLEST_VIEW, 4 * math.ceil(side * scale / 4)) / side), 4)


def view_scale_for_patches(side: int, patch: int | None) -> float:
    """A transformer adapts as well on views of half the side, at under a third of the cost."""
    if patch is None or patch == 1:
        return 1.0
    return min(1.0, max(_FEWEST_PATCHES, side // (2 * patch)) * patch / side)
