"""Builds the optimizer that the settings name."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from simclr._config.settled import SettledTraining
from simclr._optim.lars import Lars
from simclr._optim.muon import Muon

_ADAM_BESIDE_MUON = 0.15  # the rate of norms and biases, as a share of Muon's
# Class tokens and position embeddings hold values, and do not map them.
_EMBEDDING = re.compile(r"(token|pos_embed|position|class_embedding)[^.]*$|position_embeddings?\.")
_FUSING = ("cpu", "cuda")


def scaled_rate(rate: float, settings: SettledTraining) -> float:
    batch = settings.batch_size
    factors = {"none": 1, "linear": batch / 256, "sqrt": math.sqrt(batch)}
    return rate * factors[settings.learning_rate_scaling]


def build_optimizer(
    parts: Sequence[tuple[nn.Module, float]], settings: SettledTraining
) -> torch.optim.Optimizer:
    """`parts` pairs each part of the model, already on its device, with its rate."""
    groups = [group for part, rate in parts for group in _groups(part, rate, settings)]
    # apex swaps the weights for copies and replaces `step`, which fused kernels do not expect.
    fused = settings.amp_backend == "native" and groups[0]["params"][0].device.type in _FUSING
    # Muon leaves Adam little to do, and fuses it only so that an overflow needs no read.
    fused = fused and (settings.optimizer != "muon" or settings.precision == "fp16")
    optimizer = _optimizer(groups, settings, fused)

    def as_chosen_now(_: object, state: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint may come from a device or a release that chose otherwise."""
        state = _with_embeddings_moved(state, optimizer, [part for part, _ in parts])
        return state | {"param_groups": [each | {"fused": fused} for each in state["param_groups"]]}

    optimizer.register_load_state_dict_pre_hook(as_chosen_now)
    return optimizer


def _optimizer(
    groups: list[dict[str, Any]], settings: SettledTraining, fused: bool
) -> torch.optim.Optimizer:
    if settings.optimizer == "adam":
        adam = torch.optim.Adam if settings.coupled_weight_decay else torch.optim.AdamW
        return adam(groups, fused=fused)
    if settings.optimizer == "sgd":
        sgd = torch.optim.SGD(groups, momentum=settings.momentum, fused=fused)
        # If fp16 overflows in the first step, the fused kernel leaves its new buffers unset.
        for weight in (w for group in groups for w in group["params"] if fused):
            sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return sgd
    if settings.optimizer == "lars":
        return Lars(groups, settings.momentum)
    dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
    return Muon(groups, settings.momentum, dtype, fused)


def _is_matrix(name: str, weight: torch.Tensor) -> bool:
    return weight.ndim > 1 and not _EMBEDDING.search(name)


def _with_embeddings_moved(
    state: dict[str, Any], optimizer: torch.optim.Optimizer, parts: Sequence[nn.Module]
) -> dict[str, Any]:
    """The first release kept tokens and positions among the matrices. Their state starts anew."""
    groups, theirs = optimizer.param_groups, state["param_groups"]
    if [len(group["params"]) for group in groups] == [len(group["params"]) for group in theirs]:
        return state
    earlier = [
        weight
        for part in parts
        for is_matrix in (True, False)
        for weight in part.parameters()
        if weight.requires_grad and (weight.ndim > 1) == is_matrix
    ]
    number_of = {weight: number for number, weight in enumerate(earlier)}
    moved = {number_of[w] for g in groups if not g["matrices"] for w in g["params"] if w.ndim > 1}
    return {
        "state": {number: each for number, each in state["state"].items() if number not in moved},
        "param_groups": [
            saved | {"params": [number_of[weight] for weight in group["params"]]}
            for saved, group in zip(theirs, groups, strict=True)
        ],
    }


def _groups(part: nn.Module, rate: float, settings: SettledTraining) -> list[dict[str, Any]]:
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
