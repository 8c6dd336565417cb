"""Chooses the size at which a public encoder sees some images."""

import math
from dataclasses import replace

import torch
from torch.utils.flop_counter import FlopCounterMode

from simclr._console import notice
from simclr._models.backbones import size_step
from simclr._models.weights import Weights

# Small images gain from being enlarged to twice their size, and little beyond that.
_ENLARGEMENT, _SMALLEST, _LARGEST = 2, 112, 224
_OPERATIONS_A_THREAD = 1.5e9  # for one image, on a CPU
_LEEWAY = 1.5  # for a model's own size
_FINEST_STEP = 8


def sized_for(weights: Weights, image_size: tuple[int, int], device: torch.device) -> Weights:
    height, width, bands = weights.preprocessing.input_shape
    step = size_step(weights.architecture)
    if not step or height != width or height <= _SMALLEST:
        return weights
    side = min(height, _LARGEST, max(_SMALLEST, _ENLARGEMENT * min(image_size)))
    reason = "to suit these images"
    if device.type == "cpu" and side > _SMALLEST:
        budget = _OPERATIONS_A_THREAD * torch.get_num_threads() * (_LEEWAY if side == height else 1)
        affordable = math.sqrt(budget / _operations_a_pixel(weights, step))
        if affordable < side:
            side, reason = max(_SMALLEST, int(affordable)), "to suit this CPU"
    if side == height:
        return weights
    step = step if step > 1 else _FINEST_STEP
    side = max(step, side // step * step)
    notice(
        f"{weights.origin} gets these images at {side} px, not at its own {height}, {reason}. "
        "dataset.input_shape sets the size."
    )
    preprocessing = replace(weights.preprocessing, input_shape=(side, side, bands))
    return replace(weights, preprocessing=preprocessing)


@torch.no_grad()
def _operations_a_pixel(weights: Weights, step: int) -> float:
    side = max(step, _SMALLEST // step * step)
    backbone = weights.build()[0].eval().requires_grad_(False)
    with FlopCounterMode(display=False) as counter:
        backbone(torch.zeros(1, weights.architecture.bands, side, side))
    return max(1, counter.get_total_flops()) / side**2
