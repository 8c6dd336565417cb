"""Skips a step whose fp16 gradients overflowed, without asking the device whether they did."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def undone_on_overflow(optimizer: torch.optim.Optimizer, *tensors: Tensor) -> Iterator[None]:
    """GradScaler leaves `found_inf` on an optimizer that has `_step_supports_amp_scaling`."""
    overflowed = getattr(optimizer, "found_inf", None)
    before = (
        [] if overflowed is None else [(each, each.clone(), overflowed > 0) for each in tensors]
    )
    yield
    for tensor, old, is_skipped in before:
        tensor.copy_(torch.where(is_skipped, old, tensor))
