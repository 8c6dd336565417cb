"""SimCLR as the engine sees it: views in, NT-Xent out."""

from collections.abc import Generator, Iterable

import numpy as np
import torch
from torch import Tensor

from simclr._config.fields import resolved
from simclr._config.schema import PretrainSettings
from simclr._data.images import ImageSet
from simclr._data.preprocessing import Pixels
from simclr._data.views.pipeline import ViewMaker
from simclr._loss import nt_xent
from simclr._monitor.measures import contrast_measures


class Contrastive:
    def __init__(self, images: ImageSet, settings: PretrainSettings, device: torch.device) -> None:
        self._images, self._device, self._settings = images, device, settings.loss
        compiled = resolved(settings.compile)
        self._views = ViewMaker(
            settings.augment, settings.dataset.s, images.preprocessing, compiled
        )
        self._nt_xent = torch.compile(nt_xent) if compiled else nt_xent

    def load(
        self, batches: Iterable[np.ndarray]
    ) -> Generator[tuple[np.ndarray, Pixels], None, None]:
        return self._images.batches(batches, self._device)

    def inputs(
        self, data: tuple[np.ndarray, Pixels], piece: slice, key: tuple[int, ...], position: int
    ) -> Tensor:
        return self._views(data[1].rows(piece.start, piece.stop), key, position)

    def outputs(self, result: tuple[Tensor, Tensor]) -> Tensor:
        return result[1].unflatten(0, (-1, self._views.settings.views))  # [B, V, D]

    def loss(self, outputs: Tensor, rows: np.ndarray, own: slice) -> Tensor:
        settings = self._settings
        return self._nt_xent(outputs, settings.temperature, settings.use_cosine_similarity, own)

    def measure(self, outputs: Tensor, rows: np.ndarray) -> dict[str, float]:
        return contrast_measures(outputs, self._settings.use_cosine_similarity)
