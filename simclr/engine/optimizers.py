"""LARS, Muon, and the function that builds the optimizer that the settings name."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from simclr.config.schema import ResolvedTraining
from simclr.io.migrations import regrouped_optimizer_state


@contextmanager
def undone_on_overflow(optimizer: torch.optim.Optimizer, *tensors: Tensor) -> Iterator[None]:
    """Restores the tensors if fp16 gradients overflowed, without a read from the device.

    GradScaler leaves `found_inf` on an optimizer that has `_step_supports_amp_scaling`.
    """
    overflowed = getattr(optimizer, "found_inf", None)
    before = (
        [] if overflowed is None else [(each, each.clone(), overflowed > 0) for each in tensors]
    )
    yield
    for tensor, old, is_skipped in before:
        tensor.copy_(torch.where(is_skipped, old, tensor))


_TRUST = 0.001


class LARS(torch.optim.Optimizer):
    """LARS: momentum SGD whose step for each matrix is in proportion to the matrix's norm.

    Norms and biases, in the groups not marked `matrices`, take plain momentum steps.
    """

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


ADAM_BETAS = (0.9, 0.999)
_ADAM_BESIDE_MUON = 0.15  # the rate of norms and biases, as a share of Muon's
# Class tokens and position embeddings hold values, and do not map them.
_EMBEDDING = re.compile(r"(token|pos_embed|position|class_embedding)[^.]*$|position_embeddings?\.")
_FUSING = ("cpu", "cuda")


def scaled_rate(rate: float, settings: ResolvedTraining) -> float:
    batch = settings.batch_size
    factors = {"none": 1, "linear": batch / 256, "sqrt": math.sqrt(batch)}
    return rate * factors[settings.learning_rate_scaling]


def build_optimizer(
    parts: Sequence[tuple[nn.Module, float]],
    settings: ResolvedTraining,
    betas: tuple[float, float] = ADAM_BETAS,
) -> torch.optim.Optimizer:
    """Builds the optimizer for `parts` of a model, each on its device and with its rate."""
    groups = [group for part, rate in parts for group in _groups(part, rate, settings)]
    # apex swaps the weights for copies and replaces `step`, which fused kernels do not expect.
    fused = settings.amp_backend == "native" and groups[0]["params"][0].device.type in _FUSING
    # Muon leaves Adam little to do, and fuses it only so that an overflow needs no read.
    fused = fused and (settings.optimizer != "muon" or settings.precision == "fp16")
    optimizer = _optimizer(groups, settings, betas, fused)

    def as_chosen_now(_: object, state: dict[str, Any]) -> dict[str, Any]:
        """Adapts a saved state, which may come from another device or release."""
        state = regrouped_optimizer_state(state, optimizer, [part for part, _ in parts])
        return state | {"param_groups": [each | {"fused": fused} for each in state["param_groups"]]}

    optimizer.register_load_state_dict_pre_hook(as_chosen_now)
    return optimizer


def _optimizer(
    groups: list[dict[str, Any]],
    settings: ResolvedTraining,
    betas: tuple[float, float],
    fused: bool,
) -> torch.optim.Optimizer:
    if settings.optimizer == "adam":
        adam = torch.optim.Adam if settings.coupled_weight_decay else torch.optim.AdamW
        return adam(groups, betas=betas, fused=fused)
    if settings.optimizer == "sgd":
        sgd = torch.optim.SGD(groups, momentum=settings.momentum, fused=fused)
        # If fp16 overflows in the first step, the fused kernel leaves its new buffers unset.
        for weight in (w for group in groups for w in group["params"] if fused):
            sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return sgd
    if settings.optimizer == "lars":
        return LARS(groups, settings.momentum)
    dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
    return Muon(groups, settings.momentum, dtype, fused)


def _is_matrix(name: str, weight: torch.Tensor) -> bool:
    return weight.ndim > 1 and not _EMBEDDING.search(name)


def _groups(part: nn.Module, rate: float, settings: ResolvedTraining) -> list[dict[str, Any]]:
    weights = {name: weight for name, weight in part.named_parameters() if weight.requires_grad}
    rate = scaled_rate(rate, settings)
    matrices = {
        "params": [weight for name, weight in weights.items() if _is_matrix(name, weight)],
        "matrices": True,
        "lr": rate,
        "weight_decay": settings.weight_decay,
    }
    norms_and_biases = {
        "params": [weight for name, weight in weights.items() if not _is_matrix(name, weight)],
        "matrices": False,
        "lr": rate * (_ADAM_BESIDE_MUON if settings.optimizer == "muon" else 1),
        "weight_decay": 0.0,
    }
    return [group for group in (matrices, norms_and_biases) if group["params"]]
