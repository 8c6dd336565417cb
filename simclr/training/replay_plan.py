"""Decides whether a run replays the outputs of its frozen blocks (see engine/replay.py)."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from simclr.augment.views import RandomViews
from simclr.config.schema import ResolvedPretraining
from simclr.engine.distributed import World
from simclr.engine.method import Batch, Measures, Method
from simclr.engine.replay import CACHE_DTYPE, FrozenOutputs, ReplayPlan
from simclr.engine.step import Step
from simclr.engine.training import Training
from simclr.io.errors import UserError
from simclr.model import ResNetSimCLR
from simclr.models.blocks import Cut
from simclr.models.encoder import inference_batch_size
from simclr.models.inspection import example_for, in_eval_mode
from simclr.preprocessing import Pixels
from simclr.training.network import first_layer

_DEFAULT_PASSES = 4  # sixteen passes overfit
_MAX_CACHE_BYTES = 2**31
_FLOPS_PER_THREAD = 5e10  # nominal, so that one command always gives one plan
_STEP_COST = 4  # in forward passes: one forward, two for the backward pass, and one for the rest


class _Costs(NamedTuple):
    """A backbone that is split before its trained blocks, and the cost of a step in each half."""

    cut: Cut
    frozen_flops: float
    trained_flops: float
    max_batches: int  # that fit in the cache


def choose_replay_passes(
    settings: ResolvedPretraining, network: ResNetSimCLR, views: RandomViews, world: World
) -> int:
    """Resolves `replay_passes`. `auto` replays in a timed CPU run whose outputs fit in memory."""
    wanted = settings.replay_passes
    if wanted == 1 or settings.model.train_blocks == "all":
        return 1
    is_timed_cpu = settings.max_minutes and world.device.type == "cpu" and not settings.compile
    if wanted == "auto" and (not is_timed_cpu or "model" in settings.own_parts):
        return 1
    costs, obstacle = None, "the last blocks take more than one tensor from the frozen ones"
    if "method" in settings.own_parts:
        obstacle = "your own method needs the views themselves"
    elif settings.has_terms:
        obstacle = "a teacher, labels and the dense loss need the views themselves"
    elif any(weight.requires_grad for weight in first_layer(network).parameters()):
        obstacle = "the first layer is trained"
    else:
        costs = _measure_costs(settings, network, views, world)
    if wanted != "auto":
        if not costs:
            raise UserError(f"{obstacle}, so nothing can be replayed. Set replay_passes=1.")
        return wanted
    if not costs or costs.frozen_flops < costs.trained_flops:
        return 1
    budget = 60 * (settings.max_minutes or 0) * torch.get_num_threads() * _FLOPS_PER_THREAD
    fresh_steps = budget / (costs.frozen_flops + _DEFAULT_PASSES * costs.trained_flops)
    return _DEFAULT_PASSES if fresh_steps <= costs.max_batches else 1


def with_replay(
    training: Training, settings: ResolvedPretraining, views: RandomViews, world: World
) -> Training:
    """The same training, with the frozen blocks' cached outputs in place of the views."""
    costs, passes = (
        _measure_costs(settings, training.method.network, views, world),
        settings.replay_passes,
    )
    assert costs and passes != "auto"
    cut, frozen, trained, max_batches = costs

    def frozen_outputs(step: Step, pixels: Pixels, key: tuple[int, ...], position: int) -> Tensor:
        parts = views.make(pixels, key, position).split(
            inference_batch_size(views.size, world.device)
        )
        return torch.cat([step.call(cut.front, part) for part in parts])

    fresh_time_fraction = (frozen + trained) / (frozen + passes * trained)
    return replace(
        training,
        method=_TrainedBlocks(training.method, cut, views.count),
        views=FrozenOutputs.as_inputs,
        replay=ReplayPlan(passes, fresh_time_fraction, max_batches, frozen_outputs),
    )


class _TrainedBlocks(Method):
    """SimCLR on the trained blocks alone. Its inputs are the outputs of the frozen blocks."""

    def __init__(self, whole: Method, cut: Cut, views: int) -> None:
        super().__init__(whole.network)
        self._modules |= whole._modules  # so that checkpoints have the same keys as without replay
        self._loss, self._measure, self._cut, self._views = whole.loss, whole.measure, cut, views

    def forward(self, *inputs: Any) -> Tensor:
        with self._cut.entering(*inputs):
            return self.network.project(self._cut.blank).unflatten(0, (-1, self._views))

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        return self._loss(outputs, batch)

    def measure(self, outputs: Tensor, batch: Batch) -> Measures:
        return self._measure(outputs, batch)


def _measure_costs(
    settings: ResolvedPretraining, network: ResNetSimCLR, views: RandomViews, world: World
) -> _Costs | None:
    """Counts the operations. None if the backbone cannot be split."""
    example = example_for(network.backbone, network.architecture.bands, views.size)
    assert settings.model.train_blocks != "all"
    if not (cut := Cut.before_last(settings.model.train_blocks, network.backbone, example)):
        return None
    with torch.no_grad(), in_eval_mode(network):
        middle = cut.front(cut.blank)
        frozen = _flops(lambda: cut.front(cut.blank))
        with cut.entering(middle):
            trained = _flops(lambda: network.project(cut.blank)) - frozen
    count = views.count * settings.batch_size / world.size  # the views in a step
    max_batches = max(1, int(_MAX_CACHE_BYTES / (count * middle.numel() * CACHE_DTYPE.itemsize)))
    return _Costs(cut, count * frozen, _STEP_COST * count * trained + frozen, max_batches)


def _flops(work: Callable[[], Tensor]) -> int:
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()
