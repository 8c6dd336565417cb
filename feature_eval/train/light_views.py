"""What tuning and distilling share: light views of whole images, and a Training for a Method."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.inputs import Inputs
from simclr.augment.views import PairedViews, eval_view
from simclr.config.schema import ResolvedAugment, ResolvedTraining
from simclr.engine.batches import Batches
from simclr.engine.distributed import World
from simclr.engine.method import Method
from simclr.engine.optimizers import build_optimizer
from simclr.engine.resume import Fingerprints
from simclr.engine.training import Training, Views
from simclr.io.run_folder import RunFolder
from simclr.preprocessing import Pixels, Preprocessing

_STORED_SHARE = 1.2  # of the input's side, so that a crop is not enlarged much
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
# A mirrored sign or digit may be of another class. A tile's colour tells more than a photo's.
_UPRIGHT = {"flip_probability": 0.0, "brightness": 0.3, "contrast": 0.3}
_TURNED = {"vertical_flip_probability": 0.5, "brightness": 0.1, "contrast": 0.1}


class LightViews:
    """Crops and changes of light that keep an image's label, for an encoder's input."""

    def __init__(self, inputs: Inputs, preprocessing: Preprocessing, can_turn: bool) -> None:
        height, width, _ = preprocessing.input_shape
        self._is_squashed = not preprocessing.stored_size and preprocessing.crop_mode == "squash"
        stored = round(_STORED_SHARE * height), round(_STORED_SHARE * width)
        stored_size = preprocessing.stored_size or stored
        self.preprocessing = replace(preprocessing, stored_size=stored_size)
        self._images = inputs.images.seen_as(self.preprocessing, inputs.source.settings)
        turns = _TURNED | {"quarter_turns": height == width} if can_turn else _UPRIGHT
        self._maker = PairedViews.from_settings(
            ResolvedAugment(**_LIGHT, **turns), 1.0, self.preprocessing
        )

    def load(
        self, batches: Iterable[np.ndarray], device: torch.device
    ) -> Generator[Pixels, None, None]:
        with closing(self._images.load(batches, device)) as loaded:
            for pixels in loaded:
                stored = np.broadcast_to(pixels.values.shape[1:3], pixels.sizes.shape)
                yield pixels._replace(sizes=stored) if self._is_squashed else pixels

    def plain(
        self, batches: Iterable[np.ndarray], device: torch.device
    ) -> Generator[Tensor, None, None]:
        return (eval_view(pixels, self.preprocessing) for pixels in self.load(batches, device))

    def __call__(self, pixels: Pixels, key: Sequence[int], position: int) -> Tensor:
        return self._maker.make(pixels, key, position)


def training_of(
    method: Method,
    batches: Batches,
    views: Views,
    settings: ResolvedTraining,
    world: World,
    fingerprints: Fingerprints,
    weights: Callable[[], dict[str, Any]],
    made_test: Sequence[str] = (),
) -> Training:
    """All of a method's weights at one rate, with no validation."""
    optimizer = build_optimizer([(method, settings.learning_rate)], settings)

    def record(folder: RunFolder) -> None:
        folder.record_splits(list(made_test), [])

    return Training(settings, method, optimizer, batches, views, weights, fingerprints, record)
