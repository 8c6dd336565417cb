"""Applies drawn parameters to a batch of images, on the device that holds them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from simclr.augment import transforms
from simclr.augment.parameters import HUE, ViewParameters, center_boxes, draw_parameters
from simclr.config.schema import ResolvedAugment
from simclr.preprocessing import Pixels, Preprocessing

# A CPU works through a batch in pieces of about this many values, which stay in its cache.
_PIECE_VALUES = 2**19


class RandomViews(Protocol):
    """Makes the augmented views of a batch."""

    count: int  # of each image
    size: tuple[int, int]

    def __call__(self, pixels: Pixels, key: Sequence[int], first_position: int = 0) -> Tensor:
        """Normalised views [B * count, C, h, w], with those of an image next to each other."""


class ViewMaker:
    """The views that the `augment` settings describe."""

    def __init__(
        self,
        settings: ResolvedAugment,
        strength: float,
        preprocessing: Preprocessing,
        compiled: bool = False,
    ) -> None:
        self.settings, self.strength, self.preprocessing = settings, strength, preprocessing
        height, width, _ = preprocessing.input_shape
        self.count, scale = settings.views, settings.view_scale
        self.size = max(1, round(height * scale)), max(1, round(width * scale))
        # The paper's kernel is a tenth of the side; past three deviations it adds nothing.
        side = min(self.size)
        self.blur_radius = min(max(1, side // 20), math.ceil(3 * settings.blur_sigma[1]), side - 1)
        self._apply = torch.compile(self.apply) if compiled else self.apply

    def __call__(self, pixels: Pixels, key: Sequence[int], first_position: int = 0) -> Tensor:
        values, views = pixels.values, self.settings.views
        parameters = draw_parameters(
            self.settings, self.strength, pixels.sizes, values.shape[1:], key, first_position
        ).to(values.device)
        shape = (len(values) * views, values.shape[3], *self.size)
        result = torch.empty(shape, device=values.device, memory_format=torch.channels_last)
        piece = len(values)
        if values.device.type == "cpu":
            piece = max(1, _PIECE_VALUES // (views * math.prod(shape[1:])))
        for start in range(0, len(values), piece):
            stop = start + piece
            made = self._apply(
                values[start:stop],
                pixels.bounds[start:stop],
                parameters.rows(start * views, stop * views),
            )
            result[start * views : stop * views] = self.preprocessing.normalise_(made)
        return result

    def apply(self, values: Tensor, bounds: Tensor, chosen: ViewParameters) -> Tensor:
        """Applies the chosen parameters, which gives views in [0, 1]."""
        settings, bands = self.settings, values.shape[3]
        views = transforms.resample(values, chosen.box, chosen.flips, self.size)
        views = to_unit_(views, bounds)
        if settings.quarter_turns:
            for turns in (1, 2, 3):
                turn = partial(torch.rot90, k=turns, dims=(2, 3))
                views = _where(chosen.turns == turns, turn, views)
        if settings.jitter_probability and self.strength:
            weights = transforms.blend_weights(chosen.factors, chosen.order)
            for position in range(4):
                if bands > 1 and settings.hue:
                    due = chosen.jitter & (chosen.order[:, position] == HUE)
                    views = _where(due, transforms.shift_hue, views, chosen.hue)
                if position < 3:
                    views = transforms.blend_(views, weights[position])
        if settings.grey_probability and bands > 1:
            views = _where(chosen.grey, transforms.greyscale, views)
        if settings.blur_probability:
            blur = partial(transforms.blur, radius=self.blur_radius)
            views = _where(chosen.sigma > 0, blur, views, chosen.sigma)
        return views


def eval_view(pixels: Pixels, preprocessing: Preprocessing) -> Tensor:
    """An encoder's input, without augmentation."""
    return preprocessing.normalise_(center_view(pixels, preprocessing))


def center_view(pixels: Pixels, preprocessing: Preprocessing) -> Tensor:
    """What evaluation sees, [B, C, h, w] in [0, 1] and not yet normalised."""
    values, size = pixels.values, preprocessing.input_shape[:2]
    stored = values.shape[1:3]
    # Without a stored size, decoding has already cut out the centre.
    box = torch.tensor([[0.0, 0.0, *stored]]).expand(len(values), 4)
    if preprocessing.stored_size:
        box = center_boxes(pixels.sizes, stored, size, preprocessing.center_crop)
    if stored == size and np.all(box[:, 2:].numpy() == size):
        views = values.permute(0, 3, 1, 2).to(torch.float32, copy=True)
    else:
        flips = torch.zeros(len(values), 2, dtype=torch.bool, device=values.device)
        views = transforms.resample(values, box.to(values.device), flips, size)
    return to_unit_(views, pixels.bounds).contiguous(memory_format=torch.channels_last)


def to_unit_(views: Tensor, bounds: Tensor) -> Tensor:
    """Scales views in place, so that their images' bounds become 0 and 1."""
    low, high = bounds.repeat_interleave(len(views) // len(bounds), dim=0).T[..., None, None, None]
    return views.sub_(low).div_(high - low)


def _where(
    chosen: Tensor, operation: Callable[..., Tensor], views: Tensor, *parameters: Tensor
) -> Tensor:
    """Applies an operation to the chosen views only."""
    if not transforms.is_eager_cpu(views):
        # Fixed shapes keep a GPU from waiting for the host, and compile to one kernel.
        return torch.where(chosen[:, None, None, None], operation(views, *parameters), views)
    rows = chosen.nonzero()[:, 0]
    if len(rows) == 0:
        return views
    changed = operation(views.index_select(0, rows), *(values[rows] for values in parameters))
    views.numpy()[rows.numpy()] = changed.numpy()  # copies whole rows, unlike index_copy_
    return views
