"""`Encoder`: a trained backbone with its preprocessing, which turns images into features."""

import os
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from simclr.augment.views import eval_view
from simclr.data.image_set import in_batches
from simclr.data.ranges import check_images
from simclr.data.workers import Chunk, decode_chunks
from simclr.ingest.arrays import is_image
from simclr.ingest.dispatch import list_images
from simclr.ingest.files import LIST_SUFFIXES, SHARD_SUFFIXES
from simclr.io.errors import MissingExtraError, UserError
from simclr.manifest import Manifest, Reader
from simclr.models.feature_maps import FeatureMaps
from simclr.models.inspection import count_features, device_of, in_eval_mode, state_of
from simclr.models.joined import JoinedBackbone, join_features
from simclr.models.kernels import Int8Linears, PlainAttention
from simclr.models.weights import Weights
from simclr.preprocessing import Pixels, Preprocessing

_MAX_WHOLE_SIDE = 512
_SOURCE_SUFFIXES = (*LIST_SUFFIXES, *SHARD_SUFFIXES, ".zip", ".npy", ".npz")
_PIXELS_PER_BATCH = {"cpu": 2**19, "cuda": 2**23, "mps": 2**21}
_KERNELS: dict[str, Any] = {"fp32": nullcontext, "bf16": PlainAttention, "int8": Int8Linears}


