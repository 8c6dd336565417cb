"""Finds how many images fit through the network at once."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from simclr._engine.devices import autocast
from simclr._errors import UserError, first_line

# The share of memory for saved activations. Backward passes, the data and a CPU's shortcuts need
# the rest.
_GPU_SHARE, _CPU_SHARE = 0.5, 0.25
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ASSUMED_MEMORY = 8 * 2**30  # where the system does not say


def images_that_fit(model: nn.Module, example: Tensor, device: torch.device, precision: str) -> int:
    """How many images one training pass can hold, if each gives the inputs `example`."""
    twin = copy.deepcopy(model).to(device).train()  # keeps BatchNorm's statistics as they are
    two, four = (
        _saved_bytes(twin, torch.cat([example[:1]] * count).to(device), precision)
        for count in (2, 4)
    )
    inputs = int(_memory_for_activations(device) / max(1, (four - two) / 2))
    return max(1, inputs // len(example))


def _saved_bytes(model: nn.Module, inputs: Tensor, precision: str) -> int:
    storages = {}

    def note(tensor: Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with (
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing),
        autocast(inputs.device, precision),
    ):
        model(inputs)
    return sum(storage.nbytes() for storage in storages.values())


def _memory_for_activations(device: torch.device) -> float:
    """Goes by the total, not by what is free, so that a run splits its batch alike each time."""
    if device.type == "cuda":
        return _GPU_SHARE * float(torch.cuda.get_device_properties(device).total_memory)
    total = _ASSUMED_MEMORY
    if hasattr(os, "sysconf"):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            total = min(total, int(Path(path).read_text()))
    return _CPU_SHARE * total / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


@contextmanager
def explaining_batch_errors(key: str, size: int) -> Iterator[None]:
    """Names the setting to change when a pass is too large for memory, or too small for a norm."""
    try:
        yield
    except (RuntimeError, MemoryError, ValueError) as error:
        text = str(error)
        if isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text:
            raise UserError(
                f"out of memory with {size:,} images a pass ({first_line(error)}). "
                f"Set {key}={max(1, size // 2)} or lower."
            ) from error
        if "more than 1 value per channel" in text:
            raise UserError(
                f"BatchNorm cannot train on one image a pass. Raise {key} and batch_size."
            ) from error
        raise
