"""The batch of each step, which depends on the seed and the step alone."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from torch import Tensor

from simclr.engine.distributed import World
from simclr.engine.method import Batch
from simclr.randomness import ORDER


@dataclass(frozen=True)
class Sampler:
    """Chooses the rows of each batch."""

    rows: np.ndarray
    batch_size: int
    seed: int
    probabilities: np.ndarray | None = None  # if given, rows are drawn with replacement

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
            yield from full[skipped if epoch == first_epoch else 0 :]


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
                labels = self.labels[rows].to(device, non_blocking=device.type == "cuda")
                yield Batch(step, next(loaded), labels, own)
