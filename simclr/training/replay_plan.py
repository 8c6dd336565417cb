"""Decides whether a run replays the outputs of its frozen blocks, and builds what that takes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from simclr.augment.views import RandomViews
from simclr.config.schema import ResolvedPretraining
from simclr.engine.batches import Batches
from simclr.engine.distributed import World
from simclr.engine.replay import KEPT_TYPE, Outputs, Replay
from simclr.engine.schedule import Schedule
from simclr.engine.step import Step
from simclr.io.errors import UserError
from simclr.method import SimCLR
from simclr.model import ResNetSimCLR
from simclr.models.blocks import Cut, class_token_parts, first_token_only
from simclr.models.encoder import batch_for
from simclr.models.inspection import example_for, in_eval_mode
from simclr.preprocessing import Pixels

_USUAL_PASSES = 4  # sixteen overfit
_MOST_BYTES = 2**31
_OPERATIONS_A_SECOND = 5e10  # of a thread. Nominal, so that one command always has one plan
_STEP_COST = 4  # forward passes: one, two for the backward pass, and one for the rest


class _TrainedBlocks(SimCLR):
    """SimCLR on the trained blocks alone, which takes the frozen blocks' outputs as views."""

    def __init__(self, whole: SimCLR, network: ResNetSimCLR, cut: Cut) -> None:
        super().__init__(network, whole.views, whole.settings, whole.pair_loss)
        self._cut = cut
        self._parts = class_token_parts(cut.backbone, cut.blank)

    def forward(self, x: Tensor) -> Tensor:
        with self._cut.entering(x), first_token_only(self._parts):
            return super().forward(self._cut.blank)


@dataclass(frozen=True)
class Replaying:
    passes: int
    method: SimCLR
    cut: Cut
    fresh_time_share: float
    most_kept: int

    def parts(
        self,
        fresh: Batches[Pixels],
        views: RandomViews,
        schedule: Schedule,
        optimizer: torch.optim.Optimizer,
        settings: ResolvedPretraining,
        world: World,
    ) -> tuple[Replay[Pixels], Step[Outputs], Schedule]:
        step: Step[Outputs] = Step(self.method, Outputs.as_inputs, optimizer, settings, world)
        size = batch_for(views.size, world.device)

        def front(pixels: Pixels, key: tuple[int, ...], position: int) -> Tensor:
            pieces = views(pixels, key, position).split(size)
            return torch.cat([step.through(self.cut.front, piece) for piece in pieces])

        schedule = replace(
            schedule, fresh_share=1 / self.passes, fresh_time_share=self.fresh_time_share
        )
        return Replay(fresh, front, schedule, self.most_kept), step, schedule


def plan_replay(
    settings: ResolvedPretraining,
    method: SimCLR,
    network: ResNetSimCLR,
    views: RandomViews,
    world: World,
) -> Replaying | None:
    """Plans the replay, or gives None for a run without one.

    `auto` replays where compute is short: on a CPU, in a budget whose views fit in memory.
    """
    wanted, blocks = settings.replay_passes, settings.model.train_blocks
    is_short = settings.max_minutes and method.takes_cpu_shortcuts(world.device)
    if wanted == 1 or blocks == "all" or (wanted == "auto" and (settings.compile or not is_short)):
        return None
    example = example_for(network.backbone, network._architecture.bands, views.size)
    if not (cut := Cut.before_last(blocks, network.backbone, example)):
        if wanted == "auto":
            return None
        raise UserError(
            f"the last blocks of {network._architecture} take more from the frozen ones than one "
            "tensor, so those cannot be replayed. Set replay_passes=1."
        )
    second = _TrainedBlocks(method, network, cut)
    count = views.count * settings.batch_size / world.size  # of views in a step
    with torch.no_grad(), in_eval_mode(network):
        middle = cut.front(cut.blank)
        blank = _operations(lambda: cut.front(cut.blank))
        an_image = _operations(lambda: second(torch.cat([middle] * views.count))) - blank
    front, back = count * blank, _STEP_COST * an_image * count / views.count + blank
    most_kept = max(1, int(_MOST_BYTES / (count * middle.numel() * KEPT_TYPE.itemsize)))
    passes = _USUAL_PASSES if wanted == "auto" else wanted
    if wanted == "auto":
        budget = 60 * (settings.max_minutes or 0) * torch.get_num_threads() * _OPERATIONS_A_SECOND
        if front < back or budget / (front + passes * back) > most_kept:
            return None
    return Replaying(passes, second, cut, (front + back) / (front + passes * back), most_kept)


def _operations(work: Callable[[], Tensor]) -> int:
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()
