"""Replay: caches the frozen blocks' output for each view, and trains on it several times.

When only the last blocks of a large encoder are trained, the frozen ones take nearly all the time.
A run with replay first trains on fresh views, and then on shuffled passes over the cached outputs.
"""

from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simclr.engine.batches import Batches
from simclr.engine.clock import Schedule
from simclr.engine.distributed import World
from simclr.engine.method import Batch
from simclr.io.console import Progress
from simclr.randomness import REPLAY, VIEWS

CACHE_DTYPE = torch.bfloat16  # unlike float16, it has the range for a transformer's outliers


class ReplayPlan(NamedTuple):
    """How a run replays."""

    passes: int
    fresh_time_fraction: float  # of the run's time, for the steps on fresh views
    max_batches: int  # that the cache holds
    # Takes the run's Step and the arguments of a `Views`, and gives the frozen blocks' outputs.
    frozen_outputs: Callable[..., Tensor]


class FrozenOutputs:
    """The frozen blocks' outputs [N, V, ...], computed late so as not to count as loading."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self._compute = compute

    @cached_property
    def values(self) -> Tensor:
        return self._compute()

    def rows(self, start: int, stop: int) -> "FrozenOutputs":
        return FrozenOutputs(lambda: self.values[start:stop])

    def as_inputs(self, *_: object) -> Tensor:
        """Serves as the run's `Views`."""
        return self.values.flatten(0, 1).float()


@dataclass(frozen=True)
class Replay:
    """Gives fresh batches until the schedule ends them, then shuffled passes over those."""

    fresh: Batches
    frozen_outputs: Callable[[Any, tuple[int, ...], int], Tensor]
    schedule: Schedule
    max_batches: int

    def after(self, steps_done: int, world: World) -> Generator[Batch, None, None]:
        """The batches that follow. A resume first rebuilds the cache, which is not saved."""
        cache: deque[Batch] = deque(maxlen=self.max_batches)  # with frozen outputs as their images
        fresh_steps = self.schedule.last_fresh_step or steps_done
        lost = min(fresh_steps, self.max_batches)
        with (
            closing(self.fresh.after(fresh_steps - lost, world)) as batches,
            Progress("rebuilding the replay cache", lost) as progress,
        ):
            for batch in islice(batches, lost):
                cache.append(replace(batch, images=self._outputs(batch)))
                progress.advance(1)
        return self._batches(steps_done, cache, world)

    def _batches(
        self, steps_done: int, cache: deque[Batch], world: World
    ) -> Generator[Batch, None, None]:
        with closing(self.fresh.after(steps_done, world)) as batches:
            while self.schedule.last_fresh_step is None:
                batch = next(batches)
                outputs = FrozenOutputs(partial(self._outputs, batch))
                yield Batch(batch.step, outputs, batch.labels, batch.own)
                cache.append(replace(batch, images=outputs.values))

        last_fresh, sampler = self.schedule.last_fresh_step, self.fresh.sampler
        own, pool = world.share(sampler.batch_size), list(cache)
        # Each position in the batch is shuffled separately, so no process needs another's outputs.
        # Shuffling stays within an epoch, or an image could become its own negative.
        epochs = np.arange(last_fresh - len(pool), last_fresh) // sampler.steps_per_epoch
        for step in count(max(steps_done, last_fresh) + 1):
            number, place = divmod(step - last_fresh - 1, len(pool))
            generator = np.random.default_rng([sampler.seed, REPLAY, number])
            shuffled = (epochs + generator.random((sampler.batch_size, len(pool)))).argsort(axis=1)
            sources = [pool[at] for at in shuffled[:, generator.permutation(len(pool))[place]]]
            values = [source.images[row] for row, source in enumerate(sources[own])]
            labels = torch.stack([source.labels[row] for row, source in enumerate(sources)])
            yield Batch(step, FrozenOutputs(partial(torch.stack, values)), labels, own)

    @torch.no_grad()
    def _outputs(self, batch: Batch) -> Tensor:
        key = (self.fresh.sampler.seed, VIEWS, batch.step)
        outputs = self.frozen_outputs(batch.images, key, batch.own.start)
        return outputs.to(CACHE_DTYPE).unflatten(0, (batch.own.stop - batch.own.start, -1))
