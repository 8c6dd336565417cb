"""Muon: momentum whose update to each weight matrix is made orthogonal."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from simclr._optim.overflow import undone_on_overflow

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


def orthogonalise(matrix: Tensor) -> Tensor:
    """Pushes every singular value towards 1 and keeps the singular vectors."""
    a, b, c = _NEWTON_SCHULZ
    tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if tall else matrix
    wide = wide / wide.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide.T if tall else wide


class Muon(torch.optim.AdamW):
    """Muon for the groups marked `matrices`, and AdamW for the others.

    torch.optim.Muon takes neither convolution kernels nor vectors, and always works in
    bfloat16, which many CPUs only emulate.
    """

    def __init__(
        self, groups: Iterable[dict[str, Any]], momentum: float, dtype: torch.dtype, fused: bool
    ) -> None:
        super().__init__(groups, fused=fused)
        self._momentum, self._dtype = momentum, dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"] if group["matrices"] else ():
                if weight.grad is None:
                    continue
                if not (state := self.state[weight]):
                    # Adam expects a step count in every state that it loads.
                    state.update(momentum_buffer=torch.zeros_like(weight), step=torch.zeros(()))
                with undone_on_overflow(self, weight, buffer := state["momentum_buffer"]):
                    self._update(weight, buffer, group["lr"], group["weight_decay"])
                weight.grad = None  # which leaves it out of Adam's step
        super().step()

    def _update(self, weight: Tensor, buffer: Tensor, rate: float, decay: float) -> None:
        assert weight.grad is not None
        buffer.lerp_(weight.grad, 1 - self._momentum)
        nesterov = weight.grad.lerp(buffer, self._momentum)
        matrix = nesterov.movedim(1, -1)  # channels-last kernels then flatten without a copy
        update = orthogonalise(matrix.flatten(1).to(self._dtype))
        scale = max(1, update.shape[0] / update.shape[1]) ** 0.5
        update = update.reshape(matrix.shape).movedim(-1, 1)
        weight.mul_(1 - rate * decay).add_(update, alpha=-rate * scale)
