"""Feeds turn batches of rows into a network's inputs.

Each feed has `load` and `views` for training, and `plain` for inputs without augmentation.
"""

import hashlib
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.eval_data import EvalData
from feature_eval.core.inputs import Inputs
from feature_eval.core.settings import FinetuneSettings
from feature_eval.core.tasks import TASKS
from simclr.augment import PairedViews, eval_view
from simclr.config.schema import ResolvedAugment
from simclr.data import ImageSet, divide
from simclr.ingest import JoinedReader, is_column, is_table, python_parts, values_of
from simclr.io.console import Notes
from simclr.io.errors import UserError, first_line
from simclr.manifest import TRAIN, Manifest
from simclr.models import Weights, squashed
from simclr.preprocessing import Pixels, Preprocessing

_DECODED_SCALE = 1.2  # images are decoded larger than the input, so crops need little upscaling
_LIGHT: dict[str, Any] = {
    "views": 1,
    "view_scale": 1.0,
    "crop_scale": (0.6, 1.0),
    "crop_ratio": (0.82, 1.22),
    "jitter_probability": 1.0,
    "saturation": 0.0,
    "hue": 0.0,
    "grey_probability": 0.0,
    "blur_probability": 0.0,
}
# Photos are not flipped, since a mirrored sign or digit may belong to another class.
_PHOTOS = {"flip_probability": 0.0, "brightness": 0.3, "contrast": 0.3}
# Tiles get less jitter, since their colour says more about their class.
_TILES = {"vertical_flip_probability": 0.5, "brightness": 0.1, "contrast": 0.1}


class ImageFeed:
    """Feeds decoded images. They are augmented once `augment_with` has been called."""

    def __init__(self, images: ImageSet, device: torch.device) -> None:
        self.manifest, self.splits = images.manifest, images.splits
        self.fingerprint = images.fingerprint
        self._images, self._device = images, device
        self._transform: PairedViews | None = None

    def augment_with(self, augment: ResolvedAugment, strength: float) -> None:
        self._transform = PairedViews.from_settings(augment, strength, self._images.preprocessing)

    def load(self, batches: Iterable[np.ndarray]) -> Generator[Pixels, None, None]:
        return self._images.load(batches, self._device)

    def views(self, images: Pixels, key: tuple[int, ...], position: int) -> Tensor:
        if self._transform:
            return self._transform.make(images, key, position)
        return eval_view(images, self._images.preprocessing)

    def views_by_image(self, images: Pixels, key: tuple[int, ...], position: int) -> Tensor:
        """The views as [N, V, C, H, W], which is how SimCLR takes them."""
        return self.views(images, key, position).unflatten(0, (len(images.values), -1))

    def plain(self, batches: Iterable[np.ndarray]) -> Generator[Tensor, None, None]:
        return self._images.plain(batches, self._device)


class LightFeed(ImageFeed):
    """Feeds whole images with mild crops and colour jitter, which do not change their label."""

    def __init__(
        self,
        inputs: Inputs,
        preprocessing: Preprocessing,
        kind: str,
        device: torch.device,
        **overrides: Any,
    ) -> None:
        height, width, _ = preprocessing.input_shape
        self._is_squashed = not preprocessing.stored_size and preprocessing.crop_mode == "squash"
        decoded = round(_DECODED_SCALE * height), round(_DECODED_SCALE * width)
        preprocessing = replace(preprocessing, stored_size=preprocessing.stored_size or decoded)
        super().__init__(inputs.images.seen_as(preprocessing, inputs.source.settings), device)
        flips = _PHOTOS if kind == "photos" else _TILES | {"quarter_turns": height == width}
        self.augment_with(ResolvedAugment(**_LIGHT | flips | overrides), 1.0)

    def load(self, batches: Iterable[np.ndarray]) -> Generator[Pixels, None, None]:
        with closing(super().load(batches)) as loaded:
            for pixels in loaded:
                # Crops of a squashed image must ignore its original aspect ratio.
                decoded = np.broadcast_to(pixels.values.shape[1:3], pixels.sizes.shape)
                yield pixels._replace(sizes=decoded) if self._is_squashed else pixels

    def plain(self, batches: Iterable[np.ndarray]) -> Generator[Tensor, None, None]:
        return (eval_view(pixels, self._images.preprocessing) for pixels in self.load(batches))


