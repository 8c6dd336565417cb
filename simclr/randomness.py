"""Seeds that depend only on the run's seed, the step and the position in the whole batch."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

# The independent random streams that start from a run's seed. A resume needs these numbers.
ORDER, VIEWS, FIXED_VIEWS, NETWORK, QUOTAS = 0, 1, 2, 3, 5


def seed_of(*key: int) -> int:
    return int(np.random.SeedSequence(key).generate_state(1)[0])


def seed_generator(device: torch.device, seed: int) -> None:
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds torch on the CPU for a block, so that networks built in it get the same weights."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
