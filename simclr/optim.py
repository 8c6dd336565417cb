"""The optimizers LARS and Muon, and the warm-up and cosine learning-rate schedule."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import ParamsT

from simclr.io.errors import UserError

MUON_VECTOR_LR_FACTOR = 0.15  # the learning rate of norms and biases, relative to that of matrices
_LARS_TRUST_COEFFICIENT = 0.001
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5


class WarmupCosine(LRScheduler):
    """Raises the learning rate linearly, then lowers it along a cosine to zero at the last step.

    Call `step()` after every optimizer step, not after every epoch.

    Args:
        optimizer: Its learning rates are the peak values.
        warmup_steps: The step, counted from 1, at which the learning rate reaches its peak.
        total_steps: The number of optimizer steps in the whole run.
        warmup_fraction: Ends the warm-up after this fraction of the run, if that comes sooner.

    Example:
        >>> optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        >>> scheduler = simclr.WarmupCosine(optimizer, warmup_steps=50, total_steps=1000)
    """

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: float,
        total_steps: float,
        *,
        warmup_fraction: float = math.inf,
    ) -> None:
        if warmup_steps < 0 or total_steps < 1 or total_steps < warmup_steps < math.inf:
            raise UserError(
                f"warmup_steps is {warmup_steps} and total_steps is {total_steps}. Give at least "
                "one step in total, and a warm-up of 0 to total_steps steps."
            )
        self.warmup_steps, self.warmup_fraction = max(1, warmup_steps), warmup_fraction
        self.total_steps = total_steps
        self.peak_at: float | None = None  # the progress at which the warm-up ended
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        step = self.last_epoch + 1
        return self._learning_rates(step, min(1.0, step / self.total_steps))

    def seek(self, step: int, progress: float) -> None:
        """Sets the learning rates for a step. Use it instead of `step()` under a time limit.

        Args:
            step: The step that is about to be taken, counted from 1.
            progress: The fraction of the run that has passed, from 0 to 1.
        """
        self.last_epoch, self._last_lr = step - 1, self._learning_rates(step, progress)
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr

    def _learning_rates(self, step: int, progress: float) -> list[float | Tensor]:
        if self.peak_at is not None and progress > self.peak_at:
            factor = (1 + math.cos(math.pi * (progress - self.peak_at) / (1 - self.peak_at))) / 2
        else:
            factor = min(1.0, max(step / self.warmup_steps, progress / self.warmup_fraction))
            if factor == 1:
                self.peak_at = progress
        return [peak * factor for peak in self.base_lrs]


class LARS(Optimizer):
    """Momentum SGD that scales each layer's step to the norm of its weights (You et al., 2017).

    As in the SimCLR paper, norms and biases get neither that scaling nor weight decay. They are
    put in parameter groups of their own.

    Args:
        params: The parameters or parameter groups to optimize.
        lr: The learning rate. The paper uses 0.3 * batch size / 256.
        momentum: The momentum factor.
        weight_decay: The L2 penalty on weight matrices and convolution kernels.

    Example:
        >>> optimizer = simclr.LARS(model.parameters(), lr=0.6, weight_decay=1e-6)
    """

    _step_supports_amp_scaling = True  # see _undone_on_overflow

    def __init__(
        self, params: ParamsT, lr: float, momentum: float = 0.9, weight_decay: float = 0.0
    ) -> None:
        if min(lr, momentum, weight_decay) < 0:
            raise UserError("lr, momentum and weight_decay must not be negative.")
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self.param_groups[-1:] = _split_off_vectors(self.param_groups[-1], lr_factor=1)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)
        return loss

    @torch.no_grad()
    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        update = _unscaled(self, gradient).add(weight, alpha=group["weight_decay"])
        if group["matrices"]:
            weight_norm, update_norm = weight.norm(), update.norm()
            trust_ratio = _LARS_TRUST_COEFFICIENT * weight_norm / update_norm
            update *= torch.where((weight_norm > 0) & (update_norm > 0), trust_ratio, 1)
        if not (state := self.state[weight]):
            state["momentum_buffer"] = torch.zeros_like(weight)
        with _undone_on_overflow(self, weight, buffer := state["momentum_buffer"]):
            weight.sub_(buffer.mul_(group["momentum"]).add_(update, alpha=group["lr"]))


class Muon(AdamW):
    """Momentum SGD with orthogonalised updates for weight matrices (Jordan et al., 2024).

    Unlike `torch.optim.Muon`, it takes all the parameters of a convolutional network. Norms and
    biases are put in parameter groups of their own, which AdamW updates at 0.15 times the
    learning rate and without weight decay.

    Args:
        params: The parameters or parameter groups to optimize.
        lr: The learning rate of weight matrices and convolution kernels.
        momentum: The Nesterov momentum factor.
        weight_decay: The decoupled weight decay.
        dtype: The precision of the orthogonalisation. bfloat16 is faster on most GPUs.
        fused: Whether AdamW uses its fused kernel.

    Example:
        >>> optimizer = simclr.Muon(model.parameters(), lr=0.02, weight_decay=0.01)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        *,
        dtype: torch.dtype = torch.float32,
        fused: bool = False,
    ) -> None:
        super().__init__(params, lr, weight_decay=weight_decay, fused=fused)
        self.defaults |= {"muon_momentum": momentum, "muon_dtype": dtype}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self.param_groups[-1:] = _split_off_vectors(self.param_groups[-1], MUON_VECTOR_LR_FACTOR)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss, gradients = closure() if closure else None, {}
        for group in self.param_groups:
            for weight in group["params"]:
                if group["matrices"] and weight.grad is not None:
                    self._update(weight, weight.grad, group)
                    gradients[weight], weight.grad = weight.grad, None  # hides it from AdamW
        super().step()
        for weight, gradient in gradients.items():
            weight.grad = gradient
        return loss

    @torch.no_grad()
    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        if not (state := self.state[weight]):
            # AdamW expects a step count in every state that it loads.
            state.update(momentum_buffer=torch.zeros_like(weight), step=torch.zeros(()))
        gradient = _unscaled(self, gradient)
        lr, momentum = group["lr"], self.defaults["muon_momentum"]
        with _undone_on_overflow(self, weight, buffer := state["momentum_buffer"]):
            nesterov = gradient.lerp(buffer.lerp_(gradient, 1 - momentum), momentum)
            matrix = nesterov.movedim(1, -1)  # a channels-last kernel then flattens without a copy
            update = orthogonalise(matrix.flatten(1).to(self.defaults["muon_dtype"]))
            scale = max(1, update.shape[0] / update.shape[1]) ** 0.5
            update = update.reshape(matrix.shape).movedim(-1, 1)
            weight.mul_(1 - lr * group["weight_decay"]).add_(update, alpha=-lr * scale)


