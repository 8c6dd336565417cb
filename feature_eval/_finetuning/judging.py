"""Runs the network that is being trained over labelled images, and scores it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feature_eval._finetuning.plan import Plan
from feature_eval._shared.features import outputs_in_order
from simclr._data.image_set import in_batches
from simclr._engine.distributed import World


def outputs_of(
    plan: Plan, network: Callable[[Tensor], Tensor], rows: np.ndarray, world: World
) -> Tensor:
    """Only the lead gets rows."""
    batches = in_batches(rows, plan.settings.micro_batch_size)
    parts = list(outputs_in_order(network, plan.feed.plain, batches, world))
    return plan.method.units.restored(torch.cat(parts or [torch.empty(0)]))


def scores_of(plan: Plan, outputs: Tensor, rows: np.ndarray, world: World) -> dict[str, Any]:
    labels = plan.labels
    groups = replace(labels, test=rows).test_groups
    return world.lead(lambda: labels.task.score(outputs, labels.targets[rows], groups))


def rates_in(scores: dict[str, Any]) -> dict[str, float]:
    """Without the counts and the tables."""
    return {name: value for name, value in scores.items() if isinstance(value, float)}
