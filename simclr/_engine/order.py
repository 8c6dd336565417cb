"""Which images make up each step: a function of the seed and the step alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np

# Keeps apart the random streams that start from one seed.
ORDER, VIEWS, FIXED_VIEWS, NETWORK = range(4)


@dataclass(frozen=True)
class Order:
    rows: np.ndarray
    batch_size: int
    seed: int
    chances: np.ndarray | None = None  # draws with replacement instead of shuffling

    @property
    def steps_per_epoch(self) -> int:
        """The images left over differ from epoch to epoch."""
        return len(self.rows) // self.batch_size

    def batches(self, steps_done: int) -> Iterator[np.ndarray]:
        first_epoch, skipped = divmod(steps_done, self.steps_per_epoch)
        for epoch in count(first_epoch):
            generator = np.random.default_rng([self.seed, ORDER, epoch])
            if self.chances is None:
                rows = generator.permutation(self.rows)
            else:
                rows = generator.choice(self.rows, len(self.rows), p=self.chances)
            whole = rows[: self.steps_per_epoch * self.batch_size].reshape(-1, self.batch_size)
            yield from whole[skipped if epoch == first_epoch else 0 :]
