"""A trained backbone that knows its own preprocessing."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from simclr.augment.views import eval_view
from simclr.data.ranges import check_images
from simclr.data.workers import Chunk, decode_chunks
from simclr.ingest.arrays import image_and_label
from simclr.io.errors import MissingExtraError, UserError
from simclr.manifest import Reader, is_image_path, list_files
from simclr.models.inspection import count_features, device_of, in_eval_mode
from simclr.models.joined import JoinedBackbone, join_features
from simclr.models.state_dict import state_of
from simclr.models.weights import Weights
from simclr.preprocessing import DecodeSpec, Pixels, Preprocessing

_LONGEST_WHOLE = 512
_PIXELS_A_BATCH = {"cpu": 2**19, "cuda": 2**23, "mps": 2**21}


class Encoder(nn.Module):
    """A backbone in eval mode. Call it on a normalised batch, or give `embed` the images."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.backbone, self.num_features = weights.build()
        self.preprocessing = weights.preprocessing
        self._source = replace(
            weights.mapped(lambda each: replace(each, is_size_fixed=True)), backbone={}
        )
        count_features(self.backbone, weights.architecture, self.preprocessing.input_shape)
        if not weights.is_custom:
            self.to(memory_format=torch.channels_last)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        # A custom module may rely on the usual memory layout.
        features: Tensor = self.backbone(images.contiguous() if self._source.is_custom else images)
        return features

    def _weights(self) -> Weights:
        """The weights as they are now, since the caller may have trained them."""
        return replace(self._source, backbone=state_of(self.backbone))

    def embed(self, images: Any) -> Tensor:
        """Features [N, D] on the CPU, for a folder, or one or many paths, PIL images or arrays.

        It prints nothing, and several threads may call it at once while it is in eval mode.
        """
        return embed_readable(self, images, strict=True).features


class Embedded(NamedTuple):
    """The features of the readable images among some, and what is wrong with the others."""

    features: Tensor  # [readable, D]
    names: list[str]  # of every image: its path, relative to a given folder, or else its position
    errors: dict[int, str]  # by position


@torch.no_grad()
def embed_readable(encoder: Encoder, images: Any, strict: bool = False) -> Embedded:
    """Embeds the images that can be read. With `strict`, the first that cannot is refused."""
    source, device, backbone = encoder._source, device_of(encoder), encoder.backbone
    members = [each.preprocessing for each in source.parts or [source]]
    networks = backbone.parts if isinstance(backbone, JoinedBackbone) else [encoder]
    items = _named_images(images, encoder.preprocessing)
    size = batch_for(encoder.preprocessing.input_shape, device)
    features, facts = [torch.empty(0, encoder.num_features)], list[list[np.ndarray]]()
    names, errors = list[str](), dict[int, str]()
    with in_eval_mode(encoder):
        while batch := list(islice(items, size)):
            chunks = [_decode([image for _, image in batch], each) for each in members]
            failed = {row: str(error) for chunk in chunks for row, error in chunk.errors.items()}
            errors |= {len(names) + row: failed[row] for row in sorted(failed)}
            names += [name for name, _ in batch]
            if errors and strict:
                name, error = names[min(errors)], errors[min(errors)]
                raise UserError(f"cannot embed image {name}: {error}. Mend it or leave it out.")
            if not (rows := [row for row in range(len(batch)) if row not in failed]):
                continue
            parts = [
                network(network_input(chunk, rows, each).to(device)).float().cpu()
                for network, chunk, each in zip(networks, chunks, members, strict=True)
            ]
            features.append(join_features(parts) if source.parts else parts[0])
            facts.append([chunk.facts[rows] for chunk in chunks])
    for preprocessing, its_facts in zip(members, zip(*facts, strict=True), strict=False):
        check_images(np.concatenate(its_facts), preprocessing)
    return Embedded(torch.cat(features), names, errors)


def _decode(batch: list[Any], preprocessing: Preprocessing) -> Chunk:
    spec = DecodeSpec.of(preprocessing)
    (chunk,) = decode_chunks(batch, spec, [np.arange(len(batch))], 0, shared=False)
    for error in chunk.errors.values():
        if isinstance(error, MissingExtraError):  # which is no fault of the image
            raise error
    return chunk


def network_input(
    chunk: Chunk, rows: list[int] | np.ndarray, preprocessing: Preprocessing
) -> Tensor:
    """The normalised input for the images at these places in a decoded chunk."""
    facts = chunk.facts[rows]
    bounds = torch.from_numpy(preprocessing.bounds(facts))
    pixels = Pixels(torch.from_numpy(chunk.values[rows]), bounds, facts["size"])
    return eval_view(pixels, preprocessing)


def whole_image(reader: Reader, row: int, preprocessing: Preprocessing) -> Tensor | None:
    """An image in [0, 1], uncropped and at most 512 px long: [1, C, H, W]. None if unreadable."""
    bands = preprocessing.input_shape[2]

    def decoded(height: int, width: int) -> tuple[Chunk, Preprocessing]:
        shape: Any = {"input_shape": (height, width, bands), "stored_size": (height, width)}
        plain = replace(preprocessing, **shape, center_crop=1.0, mean=(0.0,), std=(1.0,))
        return next(decode_chunks(reader, DecodeSpec.of(plain), [np.array([row])], 0, False)), plain

    if (first := decoded(1, 1)[0]).errors:
        return None
    size = first.facts["size"][0]
    size = (size * min(1, _LONGEST_WHOLE / size.max())).round().clip(min=1).astype(int)
    chunk, plain = decoded(*size.tolist())
    chunk.facts["size"] = size
    return network_input(chunk, [0], plain).contiguous()


def batch_for(shape: Sequence[int], device: torch.device) -> int:
    """The batch size for inference. A CPU gains nothing from more than a few images."""
    return int(np.clip(_PIXELS_A_BATCH[device.type] // (shape[0] * shape[1]), 4, 1024))


def _named_images(images: Any, preprocessing: Preprocessing) -> Iterator[tuple[str, Any]]:
    """Each image with its name. Those of a folder are taken at any depth, sorted by that name."""
    if isinstance(images, str | os.PathLike) and (folder := Path(images).expanduser()).is_dir():
        if not (names := list(filter(is_image_path, list_files(folder)))):
            raise UserError(f"{folder} holds no images. Check the path.")
        yield from ((name, folder / name) for name in names)
        return
    for position, item in enumerate(_one_by_one(images, preprocessing)):
        image = image_and_label(item)[0]
        yield os.fspath(image) if isinstance(image, str | os.PathLike) else str(position), image


def _one_by_one(images: Any, preprocessing: Preprocessing) -> Iterable[Any]:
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
