"""LARS: momentum SGD whose step for each matrix is in proportion to the matrix's norm."""

from collections.abc import Iterable
from typing import Any

import torch

from simclr._optim.overflow import undone_on_overflow

_TRUST = 0.001


class Lars(torch.optim.Optimizer):
    """Norms and biases, in the groups not marked `matrices`, take plain momentum steps."""

    _step_supports_amp_scaling = True

    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float) -> None:
        super().__init__(groups, {"momentum": momentum})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                update = weight.grad.add(weight, alpha=group["weight_decay"])
                if group["matrices"]:
                    size, change = weight.norm(), update.norm()
                    update *= torch.where((size > 0) & (change > 0), _TRUST * size / change, 1)
                state = self.state[weight]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                with undone_on_overflow(self, weight, buffer := state["momentum_buffer"]):
                    weight.sub_(buffer.mul_(group["momentum"]).add_(update, alpha=group["lr"]))