def orthogonalise(matrix: Tensor) -> Tensor:
    """Pushes every singular value towards 1 by Newton-Schulz iteration."""
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    wide = wide / wide.norm().clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide.T if is_tall else wide


def _split_off_vectors(group: dict[str, Any], lr_factor: float) -> list[dict[str, Any]]:
    """Splits a parameter group into its matrices and its vectors, unless that has been done."""
    if "matrices" in group:
        return [group]
    vectors = {"matrices": False, "lr": group["lr"] * lr_factor, "weight_decay": 0.0}
    groups = [group | {"matrices": True}, group | vectors]
    for each in groups:
        is_member = [(weight.ndim > 1) == each["matrices"] for weight in group["params"]]
        for key in {"params", "param_names"} & group.keys():
            each[key] = list(compress(group[key], is_member))
    return [each for each in groups if each["params"]]


def _unscaled(optimizer: Optimizer, gradient: Tensor) -> Tensor:
    """GradScaler sets `grad_scale` on an optimizer if `unscale_` has not been called."""
    scale = getattr(optimizer, "grad_scale", None)
    return gradient if scale is None else gradient / scale


@contextmanager
def _undone_on_overflow(optimizer: Optimizer, *tensors: Tensor) -> Iterator[None]:
    """Restores the tensors if fp16 gradients overflowed, without waiting for the device.

    GradScaler sets `found_inf` on an optimizer that has `_step_supports_amp_scaling`.
    """
    if (overflowed := getattr(optimizer, "found_inf", None)) is None:
        yield
        return
    before = [tensor.clone() for tensor in tensors]
    yield
    for tensor, old in zip(tensors, before, strict=True):
        tensor.copy_(torch.where(overflowed > 0, old, tensor))
