"""Where a fine-tune's inputs come from: decoded images, or the caller's own tensors."""

import hashlib
from collections.abc import Generator, Iterable
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from feature_eval._shared.features import plain_inputs
from feature_eval._shared.labels import Labels
from feature_eval._shared.settings import FinetuneSettings
from simclr._data.images import ImageSet
from simclr._data.sources.arrays import JoinedReader, python_parts
from simclr._data.sources.catalog import TRAIN, Catalog
from simclr._data.splits import Splits, divide
from simclr._data.views.pipeline import ViewMaker, center_view
from simclr._errors import UserError, first_line


class Feed(Protocol):
    catalog: Catalog
    splits: Splits

    def load(self, batches: Iterable[np.ndarray]) -> Generator[Any, None, None]: ...

    def inputs(self, data: Any, piece: slice, key: tuple[int, ...], position: int) -> Tensor:
        """For training."""

    def plain(self, batches: Iterable[np.ndarray]) -> Generator[Tensor, None, None]:
        """For scoring, without augmentation."""

    def fingerprint(self, rows: np.ndarray) -> str: ...


class ImageFeed:
    def __init__(self, images: ImageSet, settings: FinetuneSettings, device: torch.device) -> None:
        self.catalog, self.splits = images.catalog, images.splits
        self._images, self._device = images, device
        views = ViewMaker(settings.augment, settings.dataset.s, images.preprocessing)
        self._views = views if settings.augmented else None

    def load(self, batches: Iterable[np.ndarray]) -> Generator[Any, None, None]:
        return self._images.batches(batches, self._device)

    def inputs(self, data: Any, piece: slice, key: tuple[int, ...], position: int) -> Tensor:
        pixels, preprocessing = data[1].rows(piece.start, piece.stop), self._images.preprocessing
        if self._views:
            return self._views(pixels, key, position)
        return preprocessing.normalise_(center_view(pixels, preprocessing))

    def plain(self, batches: Iterable[np.ndarray]) -> Generator[Tensor, None, None]:
        return plain_inputs(self._images, self._device)(batches)

    def fingerprint(self, rows: np.ndarray) -> str:
        return self._images.fingerprint(rows)


class TensorFeed:
    """Inputs of any shape reach the caller's model as they are."""

    def __init__(self, data: Any, settings: FinetuneSettings, device: torch.device) -> None:
        parts, named = python_parts(data)
        targets = np.concatenate([_targets(part.images, part.labels, settings) for part in parts])
        splits = [part.split or TRAIN for part in parts for _ in range(len(part.images))]
        names = [f"{part.split}/{row}" for part in parts for row in range(len(part.images))]
        reader, rows = JoinedReader([part.images for part in parts]), np.arange(len(targets))
        self.catalog, self._device = Catalog(reader, names, None, splits=splits), device
        classes = []
        if settings.task == "classification":
            classes = named + [str(label) for label in range(len(named), int(targets.max()) + 1)]
        labels = Labels(classes, targets, rows, rows, rows)
        self.splits = found = divide(self.catalog, rows, labels.strata, settings.dataset, None)
        self.labels = replace(labels, train=found.train, valid=found.valid, test=found.test)

    def load(self, batches: Iterable[np.ndarray]) -> Generator[Tensor, None, None]:
        for rows in batches:
            try:
                batch = torch.stack([torch.as_tensor(self.catalog.reader[row]) for row in rows])
            except (TypeError, RuntimeError) as error:
                raise UserError(
                    f"with your own model, the data must give tensors of one shape "
                    f"({first_line(error)}). Add a transform, or give a folder of images."
                ) from error
            yield (batch.float() if batch.is_floating_point() else batch).to(self._device)

    def inputs(self, data: Any, piece: slice, key: tuple[int, ...], position: int) -> Tensor:
        inputs: Tensor = data[piece]
        return inputs

    def plain(self, batches: Iterable[np.ndarray]) -> Generator[Tensor, None, None]:
        return self.load(batches)

    def fingerprint(self, rows: np.ndarray) -> str:
        """Of the rows alone, since a Dataset may transform its items at random."""
        return hashlib.blake2b(rows.tobytes(), digest_size=16).hexdigest()


def _targets(inputs: Any, labels: Any, settings: FinetuneSettings) -> np.ndarray:
    targets = np.asarray([] if labels is None else labels)
    if (
        targets.size != len(inputs)
        or targets.dtype.kind not in "biuf"
        or not np.isfinite(targets).all()
    ):
        raise UserError(
            "each input needs one finite number as its target. Give (inputs, targets), or a "
            "Dataset of such pairs."
        )
    if settings.task == "regression":
        return targets.ravel().astype(np.float64)
    if (targets < 0).any() or (targets % 1).any():
        raise UserError("classes must be whole numbers from 0. For values, set task='regression'.")
    return targets.ravel().astype(np.int64)
