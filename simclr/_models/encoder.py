"""A trained backbone that knows its own preprocessing."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from simclr._data.auto_preprocessing import check_ranges
from simclr._data.preprocessing import DecodeSpec, Pixels, Preprocessing
from simclr._data.sources.arrays import image_and_label
from simclr._data.sources.catalog import is_image_path, list_files
from simclr._data.views.pipeline import plain_view
from simclr._data.workers import decode_chunks
from simclr._errors import UserError
from simclr._models.ensemble import JoinedBackbone, side_by_side
from simclr._models.network import count_features, device_of, in_eval_mode
from simclr._models.state_dict import state_of
from simclr._models.weights import Weights

_PIXELS_A_BATCH = {"cpu": 2**17, "cuda": 2**23, "mps": 2**21}


class Encoder(nn.Module):
    """Call it on a normalised batch, or give `embed` the images themselves."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.backbone, self.num_features = weights.build()
        self.preprocessing = weights.preprocessing
        self._source = replace(
            weights.mapped(lambda each: replace(each, is_in_use=True)), backbone={}
        )
        count_features(self.backbone, weights.architecture, self.preprocessing.input_shape)
        if not weights.is_custom:
            self.to(memory_format=torch.channels_last)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        # A caller's module may rely on the usual memory layout.
        features: Tensor = self.backbone(images.contiguous() if self._source.is_custom else images)
        return features

    def _weights(self) -> Weights:
        """As they are now, since the caller may have trained them."""
        return replace(self._source, backbone=state_of(self.backbone))

    @torch.no_grad()
    def embed(self, images: Any) -> Tensor:
        """Features [N, D] on the CPU, for a folder, or one or many paths, PIL images or arrays."""
        source, device = self._source, device_of(self)
        members = [each.preprocessing for each in source.parts or [source]]
        networks = self.backbone.parts if isinstance(self.backbone, JoinedBackbone) else [self]
        size = batch_for(self.preprocessing.input_shape, device)
        everything = _one_by_one(images, self.preprocessing)
        items = (image_and_label(item)[0] for item in everything)
        features, facts = [torch.empty(0, self.num_features)], list[list[np.ndarray]]()
        with in_eval_mode(self):
            while batch := list(islice(items, size)):
                inputs, found = zip(
                    *(_decoded(batch, len(facts) * size, each) for each in members), strict=True
                )
                parts = [
                    network(x.to(device)).float().cpu()
                    for network, x in zip(networks, inputs, strict=True)
                ]
                features.append(side_by_side(parts) if source.parts else parts[0])
                facts.append(list(found))
        for preprocessing, its_facts in zip(members, zip(*facts, strict=True), strict=False):
            check_ranges(np.concatenate(its_facts), preprocessing)
        return torch.cat(features)


def _decoded(
    batch: list[Any], first: int, preprocessing: Preprocessing
) -> tuple[Tensor, np.ndarray]:
    """The network's inputs, and what is known of each image."""
    spec = DecodeSpec.of(preprocessing)
    (chunk,) = decode_chunks(batch, spec, [np.arange(len(batch))], 0, shared=False)
    for row, error in chunk.errors.items():
        name = batch[row] if isinstance(batch[row], str | os.PathLike) else f"image {first + row}"
        raise UserError(f"cannot embed {name}: {error}. Mend it or leave it out.")
    bounds = torch.from_numpy(preprocessing.bounds(chunk.facts["depth"]))
    pixels = Pixels(torch.from_numpy(chunk.values), bounds, chunk.facts["size"])
    return plain_view(pixels, preprocessing), chunk.facts


def batch_for(shape: Sequence[int], device: torch.device) -> int:
    """Images for one pass without gradients. A CPU is fastest with few."""
    return int(np.clip(_PIXELS_A_BATCH[device.type] // (shape[0] * shape[1]), 4, 1024))


def _images_in(folder: Path) -> list[Path]:
    """At any depth, sorted by their relative paths."""
    if not (names := list(filter(is_image_path, list_files(folder)))):
        raise UserError(f"{folder} holds no images. Check the path.")
    return [folder / name for name in names]


def _one_by_one(images: Any, preprocessing: Preprocessing) -> Iterable[Any]:
    if isinstance(images, str | os.PathLike) and (folder := Path(images).expanduser()).is_dir():
        return _images_in(folder)
    if isinstance(images, np.ndarray | Tensor) and images.ndim == 3:
        # [H, W, C], [C, H, W], or else a stack of grey images.
        first, last, bands = images.shape[0], images.shape[2], preprocessing.input_shape[2]
        is_one = last in (1, 3, 4, bands) or (bands > 1 and first in (1, bands))
        is_one |= bool(preprocessing.bands)
    elif isinstance(images, np.ndarray | Tensor):
        is_one = images.ndim == 2
    else:
        is_one = isinstance(images, str | os.PathLike | bytes | Image.Image)
    return [images] if is_one else list(images) if isinstance(images, tuple) else images
