"""A trained backbone that knows its own preprocessing."""

import os
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from simclr._data.choosing import check_ranges
from simclr._data.decoding import DecodeSpec
from simclr._data.preprocessing import Pixels
from simclr._data.sources.arrays import image_and_label
from simclr._data.views.pipeline import center_view
from simclr._data.workers import decode_chunks
from simclr._errors import UserError
from simclr._models.network import check_input
from simclr._models.weights import Weights

_PIXELS_A_BATCH = {"cpu": 2**17, "cuda": 2**23, "mps": 2**21}


class Encoder(nn.Module):
    """Call it on a normalised batch, or give `embed` the images themselves."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.backbone, self.num_features = weights.build()
        self.preprocessing = weights.preprocessing
        check_input(self.backbone, weights.architecture, self.preprocessing.input_shape)
        self.to(memory_format=torch.channels_last).eval()

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.backbone(images)
        return features

    @torch.no_grad()
    def embed(self, images: Any) -> Tensor:
        """Features [N, D] on the CPU, for one or many paths, PIL images or arrays."""
        preprocessing, device = self.preprocessing, next(self.parameters()).device
        spec, size = (
            DecodeSpec.of(preprocessing, "auto"),
            batch_for(preprocessing.input_shape, device),
        )
        items = (image_and_label(item)[0] for item in _one_by_one(images, spec.shape[2]))
        features, facts = [torch.empty(0, self.num_features)], list[np.ndarray]()
        was_training = self.training
        self.eval()
        try:
            while batch := list(islice(items, size)):
                (chunk,) = decode_chunks(batch, spec, [np.arange(len(batch))], 0, shared=False)
                for row, error in chunk.errors.items():
                    is_path = isinstance(batch[row], str | os.PathLike)
                    name = batch[row] if is_path else f"image {len(facts) * size + row}"
                    raise UserError(f"cannot embed {name}: {error}. Mend it or leave it out.")
                bounds = torch.from_numpy(preprocessing.bounds(chunk.facts["depth"]))
                pixels = Pixels(torch.from_numpy(chunk.values), bounds, chunk.facts["size"])
                views = preprocessing.normalise_(center_view(pixels, preprocessing))
                features.append(self(views.to(device)).float().cpu())
                facts.append(chunk.facts)
        finally:
            self.train(was_training)
        if facts:
            check_ranges(np.concatenate(facts), preprocessing)
        return torch.cat(features)


def batch_for(shape: Sequence[int], device: torch.device) -> int:
    """Images for one pass without gradients. A CPU is fastest with few."""
    return int(np.clip(_PIXELS_A_BATCH[device.type] // (shape[0] * shape[1]), 4, 1024))


def _one_by_one(images: Any, bands: int) -> Iterable[Any]:
    if isinstance(images, np.ndarray | Tensor) and images.ndim == 3:
        # [H, W, C], [C, H, W], or else a stack of grey images.
        first, last = images.shape[0], images.shape[2]
        is_one = last in (1, 3, 4, bands) or (bands > 1 and first in (1, bands))
    elif isinstance(images, np.ndarray | Tensor):
        is_one = images.ndim == 2
    else:
        is_one = isinstance(images, str | os.PathLike | bytes | Image.Image)
    return [images] if is_one else list(images) if isinstance(images, tuple) else images
