"""Groups as examples."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from feature_eval._probing.examples import Examples

_CPU = torch.device("cpu")


@dataclass(frozen=True, kw_only=True)
class Bags(Examples):
    """`features` are each group's mean, so any solver can fit on them."""

    tiles: Examples  # of the whole split
    members: list[np.ndarray]  # for each row of `features`, its places among `tiles`

    @classmethod
    def of(cls, tiles: Examples, members: list[np.ndarray]) -> "Bags":
        means = torch.zeros(len(members), tiles.width, dtype=torch.float64)
        for mean, places in zip(means, members, strict=True):
            for chunk in tiles.subset(places).chunks(_CPU):
                mean += chunk.load(_CPU).sum(dim=0, dtype=torch.float64) / len(places)
        everyone, targets = np.arange(len(members)), tiles.targets[[each[0] for each in members]]
        return cls(means.float(), everyone, targets, tiles.widths, tiles=tiles, members=members)

    def subset(self, chosen: np.ndarray | slice) -> "Bags":
        return replace(self, places=self.places[chosen], targets=self.targets[chosen])

    def sizes(self) -> list[int]:
        return [len(self.members[place]) for place in self.places.tolist()]

    def opened(self) -> Examples:
        """The tiles, group after group."""
        return self.tiles.subset(np.concatenate([self.members[at] for at in self.places.tolist()]))

    def in_parts(self, most_values: int) -> list["Bags"]:
        """Runs of whole groups, each with about so many values in its tiles' features."""
        ends = np.cumsum(self.sizes()) * self.width // most_values
        return list(
            map(self.subset, np.split(np.arange(len(self)), 1 + np.diff(ends).nonzero()[0]))
        )