class Encoder(nn.Module):
    """A trained backbone with its preprocessing, as returned by `simclr.load_encoder`.

    Use `embed` to get the features of image files, PIL images or arrays. The encoder is also an
    ordinary `nn.Module` that maps a normalised batch `[N, C, H, W]` to features `[N, D]`, so it
    can be moved to a GPU, trained further, and then passed to a probe or to `export_encoder`.
    Joined encoders (`a+b`) take their batch in [0, 1], and normalise it themselves.

    Attributes:
        backbone: The network itself.
        num_features: D, the number of features of an image.
        feature_channels: The number of channels in each of the `feature_maps`.
        feature_strides: The side of a cell in each of the `feature_maps`, in pixels.
        preprocessing: The `input_shape`, `mean`, `std` and value ranges that it expects.

    Example:
        >>> encoder = simclr.load_encoder("runs/mine").to("cuda")
        >>> features = encoder.embed("new_images")  # [N, encoder.num_features]
    """

    def __init__(self, weights: Weights, precision: str = "fp32") -> None:
        """Builds the network. With the precision bf16 or int8, it serves for inference only."""
        super().__init__()
        self.backbone, self.num_features = weights.build()
        self.preprocessing = weights.preprocessing
        self.member_inputs = [member.preprocessing for member in weights.members()]
        without_notes = weights.mapped(lambda member: replace(member, notes=()))
        self._source = replace(without_notes.with_fixed_size(), backbone={})
        self._is_custom, self._is_bf16 = weights.is_custom, precision == "bf16"
        self._kernels, self._max_batch = _KERNELS[precision](), sys.maxsize
        count_features(self.backbone, weights.architecture, self.preprocessing.input_shape)
        if not self._is_custom:
            self.to(memory_format=torch.channels_last)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        # A user's module may rely on the default memory layout.
        return self.backbone(images.contiguous() if self._is_custom else images)

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        """Gives the backbone's feature maps, for detection and segmentation. It keeps gradients.

        A CNN gives the last map at each of its resolutions. A ViT gives the patches after each
        quarter of its blocks. `feature_channels` and `feature_strides` describe the maps.

        Args:
            images: A normalised batch `[N, C, H, W]`, which need not be square. For a ViT, the
                height and the width must be multiples of the patch size.

        Returns:
            A list of maps `[N, channels, H / stride, W / stride]`, the finest first.

        Raises:
            UserError: If this is several encoders joined.

        Example:
            >>> encoder = simclr.load_encoder("timm:resnet18.a1_in1k")
            >>> [tuple(x.shape[1:]) for x in encoder.feature_maps(torch.zeros(1, 3, 64, 96))]
            [(64, 16, 24), (128, 8, 12), (256, 4, 6), (512, 2, 3)]
        """
        return self._feature_maps(images.contiguous() if self._is_custom else images)

    @property
    def feature_channels(self) -> list[int]:
        return list(self._feature_maps.channels)

    @property
    def feature_strides(self) -> list[int]:
        return list(self._feature_maps.strides)

    @cached_property
    def _feature_maps(self) -> FeatureMaps:
        if isinstance(self.backbone, JoinedBackbone):
            raise UserError("joined encoders have no feature maps in common. Load one of them.")
        return FeatureMaps(self.backbone, self._source.architecture, self.preprocessing.input_shape)

    def embed(self, images: Any) -> Tensor:
        """Decodes, preprocesses and embeds images, in batches and without gradients.

        It prints nothing. In eval mode, several threads may call it at once.

        Args:
            images: One image, a sequence or Dataset of them, a DataFrame or Series, or the path of
                a folder, list or archive. An image is a path, an open file, encoded bytes, a PIL
                image, an array or a tensor. A table is read by position. A folder is searched
                recursively, and its images are taken in the order of their relative paths.

        Returns:
            A float32 tensor `[N, num_features]` on the CPU.

        Raises:
            UserError: If an image is unreadable, or its values are far from the encoder's range.

        Example:
            >>> a, b = encoder.embed(["a.jpg", "b.jpg"])
            >>> similarity = torch.cosine_similarity(a, b, dim=0)
        """
        return embed_readable(self, images, strict=True).features

    def current_weights(self) -> Weights:
        """The weights as they are now, since the user may have trained them."""
        return replace(self._source, backbone=state_of(self.backbone))

    @property
    def batch_size(self) -> int:
        return inference_batch_size(self.preprocessing.input_shape, device_of(self))

    @torch.no_grad()
    def infer(self, images: Tensor, network: nn.Module | None = None) -> Tensor:
        """Runs a normalised batch in this encoder's precision, and returns float32 on the CPU.

        `network` is one member of a joined backbone. If the GPU runs out of memory, this batch
        and all later ones are split in halves.
        """
        device, network = device_of(self), self if network is None else network
        if self._is_bf16 and device.type == "cpu" and not self._is_custom:
            # Otherwise autocast would keep both copies of the weights, and convert for each batch.
            for layer in self.modules():
                if isinstance(layer, nn.Linear):
                    layer.bfloat16()
        while True:
            size = min(len(images), self._max_batch)
            try:
                with torch.autocast(device.type, torch.bfloat16, self._is_bf16), self._kernels:
                    parts = [network(part) for part in images.to(device).split(size)]
                return torch.cat(parts).float().cpu()
            except torch.OutOfMemoryError as error:
                if size == 1:
                    raise UserError(
                        "the GPU's memory does not hold this encoder and one image. Lower "
                        "dataset.input_shape, or set device=cpu."
                    ) from error
            self._max_batch = size // 2

    def seconds_per_image(self) -> float:
        """Times the network on random input."""
        images = self._source.example_for(self)[:1].expand(max(4, self.batch_size // 4), -1, -1, -1)
        self.infer(images)  # the first call with each shape is slow
        began = time.monotonic()
        self.infer(images)
        return (time.monotonic() - began) / len(images)


def check_finite(features: Tensor, name: str) -> Tensor:
    if not features.isfinite().all():
        raise UserError(
            f"{name} gives features that are not finite. Check dataset.mean, dataset.std and the "
            "value ranges, or use an earlier checkpoint."
        )
    return features


class EmbeddedRows(NamedTuple):
    """One batch of a reader's rows."""

    rows: np.ndarray
    is_readable: np.ndarray
    features: Tensor  # of the readable rows
    facts: list[np.ndarray]  # of the readable rows, as each member of the encoder decoded them
    errors: dict[int, Exception]  # by row


def embed_rows(
    encoder: Encoder, reader: Reader, batches: list[np.ndarray], workers: int = 0
) -> Generator[EmbeddedRows, None, None]:
    """Decodes each batch of rows, once for each member of the encoder, and embeds it."""
    members, device = encoder.member_inputs, device_of(encoder)
    is_joined = isinstance(encoder.backbone, JoinedBackbone)
    networks: Any = encoder.backbone.parts if is_joined else [encoder]
    specs = (replace(each.decode_spec(), digest_pixels=False) for each in members)
    with ExitStack() as stack:
        decoders = (closing(decode_chunks(reader, x, batches, workers)) for x in specs)
        for chunks in zip(*map(stack.enter_context, decoders), strict=True):
            is_readable = np.all([chunk.facts["bands"] > 0 for chunk in chunks], axis=0)
            parts, features = [], torch.empty(0, encoder.num_features)
            if len(rows := np.flatnonzero(is_readable)):
                for network, chunk, member in zip(networks, chunks, members, strict=True):
                    pieces = in_batches(rows, inference_batch_size(member.input_shape, device))
                    inputs = (_network_input(chunk, piece, member) for piece in pieces)
                    parts.append(torch.cat([encoder.infer(each, network) for each in inputs]))
                features = join_features(parts) if is_joined else parts[0]
            facts = [chunk.facts[is_readable] for chunk in chunks]
            errors = {row: error for chunk in chunks for row, error in chunk.errors.items()}
            yield EmbeddedRows(chunks[0].rows, is_readable, features, facts, errors)


class Embedded(NamedTuple):
    """The features of the readable images, and the errors of the others."""

    features: Tensor  # [readable, D]
    names: list[str]  # of every image: its path (relative to a given folder) or its position
    errors: dict[int, str]  # by position


def embed_readable(encoder: Encoder, images: Any, strict: bool = False) -> Embedded:
    """Like `Encoder.embed`, but skips unreadable images unless `strict` is set."""
    features, facts = [torch.empty(0, encoder.num_features)], list[list[np.ndarray]]()
    names, errors = list[str](), dict[int, str]()
    with in_eval_mode(encoder):
        for listed in _listed(images, encoder):
            first, batches = len(names), in_batches(np.arange(len(listed)), encoder.batch_size)
            # An image without a path is named by its position, which continues through a stream.
            names += [str(first + at) if x == str(at) else x for at, x in enumerate(listed.names)]
            for found in embed_rows(encoder, listed.reader, batches):
                for row, error in sorted(found.errors.items()):
                    if isinstance(error, MissingExtraError):  # a missing library, not a bad image
                        raise error
                    if strict:
                        problem = f"cannot embed image {names[first + row]}: {error}"
                        raise UserError(f"{problem}. Fix it or leave it out.")
                    errors[first + row] = str(error)
                if found.is_readable.any():
                    features.append(found.features)
                    facts.append(found.facts)
    for member, its_facts in zip(encoder.member_inputs, zip(*facts, strict=True), strict=False):
        check_images(np.concatenate(its_facts), member)
    return Embedded(torch.cat(features), names, errors)


def _network_input(chunk: Chunk, rows: np.ndarray, preprocessing: Preprocessing) -> Tensor:
    """The normalised batch for some rows of a decoded chunk."""
    facts = chunk.facts[rows]
    bounds = torch.from_numpy(preprocessing.bounds(facts))
    pixels = Pixels(torch.from_numpy(chunk.values[rows]), bounds, facts["size"])
    return eval_view(pixels, preprocessing)


def whole_image(reader: Reader, row: int, preprocessing: Preprocessing) -> Tensor | None:
    """An uncropped image [1, C, H, W] in [0, 1], at most 512 px long. None if it is unreadable."""
    channels = preprocessing.input_shape[2]

    def decoded(height: int, width: int) -> tuple[Chunk, Preprocessing]:
        shape: Any = {"input_shape": (height, width, channels), "stored_size": (height, width)}
        plain = replace(preprocessing, **shape, center_crop=1.0, mean=(0.0,), std=(1.0,))
        return next(decode_chunks(reader, plain.decode_spec(), [np.array([row])])), plain

    if (first := decoded(1, 1)[0]).errors:  # this first pass only finds the image's size
        return None
    size = first.facts["size"][0]
    size = (size * min(1, _MAX_WHOLE_SIDE / size.max())).round().clip(min=1).astype(int)
    chunk, plain = decoded(*size.tolist())
    chunk.facts["size"] = size
    return _network_input(chunk, np.array([0]), plain).contiguous()


def inference_batch_size(shape: Sequence[int], device: torch.device) -> int:
    """The batch size for inference. A CPU gains nothing from more than a few images."""
    return int(np.clip(_PIXELS_PER_BATCH[device.type] // (shape[0] * shape[1]), 4, 1024))


def _listed(images: Any, encoder: Encoder) -> Iterator[Manifest]:
    """Lists the images at once, or a batch at a time if they are a stream, to save memory."""
    preprocessing = encoder.preprocessing
    if isinstance(images, str | os.PathLike):
        is_folder = Path(images).expanduser().is_dir()
        is_one = not (is_folder or os.fspath(images).lower().endswith(_SOURCE_SUFFIXES))
    elif isinstance(images, np.ndarray | Tensor) and images.ndim == 3:
        # This is [H, W, C] or [C, H, W], or else a stack of grey images.
        first, last, channels = images.shape[0], images.shape[2], preprocessing.input_shape[2]
        is_one = last in (1, 3, 4, channels) or (channels > 1 and first in (1, channels))
        is_one |= bool(preprocessing.bands)
    else:
        is_one = is_image(images)
    if isinstance(images, Iterator) and not is_one:
        yield from map(list_images, iter(lambda: list(islice(images, encoder.batch_size)), []))
    else:
        yield list_images([images] if is_one else images)
