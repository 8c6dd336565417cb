"""Builds the optimizer that the settings name, with its parameter groups."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from simclr.config.schema import ResolvedTraining
from simclr.io.migrations import regrouped_optimizer_state
from simclr.optim import LARS, MUON_VECTOR_LR_FACTOR, Muon

ADAM_BETAS = (0.9, 0.999)
# Class tokens and position embeddings are treated as biases, although they have several axes.
_EMBEDDING = re.compile(r"(token|pos_embed|position|class_embedding)[^.]*$|position_embeddings?\.")


def scaled_learning_rate(lr: float, settings: ResolvedTraining) -> float:
    """Applies `learning_rate_scaling`."""
    batch = settings.batch_size
    factors = {"none": 1, "linear": batch / 256, "sqrt": math.sqrt(batch)}
    return lr * factors[settings.learning_rate_scaling]


def build_optimizer(
    parts: Sequence[tuple[nn.Module, float]],
    settings: ResolvedTraining,
    betas: tuple[float, float] = ADAM_BETAS,
) -> torch.optim.Optimizer:
    """Builds the optimizer for pairs of a module and its learning rate.

    A weight that several of the modules hold gets the learning rate of the first.
    """
    groups = _parameter_groups(parts, settings)
    # apex swaps the weights for copies and replaces `step`, which fused kernels do not expect.
    device = groups[0]["params"][0].device
    fused = settings.amp_backend == "native" and device.type in ("cpu", "cuda")
    # Muon leaves little work to AdamW, and needs it fused only to skip an overflow on the device.
    fused = fused and (settings.optimizer != "muon" or settings.precision == "fp16")
    optimizer = _optimizer(groups, settings, betas, fused)

    def adapt_saved_state(_: object, state: dict[str, Any]) -> dict[str, Any]:
        """The state may come from another device or an earlier release."""
        state = regrouped_optimizer_state(state, optimizer, [part for part, _ in parts])
        return state | {"param_groups": [each | {"fused": fused} for each in state["param_groups"]]}

    optimizer.register_load_state_dict_pre_hook(adapt_saved_state)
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
        if fused:  # if fp16 overflows in the first step, that kernel leaves new buffers unset
            for weight in (weight for group in groups for weight in group["params"]):
                sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return sgd
    if settings.optimizer == "lars":
        return LARS(groups, groups[0]["lr"], settings.momentum)
    dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
    return Muon(groups, groups[0]["lr"], settings.momentum, dtype=dtype, fused=fused)


def _parameter_groups(
    parts: Sequence[tuple[nn.Module, float]], settings: ResolvedTraining
) -> list[dict[str, Any]]:
    """Two groups for each part: its matrices, and its norms and biases, which are not decayed."""
    groups, seen = list[dict[str, Any]](), set[nn.Parameter]()
    vector_factor = MUON_VECTOR_LR_FACTOR if settings.optimizer == "muon" else 1
    for part, unscaled in parts:
        matrices, vectors = list[nn.Parameter](), list[nn.Parameter]()
        for name, weight in part.named_parameters():
            if weight.requires_grad and weight not in seen:
                is_matrix = weight.ndim > 1 and not _EMBEDDING.search(name)
                (matrices if is_matrix else vectors).append(weight)
        seen.update(matrices, vectors)
        lr = scaled_learning_rate(unscaled, settings)
        groups += [
            {"params": matrices, "matrices": True, "lr": lr, "weight_decay": settings.weight_decay},
            {"params": vectors, "matrices": False, "lr": lr * vector_factor, "weight_decay": 0.0},
        ]
    return [group for group in groups if group["params"]]
