"""Training: all that a run needs. Pretraining, fine-tuning and distillation each build one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from simclr.config.schema import ResolvedTraining
from simclr.engine.batches import Batches
from simclr.engine.method import Method
from simclr.engine.resume import Fingerprints
from simclr.io.run_folder import RunFolder

# Makes a method's inputs from a micro-batch of images, the key of a random stream, and the position
# of the first image in the whole batch.
Views = Callable[[Any, tuple[int, ...], int], Tensor | Sequence[Tensor]]


@dataclass(frozen=True)
class Training:
    """What to train, on which batches, and what to save of it."""

    settings: ResolvedTraining
    method: Method
    optimizer: torch.optim.Optimizer
    batches: Batches
    views: Views
    weights: Callable[[], dict[str, Any]]  # gives the model as it is to be saved
    fingerprints: Fingerprints  # of the inputs, which must be the same on a resume
    record_data: Callable[[RunFolder], None] | None = None  # writes the splits as a run starts
    min_steps_between_evaluations: float = 0  # applies if their interval is a percentage
    custom_network: bool = False  # the caller's module, which may rely on the usual memory format
    custom_method: bool = False  # the caller's Method, which may leave weights unused
    marks: dict[str, Any] = field(default_factory=dict)  # are stored among the settings
    seconds_spent: float = 0.0  # of `max_minutes`, before the first step


def memory_format(device: torch.device, custom_network: bool) -> torch.memory_format:
    """The memory format to train in.

    Channels-last is faster, but some versions of torch give wrong BatchNorm gradients in it on MPS.
    """
    is_plain = custom_network or device.type == "mps"
    return torch.contiguous_format if is_plain else torch.channels_last
