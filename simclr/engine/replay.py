"""Caches the frozen blocks' output for each view, and trains on it again in a new order."""

from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count, islice
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simclr.engine.batches import Batch, Batches, T
from simclr.engine.distributed import World
from simclr.engine.schedule import Schedule
from simclr.io.console import Progress
from simclr.randomness import REPLAY, VIEWS

KEPT_TYPE = torch.bfloat16  # has the range for a transformer's outliers


class Outputs:
    """The frozen blocks' outputs [N, V, ...], made lazily so as not to count as data loading."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self._make = make

    @cached_property
    def values(self) -> Tensor:
        return self._make()

    def rows(self, start: int, stop: int) -> "Outputs":
        return Outputs(lambda: self.values[start:stop])

    def as_inputs(self, *_: object) -> Tensor:
        """Stands in for the views."""
        return self.values.flatten(0, 1).float()


class _Kept(NamedTuple):
    values: Tensor  # of this process's share
    labels: Tensor  # of the whole batch


@dataclass(frozen=True)
class Replay(Generic[T]):
    """A feed of fresh batches until the schedule ends them, then of shuffled passes over those."""

    fresh: Batches[T]
    front: Callable[[T, tuple[int, ...], int], Tensor]  # takes what views take
    schedule: Schedule
    most_kept: int  # batches

    def after(self, steps_done: int, world: World) -> Generator[Batch[Outputs], None, None]:
        """The batches that follow. A resume first remakes the cache, which is not saved."""
        kept: deque[_Kept] = deque(maxlen=self.most_kept)
        made = self.schedule.last_fresh_step or steps_done
        lost = min(made, self.most_kept)
        with (
            closing(self.fresh.after(made - lost, world)) as batches,
            Progress("views to replay", lost) as progress,
        ):
            for batch in islice(batches, lost):
                kept.append(_Kept(self._outputs(batch), batch.labels))
                progress.advance(1)
        return self._batches(steps_done, kept, world)

    def _batches(
        self, steps_done: int, kept: deque[_Kept], world: World
    ) -> Generator[Batch[Outputs], None, None]:
        with closing(self.fresh.after(steps_done, world)) as batches:
            while self.schedule.last_fresh_step is None:
                batch = next(batches)
                outputs = Outputs(partial(self._outputs, batch))
                yield Batch(batch.step, outputs, batch.labels, batch.own)
                kept.append(_Kept(outputs.values, batch.labels))
        last_fresh, order = self.schedule.last_fresh_step, self.fresh.order
        own, pool = world.share(order.batch_size), list(kept)
        # Each place in the batch is shuffled by itself, so no process needs another's outputs.
        # That stays within an epoch, or an image could meet itself as a negative.
        epochs = np.arange(last_fresh - len(pool), last_fresh) // order.steps_per_epoch
        for step in count(max(steps_done, last_fresh) + 1):
            lap, place = divmod(step - last_fresh - 1, len(pool))
            generator = np.random.default_rng([order.seed, REPLAY, lap])
            shuffled = (epochs + generator.random((order.batch_size, len(pool)))).argsort(axis=1)
            sources = [pool[at] for at in shuffled[:, generator.permutation(len(pool))[place]]]
            values = [source.values[row] for row, source in enumerate(sources[own])]
            labels = torch.stack([source.labels[row] for row, source in enumerate(sources)])
            yield Batch(step, Outputs(partial(torch.stack, values)), labels, own)

    @torch.no_grad()
    def _outputs(self, batch: Batch[T]) -> Tensor:
        key = (self.fresh.order.seed, VIEWS, batch.step)
        outputs = self.front(batch.images, key, batch.own.start)
        return outputs.to(KEPT_TYPE).unflatten(0, (batch.own.stop - batch.own.start, -1))
