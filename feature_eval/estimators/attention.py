"""Estimators for `level=group`: attention pooling, and the choice between it and the mean."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.examples import Bags, Examples
from feature_eval.core.head import Head, attention_pool
from feature_eval.estimators.estimator import (
    Estimator,
    Linear,
    LinearEstimator,
    MakeEstimator,
    Params,
    Standardization,
)
from simclr.config.fields import if_auto
from simclr.data.image_set import in_batches
from simclr.io.console import Progress

_DECAYS = [1.0, 0.1, 0.01]
_QUERY_DECAY = 0.1  # as a fraction of the head's weight decay
_RATE, _BIAS_RATE = 2.0, 0.1  # learning rates; the first is divided by the number of features
_BATCH_SIZE, _EPOCHS, _FEWEST_STEPS = 32, 15, 100
_VALUES_AT_ONCE = 2**22  # the number of feature values in a micro-batch


class Attention(LinearEstimator):
    """A head on the weighted mean of a group's tiles, where a linear query sets the weights.

    Adam trains one for each weight decay at once. Only a few groups are in memory at a time.
    """

    def standardization(self, device: torch.device) -> Standardization:
        return Standardization(_bags(self.train).tiles(), self.task, device)

    def prepare(self) -> None:
        self.grid = [{"weight_decay": x} for x in if_auto(self.settings.weight_decays, _DECAYS)]
        per_epoch = math.ceil(len(self.train) / _BATCH_SIZE)
        enough = max(_EPOCHS, math.ceil(_FEWEST_STEPS / per_epoch))
        self._steps = if_auto(self.settings.epochs, enough) * per_epoch

    def fit(self, examples: Examples, params: Params) -> Head:
        return self._to_head(*self.solve(examples, [params]))

    def validate(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        return (self._to_head(x).outputs(held_out) for x in self.solve(fitting, self.grid))

    def solve(self, examples: Examples, grid: list[Params]) -> list[Linear]:
        bags, standard, start = _bags(examples), self.standard, self.start
        # [D, models, width + 1]. The last column is the query, and at zero it gives the mean.
        weights = torch.nn.functional.pad(start.weight, (0, 1))[:, None].repeat(1, len(grid), 1)
        biases = start.bias.repeat(len(grid), 1)
        shares = weights.new_tensor([1.0] * len(start.bias) + [_QUERY_DECAY])
        decays = weights.new_tensor([[params["weight_decay"]] for params in grid]) * shares
        optimizer = torch.optim.Adam([weights.requires_grad_()], _RATE / bags.width)
        optimizer.add_param_group({"params": [biases.requires_grad_()], "lr": _BIAS_RATE})
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self._steps)
        self.curves = []
        with torch.enable_grad(), Progress("attention", self._steps) as progress:
            for step, batch in enumerate(islice(self._batches(bags), self._steps), 1):
                weights.grad, biases.grad, total = decays * weights.detach(), None, 0.0
                for part in batch.in_parts(_VALUES_AT_ONCE):
                    scores = torch.tensordot(standard.features(part.tiles()), weights, dims=1)
                    pooled = attention_pool(scores[..., :-1], scores[..., -1:], part.sizes())
                    outputs = (pooled + biases).permute(1, 2, 0)  # [models, width, groups]
                    detached, targets = outputs.detach().contiguous(), standard.targets(part)
                    loss, residuals = self.task.loss_and_gradient(detached, targets)
                    outputs.backward(residuals / len(batch))
                    total += float(loss.min()) / len(batch)
                optimizer.step()
                schedule.step()
                self.curves.append(("fit/loss", step, total))
                progress.advance(1)
        return list(map(Linear, weights.detach().unbind(1), biases.detach()))

    def _batches(self, bags: Bags) -> Iterator[Bags]:
        """Batches of even sizes, since Adam would give a short one a full step."""
        for epoch in count():
            order = np.random.default_rng((self.settings.seed, epoch)).permutation(len(bags))
            size = math.ceil(len(bags) / math.ceil(len(bags) / _BATCH_SIZE))
            yield from map(bags.subset, in_batches(order, size))

    def _to_head(self, linear: Linear) -> Head:
        weight, bias = linear
        head = self.standard.to_head(Linear(weight[:, :-1], bias))
        # A softmax ignores the shift that the features' mean would add.
        query = (weight[:, -1:] / self.standard.scale[:, None]).T.cpu()
        return replace(head, query=query.contiguous())


class Pooling(Estimator):
    """Concatenates the grids of several poolings, so that model selection chooses among them."""

    def __init__(self, train: Examples, poolings: dict[str, MakeEstimator]) -> None:
        self._poolings = {name: make(train) for name, make in poolings.items()}
        super().__init__(train, next(iter(self._poolings.values())).task)
        self.grid = [
            {"pooling": name} | params
            for name, estimator in self._poolings.items()
            for params in estimator.grid
        ]

    def fit(self, examples: Examples, params: Params) -> Head:
        estimator = self._poolings[params["pooling"]]
        head, self.curves = estimator.fit(examples, params), estimator.curves
        assert isinstance(head, Head)
        return replace(head, query=torch.zeros(1, examples.width)) if head.query is None else head

    def validate(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        for estimator in self._poolings.values():
            yield from estimator.validate(fitting, held_out)


def _bags(examples: Examples) -> Bags:
    assert isinstance(examples, Bags)
    return examples
