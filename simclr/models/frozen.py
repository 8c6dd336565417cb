"""An encoder for pure inference, which does no work twice and none that is never used."""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from simclr.io.errors import UserError
from simclr.models.architecture import DEPTHS
from simclr.models.attention import PlainAttention
from simclr.models.blocks import Cut, class_token_parts, first_token_only
from simclr.models.encoder import Encoder, batch_for
from simclr.models.quantization import Int8Linears
from simclr.models.weights import Weights

_FEWEST_TIMED = 4  # images
_KERNELS: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "fp32": nullcontext,
    "bf16": PlainAttention,
    "int8": Int8Linears,
}


class FrozenEncoder:
    """An encoder for inference. It gives [1 + len(others), N, D]: its features, then theirs."""

    def __init__(
        self, weights: Weights, device: torch.device, precision: str, with_start: bool
    ) -> None:
        self._is_bf16 = precision == "bf16"
        self._kernels = _KERNELS[precision]()
        self.weights, self._device, self._with_start = weights, device, with_start
        self._encoder = Encoder(weights).to(device)
        self._most_images = sys.maxsize
        self.width = self._encoder.num_features

    @cached_property
    def others(self) -> list[Weights]:
        """The weights that a run began with, if they share its frozen blocks."""
        return [self.weights.at_start()] if self._cuts else []

    @property
    def batch_size(self) -> int:
        return batch_for(self.weights.preprocessing.input_shape, self._device)

    def __call__(self, images: Tensor) -> Tensor:
        """Takes the images in halves from the time that a GPU's memory runs out."""
        while True:
            size = min(len(images), self._most_images)
            try:
                return torch.cat([self._features(part) for part in images.split(size)], dim=1)
            except torch.OutOfMemoryError as error:
                if size == 1:
                    raise UserError(
                        "the GPU's memory does not hold this encoder and one image. Lower "
                        "dataset.input_shape, or set device=cpu."
                    ) from error
            self._most_images = size // 2

    def checked(self, features: Tensor) -> Tensor:
        if not features.isfinite().all():
            raise UserError(
                f"{self.weights.origin} gives features that are not finite. Check dataset.mean, "
                "dataset.std and the value ranges, or use an earlier checkpoint."
            )
        return features

    def _features(self, images: Tensor) -> Tensor:
        parts, cuts = self._class_token_parts, self._cuts  # both are found in float32
        if self._is_bf16 and self._device.type == "cpu" and not self.weights.is_custom:
            _round_linear_layers(self._encoder)
        with (
            first_token_only(parts),
            torch.autocast(self._device.type, torch.bfloat16, enabled=self._is_bf16),
            self._kernels,
        ):
            if not cuts:
                return self._encoder(images)[None]
            own, start = cuts
            with own.passing() as middles:
                features = self._encoder(images)
            return torch.stack([features, start.back(middles[0])])

    @torch.no_grad()
    def seconds_an_image(self) -> float:
        self(self._example)  # the first call is slow
        count = max(_FEWEST_TIMED, self.batch_size // 4)
        images, began = self._example[:1].expand(count, -1, -1, -1), time.monotonic()
        self(images).cpu()
        return (time.monotonic() - began) / len(images)

    @cached_property
    def _example(self) -> Tensor:
        return self.weights.example_for(self._encoder)

    @cached_property
    def _cuts(self) -> tuple[Cut, Cut] | None:
        blocks = self.weights.settings.get("model.train_blocks", "all")
        if not (self._with_start and self.weights.start) or blocks == "all":
            return None
        first = Encoder(self.weights.at_start()).to(self._device)
        own, start = (
            Cut.before_last(blocks, each.backbone, self._example) for each in (self._encoder, first)
        )
        return (own, start) if own and start and start.completes(own, self._example) else None

    @cached_property
    def _class_token_parts(self) -> list[nn.Module]:
        if self.weights.is_custom or self.weights.architecture.readout == DEPTHS:
            return []
        backbones = [cut.backbone for cut in self._cuts or ()] or [self._encoder.backbone]
        return [part for each in backbones for part in class_token_parts(each, self._example[:1])]


def _round_linear_layers(network: nn.Module) -> None:
    """Keeps their weights in bf16. Autocast would hold both forms, and round for each batch."""
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            layer.bfloat16()
