"""The batch of each step, which depends on the seed and the step alone."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simclr.engine.distributed import World
from simclr.engine.method import Batch
from simclr.randomness import ORDER, QUOTAS


class Quota(NamedTuple):
    """Rows that fill at least a fraction of every batch, however few they are."""

    rows: np.ndarray
    fraction: float


@dataclass(frozen=True)
class Sampler:
    """Chooses the rows of each batch."""

    rows: np.ndarray
    batch_size: int
    seed: int
    probabilities: np.ndarray | None = None  # if given, rows are drawn with replacement
    quotas: Sequence[Quota] = ()

    @property
    def steps_per_epoch(self) -> int:
        """The full batches in an epoch. The images left over differ from epoch to epoch."""
        return len(self.rows) // self.batch_size

    def after(self, steps_done: int) -> Iterator[np.ndarray]:
        first_epoch, skipped = divmod(steps_done, self.steps_per_epoch)
        for epoch in count(first_epoch):
            generator = np.random.default_rng([self.seed, ORDER, epoch])
            if self.probabilities is None:
                rows = generator.permutation(self.rows)
            else:
                rows = generator.choice(self.rows, len(self.rows), p=self.probabilities)
            full = rows[: self.steps_per_epoch * self.batch_size].reshape(-1, self.batch_size)
            for number in range(skipped if epoch == first_epoch else 0, len(full)):
                yield self._with_quotas(full[number], epoch * len(full) + number)

    def _with_quotas(self, batch: np.ndarray, step: int) -> np.ndarray:
        """Gives each quota its places. No row comes twice, or it would be its own negative."""
        unmet = [x for x in self.quotas if len(x.rows) < x.fraction * len(self.rows)]
        if not unmet:
            return batch
        generator = np.random.default_rng([self.seed, QUOTAS, step])
        drawn = [
            generator.choice(rows, min(len(rows), math.ceil(fraction * len(batch))), replace=False)
            for rows, fraction in unmet
        ]
        wanted = np.concatenate([*drawn, batch])
        first_places = np.sort(np.unique(wanted, return_index=True)[1])
        return generator.permutation(wanted[first_places[: len(batch)]])


@dataclass(frozen=True)
class Batches:
    """Loads this process's slice of each batch that a sampler chooses."""

    sampler: Sampler
    # Gives the images for each array of rows, and may read ahead. What it gives has a method
    # `rows(start, stop)`, which cuts out a micro-batch.
    load: Callable[[Iterable[np.ndarray]], Generator[Any, None, None]]
    labels: Tensor  # of every row

    def after(self, steps_done: int, world: World) -> Generator[Batch, None, None]:
        own, device = world.share(self.sampler.batch_size), world.device
        with closing(self.load(rows[own] for rows in self.sampler.after(steps_done))) as loaded:
            for step, rows in enumerate(self.sampler.after(steps_done), steps_done + 1):
                labels, numbers = (
                    each.to(device, non_blocking=device.type == "cuda")
                    for each in (self.labels[rows], torch.from_numpy(rows))
                )
                yield Batch(step, next(loaded), labels, own, rows=numbers)
