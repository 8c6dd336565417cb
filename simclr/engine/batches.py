"""What each step trains on: a function of the seed and the step alone."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from typing import Generic, Protocol, Self, TypeVar

import numpy as np
from torch import Tensor

from simclr.engine.distributed import World
from simclr.randomness import ORDER


class Images(Protocol):
    """A batch of inputs that can be cut into micro-batches."""

    def rows(self, start: int, stop: int) -> Self: ...


T = TypeVar("T", bound=Images)
# Makes the network's inputs from images, the key of a random stream, and the first image's place
# in the global batch.
Views = Callable[[T, tuple[int, ...], int], Tensor]


@dataclass(frozen=True)
class Batch(Generic[T]):
    """One step's images and labels."""

    step: int  # counted from 1
    images: T  # this process's share
    labels: Tensor  # [N], of the whole batch
    own: slice  # where the share lies in it


class Feed(Protocol[T]):
    """A source of batches that can start after any step."""

    def after(self, steps_done: int, world: World) -> Generator[Batch[T], None, None]: ...


@dataclass(frozen=True)
class Sampler:
    """The sampler: which rows each step takes."""

    rows: np.ndarray
    batch_size: int
    seed: int
    chances: np.ndarray | None = None  # draws with replacement instead of shuffling

    @property
    def steps_per_epoch(self) -> int:
        """The whole batches in an epoch.

        The images left over differ from epoch to epoch.
        """
        return len(self.rows) // self.batch_size

    def after(self, steps_done: int) -> Iterator[np.ndarray]:
        first_epoch, skipped = divmod(steps_done, self.steps_per_epoch)
        for epoch in count(first_epoch):
            generator = np.random.default_rng([self.seed, ORDER, epoch])
            if self.chances is None:
                rows = generator.permutation(self.rows)
            else:
                rows = generator.choice(self.rows, len(self.rows), p=self.chances)
            whole = rows[: self.steps_per_epoch * self.batch_size].reshape(-1, self.batch_size)
            yield from whole[skipped if epoch == first_epoch else 0 :]


@dataclass(frozen=True)
class Batches(Generic[T]):
    """Loads this process's share of each batch of an order."""

    order: Sampler
    load: Callable[[Iterable[np.ndarray]], Generator[T, None, None]]  # it may read ahead
    labels: Tensor  # of every row

    def after(self, steps_done: int, world: World) -> Generator[Batch[T], None, None]:
        own, device = world.share(self.order.batch_size), world.device
        with closing(self.load(rows[own] for rows in self.order.after(steps_done))) as loaded:
            for step, rows in enumerate(self.order.after(steps_done), steps_done + 1):
                labels = self.labels[rows].to(device, non_blocking=device.type == "cuda")
                yield Batch(step, next(loaded), labels, own)