def resized_for_training(weights: Weights, side: float) -> Weights:
    """Makes an encoder take whole images of this size, interpolated as augmented views are."""
    weights = squashed(weights, side)
    return replace(weights, preprocessing=replace(weights.preprocessing, interpolation="bilinear"))


class TensorBatch(NamedTuple):
    values: Tensor

    def rows(self, start: int, stop: int) -> "TensorBatch":
        return TensorBatch(self.values[start:stop])


class TensorFeed:
    """Feeds tensors of any shape to the caller's own model, unchanged."""

    def __init__(self, data: Any, settings: FinetuneSettings, device: torch.device) -> None:
        parts, class_names = python_parts(data, Notes())
        inputs = [values_of(x.images) if is_column(x.images) else x.images for x in parts]
        values = np.concatenate([_checked_targets(part.images, part.labels) for part in parts])
        task, targets = TASKS[settings.task].from_tensors(values, class_names)
        splits = [part.split or TRAIN for part in parts for _ in range(len(part.images))]
        names = [f"{part.split}/{row}" for part in parts for row in range(len(part.images))]
        reader, rows = JoinedReader(inputs), np.arange(len(targets))
        self.manifest, self._device = Manifest.of(reader, names, splits=splits), device
        self.splits = divide(self.manifest, rows, task.strata(targets), settings.dataset)
        divided = self.splits.train, self.splits.valid, self.splits.test
        self.data = EvalData(task, targets, *divided).checked("train")

    def load(self, batches: Iterable[np.ndarray]) -> Generator[TensorBatch, None, None]:
        yield from map(TensorBatch, self.plain(batches))

    def views(self, images: TensorBatch, key: tuple[int, ...], position: int) -> Tensor:
        return images.values

    def plain(self, batches: Iterable[np.ndarray]) -> Generator[Tensor, None, None]:
        for rows in batches:
            try:
                batch = torch.stack([torch.as_tensor(self.manifest.reader[row]) for row in rows])
            except (TypeError, RuntimeError) as error:
                raise UserError(
                    f"with your own model, the data must give tensors of one shape "
                    f"({first_line(error)}). Add a transform, or give a folder of images."
                ) from error
            yield (batch.float() if batch.is_floating_point() else batch).to(self._device)

    def fingerprint(self, rows: np.ndarray) -> str:
        """A digest of the row numbers alone, since a Dataset may transform its items at random."""
        return hashlib.blake2b(rows.tobytes(), digest_size=16).hexdigest()


Feed = ImageFeed | TensorFeed


def takes_tensors(data: Any) -> bool:
    """Whether the caller's own model gets this data unchanged. A table is read as images."""
    if isinstance(data, Mapping):
        return all(map(takes_tensors, data.values()))
    inputs = data[0] if isinstance(data, tuple) and len(data) == 2 else data
    if is_column(inputs):
        return all(hasattr(value, "dtype") for value in values_of(inputs))
    return data is not None and not is_table(inputs)


def _checked_targets(inputs: Any, labels: Any) -> np.ndarray:
    targets = np.asarray([] if labels is None else labels)
    has_one_each = targets.size and targets.shape[:1] == (len(inputs),)
    if not (has_one_each and targets.dtype.kind in "biuf" and np.isfinite(targets).all()):
        raise UserError(
            "each input needs a finite number as its target, or a row of them. Give (inputs, "
            "targets), or a Dataset of such pairs."
        )
    return targets.ravel() if targets.size == len(inputs) else targets.reshape(len(inputs), -1)
