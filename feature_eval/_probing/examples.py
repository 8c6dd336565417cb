"""Labelled rows of features, which may be far larger than memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

_CHUNK_VALUES = 2**19  # a chunk stays in a CPU's cache between its two products
_GPU_CHUNK_VALUES = 2**25


@dataclass(frozen=True)
class Examples:
    features: Tensor  # [all, D], perhaps memory-mapped
    places: np.ndarray  # the rows of `features` that belong here
    targets: np.ndarray  # one for each place
    widths: tuple[int, ...] = ()  # of each encoder whose features lie side by side

    def __len__(self) -> int:
        return len(self.places)

    @property
    def width(self) -> int:
        return self.features.shape[1]

    def subset(self, chosen: np.ndarray | slice) -> "Examples":
        return replace(self, places=self.places[chosen], targets=self.targets[chosen])

    def load(self, device: torch.device) -> Tensor:
        """A copy, in float32."""
        return self.features.index_select(0, torch.from_numpy(self.places)).to(
            device, torch.float32
        )

    def chunks(self, device: torch.device) -> Iterator["Examples"]:
        size = max(
            256, (_CHUNK_VALUES if device.type == "cpu" else _GPU_CHUNK_VALUES) // self.width
        )
        return (self.subset(slice(start, start + size)) for start in range(0, len(self), size))

    def through(self, head: Callable[[Tensor], Tensor]) -> Tensor:
        cpu = torch.device("cpu")
        return torch.cat([head(chunk.load(cpu)) for chunk in self.chunks(cpu)])
