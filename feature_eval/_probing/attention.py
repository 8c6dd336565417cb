"""A head on the weighted mean of a group's tiles, where a linear query sets the weights."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

import numpy as np
import torch
from torch import Tensor

from feature_eval._groups.pooling import Votes, attended, owners_of
from feature_eval._probing.bags import Bags
from feature_eval._probing.examples import Examples
from feature_eval._probing.protocol import Choice, Curves, Fitted
from feature_eval._probing.scaling import Linear, Scaling
from feature_eval._shared.heads import Head
from feature_eval._shared.settings import LinearSettings
from feature_eval._tasks import Task
from simclr._config.fields import or_else
from simclr._console import Progress
from simclr._data.image_set import in_batches

_DECAYS = [1.0, 0.1, 0.01]
_QUERY_DECAY = 0.1  # as a share of the head's
_RATE, _BIAS_RATE = 2.0, 0.1  # the first is divided by the number of features
_GROUPS_A_STEP, _EPOCHS, _FEWEST_STEPS = 32, 15, 100
_VALUES_AT_ONCE = 2**22


class Attention:
    """Adam on a bank of models, one for each decay. A few groups are in memory at a time."""

    def __init__(
        self,
        train: Bags,
        task: Task,
        settings: LinearSettings,
        start: Head | None,
        device: torch.device,
    ) -> None:
        decays = or_else(settings.weight_decays, _DECAYS)
        self.candidates: list[Choice] = [{"weight_decay": decay} for decay in decays]
        self.patience: int | None = None
        self.curves = Curves()
        self._train, self._seed, self._first_head = train, settings.seed, start
        tiles = train.opened()
        self._scaling, self._unit = Scaling(tiles, task, device), task.units(tiles.targets).unit
        per_epoch = math.ceil(len(train) / _GROUPS_A_STEP)
        epochs = or_else(settings.epochs, max(_EPOCHS, math.ceil(_FEWEST_STEPS / per_epoch)))
        self._steps = epochs * per_epoch

    def trials(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        assert isinstance(fitting, Bags) and isinstance(held_out, Bags)
        return (_outputs(head, held_out) for head in self._fit_bank(fitting, self.candidates))

    def fit(self, choice: Choice, test: Examples) -> Fitted:
        assert isinstance(test, Bags)
        (head,) = self._fit_bank(self._train, [choice])
        return Fitted(_outputs(head, test), head, {})

    def _fit_bank(self, bags: Bags, choices: list[Choice]) -> list[Head]:
        scaling, start = self._scaling, self._scaling.start_from(self._first_head)
        # [D, models, width + 1]. The last column is the query, and at zero it gives the mean.
        weights = torch.nn.functional.pad(start.weight, (0, 1))[:, None].repeat(1, len(choices), 1)
        biases = start.bias.repeat(len(choices), 1)
        shares = weights.new_tensor([1.0] * len(start.bias) + [_QUERY_DECAY])
        decays = weights.new_tensor([[choice["weight_decay"]] for choice in choices]) * shares
        optimizer = torch.optim.Adam(
            [
                {"params": [weights.requires_grad_()], "lr": _RATE / bags.width},
                {"params": [biases.requires_grad_()], "lr": _BIAS_RATE},
            ]
        )
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self._steps)
        self.curves = []
        with torch.enable_grad(), Progress("attention", self._steps) as progress:
            for step, batch in enumerate(islice(self._batches(bags), self._steps), 1):
                weights.grad, biases.grad, total = decays * weights.detach(), None, 0.0
                for part in batch.in_parts(_VALUES_AT_ONCE):
                    votes = torch.tensordot(scaling.features(part.opened()), weights, dims=1)
                    owners = owners_of(part.sizes()).to(scaling.device)
                    pooled = attended(votes[..., :-1], votes[..., -1:], owners, len(part))
                    outputs = (pooled + biases).permute(1, 2, 0)  # [models, width, groups]
                    loss, residuals = scaling.task.loss_and_residuals(
                        outputs.detach().contiguous(), scaling.targets(part)
                    )
                    outputs.backward(residuals / len(batch))
                    total += float(loss.min()) / len(batch)
                optimizer.step()
                schedule.step()
                self.curves.append(("fit/loss", step, total))
                progress.advance(1)
        return list(map(self._to_head, weights.detach().unbind(1), biases.detach()))

    def _batches(self, bags: Bags) -> Iterator[Bags]:
        """Of even sizes, since Adam would give a short one a full step."""
        for epoch in count():
            order = np.random.default_rng((self._seed, epoch)).permutation(len(bags))
            size = math.ceil(len(bags) / math.ceil(len(bags) / _GROUPS_A_STEP))
            yield from map(bags.subset, in_batches(order, size))

    def _to_head(self, weight: Tensor, bias: Tensor) -> Head:
        head = self._scaling.to_head(Linear(weight[:, :-1], bias), self._first_head)
        # A softmax is blind to the bias, and the query is not in the targets' units.
        query = self._scaling.to_head(Linear(weight[:, -1:], bias[:1]), None).weight / self._unit
        return replace(head, pooling=query.contiguous())


def _outputs(head: Head, bags: Bags) -> Tensor:
    tiles, ends = bags.opened(), np.cumsum(bags.sizes())
    cpu = torch.device("cpu")
    votes = Votes.of(head, (chunk.load(cpu) for chunk in tiles.chunks(cpu)))
    return votes.pooled(np.split(np.arange(len(tiles)), ends[:-1]))
