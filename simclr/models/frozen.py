"""SHIM: goes once the tests patch Encoder.infer and Encoder.seconds_per_image."""

import torch
from torch import Tensor

from simclr.models.encoder import _KERNELS, Encoder
from simclr.models.weights import Weights


class FrozenEncoder:
    def __init__(
        self, weights: Weights, device: torch.device, precision: str, with_start: bool = False
    ) -> None:
        self.encoder = Encoder(weights).to(device)
        self.encoder._kernels, self.encoder._is_bf16 = _KERNELS[precision](), precision == "bf16"
        self.num_features, self.batch_size = self.encoder.num_features, self.encoder.batch_size

    def infer(self, images: Tensor) -> Tensor:
        return self(images)[0]

    def __call__(self, images: Tensor) -> Tensor:
        return self._features(images)

    def _features(self, images: Tensor) -> Tensor:
        return self.encoder.infer(images)[None]

    def seconds_per_image(self) -> float:
        return self.seconds_an_image()

    def seconds_an_image(self) -> float:
        import time

        example = self.encoder._source.example_for(self.encoder)
        self(example)
        images = example[:1].expand(max(4, self.batch_size // 4), -1, -1, -1)
        began = time.monotonic()
        self(images)
        return (time.monotonic() - began) / len(images)
