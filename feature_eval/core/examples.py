"""Examples: rows of features with their targets, which may be far larger than memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from simclr.data.image_set import CPU

# Features are read in chunks of this many values. A chunk fits in a CPU's cache.
_CHUNK_VALUES = 2**19
_GPU_CHUNK_VALUES = 2**25


@dataclass(frozen=True, eq=False)
class Examples:
    """Some rows of a matrix of features, each with a target."""

    features: Tensor  # [all, D], perhaps memory-mapped
    places: np.ndarray  # the indices of these examples in `features`
    targets: np.ndarray  # one for each example
    widths: tuple[int, ...] = ()  # the number of features of each concatenated encoder

    def __len__(self) -> int:
        return len(self.places)

    @property
    def width(self) -> int:
        return self.features.shape[1]

    def subset(self, chosen: np.ndarray | slice) -> Self:
        return replace(self, places=self.places[chosen], targets=self.targets[chosen])

    def load(self, device: torch.device = CPU) -> Tensor:
        """A copy of the features, in float32."""
        rows = self.features.index_select(0, torch.from_numpy(self.places))
        return rows.to(device, torch.float32)

    def chunks(self, device: torch.device = CPU) -> Iterator[Self]:
        values = _CHUNK_VALUES if device.type == "cpu" else _GPU_CHUNK_VALUES
        size = max(256, values // self.width)
        return (self.subset(slice(start, start + size)) for start in range(0, len(self), size))


@dataclass(frozen=True, eq=False, kw_only=True)
class Bags(Examples):
    """Groups of tiles as examples. `features` has each group's mean, so any estimator fits them."""

    all_tiles: Examples
    members: list[np.ndarray]  # for each row of `features`, its indices in `all_tiles`

    @classmethod
    def of(cls, tiles: Examples, sizes: list[int]) -> Self:
        """Builds bags from tiles that are ordered by group, given each group's size."""
        members = np.split(np.arange(len(tiles)), np.cumsum(sizes)[:-1])
        means = torch.zeros(len(members), tiles.width, dtype=torch.float64)
        for mean, places in zip(means, members, strict=True):
            for chunk in tiles.subset(places).chunks():
                mean += chunk.load().sum(dim=0, dtype=torch.float64) / len(places)
        rows, targets = np.arange(len(members)), tiles.targets[[each[0] for each in members]]
        return cls(means.float(), rows, targets, tiles.widths, all_tiles=tiles, members=members)

    def sizes(self) -> list[int]:
        return [len(self.members[place]) for place in self.places.tolist()]

    def tiles(self) -> Examples:
        """The tiles, ordered by group."""
        places = [self.members[place] for place in self.places.tolist()]
        return self.all_tiles.subset(np.concatenate(places))

    def in_parts(self, most_values: int) -> list[Self]:
        """Splits into runs of whole groups, each with about `most_values` tile feature values."""
        ends = np.cumsum(self.sizes()) * self.width // most_values
        parts = np.split(np.arange(len(self)), 1 + np.diff(ends).nonzero()[0])
        return list(map(self.subset, parts))
