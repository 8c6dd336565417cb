"""Where a fine-tune's inputs come from: decoded images, or the caller's own tensors."""

import hashlib
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.eval_data import EvalData
from feature_eval.core.settings import FinetuneSettings
from feature_eval.core.tasks import TASKS
from simclr.augment.views import PairedViews, eval_view
from simclr.config.schema import ResolvedAugment
from simclr.data.image_set import ImageSet
from simclr.data.splits import Splits, divide
from simclr.ingest.arrays import JoinedReader, python_parts
from simclr.io.console import print_notes
from simclr.io.errors import UserError, first_line
from simclr.manifest import TRAIN, Manifest
from simclr.preprocessing import Pixels

T = TypeVar("T")


class Feed(Protocol[T]):
    """Loads batches of rows, and makes the network's inputs of them."""

    manifest: Manifest
    splits: Splits

    def load(self, batches: Iterable[np.ndarray]) -> Generator[T, None, None]: ...

    def views(self, images: T, key: tuple[int, ...], position: int) -> Tensor:
        """The network's inputs for training."""

    def plain(self, batches: Iterable[np.ndarray]) -> Generator[Tensor, None, None]:
        """Its inputs for scoring, without augmentation."""

    def fingerprint(self, rows: np.ndarray) -> str: ...


class ImageFeed:
    """Feeds decoded images."""

    def __init__(self, images: ImageSet, device: torch.device) -> None:
        self.manifest, self.splits = images.manifest, images.splits
        self._images, self._device = images, device
        self._maker: PairedViews | None = None

    def augment_by(self, augment: ResolvedAugment, strength: float) -> None:
        self._maker = PairedViews.from_settings(augment, strength, self._images.preprocessing)

    def load(self, batches: Iterable[np.ndarray]) -> Generator[Pixels, None, None]:
        return self._images.load(batches, self._device)

    def views(self, images: Pixels, key: tuple[int, ...], position: int) -> Tensor:
        if self._maker:
            return self._maker.make(images, key, position)
        return eval_view(images, self._images.preprocessing)

    def plain(self, batches: Iterable[np.ndarray]) -> Generator[Tensor, None, None]:
        return self._images.plain(batches, self._device)

    def fingerprint(self, rows: np.ndarray) -> str:
        return self._images.fingerprint(rows)


class TensorBatch(NamedTuple):
    values: Tensor

    def rows(self, start: int, stop: int) -> "TensorBatch":
        return TensorBatch(self.values[start:stop])


class TensorFeed:
    """Feeds tensors of any shape to the caller's model, as they are."""

    def __init__(self, data: Any, settings: FinetuneSettings, device: torch.device) -> None:
        parts, named = python_parts(data)
        values = np.concatenate([_numbers(part.images, part.labels) for part in parts])
        task, targets = TASKS[settings.task].from_tensors(values, named)
        splits = [part.split or TRAIN for part in parts for _ in range(len(part.images))]
        names = [f"{part.split}/{row}" for part in parts for row in range(len(part.images))]
        reader, rows = JoinedReader([part.images for part in parts]), np.arange(len(targets))
        self.manifest, self._device = Manifest.of(reader, names, splits=splits), device
        self.splits = divide(self.manifest, rows, task.strata(targets), settings.dataset)
        divided = self.splits.train, self.splits.valid, self.splits.test
        self.data = EvalData.from_splits(task, targets, divided, "train")
        print_notes(self.data.notes)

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
        """A digest of the rows alone, since a Dataset may transform its items at random."""
        return hashlib.blake2b(rows.tobytes(), digest_size=16).hexdigest()


def _numbers(inputs: Any, labels: Any) -> np.ndarray:
    targets = np.asarray([] if labels is None else labels)
    if (
        targets.shape[:1] != (len(inputs),)
        or not targets.size
        or targets.dtype.kind not in "biuf"
        or not np.isfinite(targets).all()
    ):
        raise UserError(
            "each input needs a finite number as its target, or a row of them. Give (inputs, "
            "targets), or a Dataset of such pairs."
        )
    return targets.ravel() if targets.size == len(inputs) else targets.reshape(len(inputs), -1)
