"""The linear probe over whole groups: the mean and attention compete on held-out groups."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from feature_eval._groups.labels import GroupLabels
from feature_eval._probing.attention import Attention
from feature_eval._probing.bags import Bags
from feature_eval._probing.examples import Examples
from feature_eval._probing.protocol import (
    Choice,
    Curves,
    Features,
    Fitted,
    Outcome,
    Solver,
    evaluate,
    label_draws,
)
from feature_eval._probing.subject import DETAILS, Rivals, method_for
from feature_eval._shared.fairness import with_near_copies
from feature_eval._shared.features import Extractor
from feature_eval._shared.heads import Head
from feature_eval._shared.settings import LinearSettings
from feature_eval._tasks import Task
from simclr._data.image_set import ImageSet
from simclr._engine.distributed import World
from simclr._models.weights import Weights

_DETAILS = DETAILS | {"level"}


class Pooled:
    """Offers the candidates of each pooling's solver as its own."""

    def __init__(
        self,
        task: Task,
        settings: LinearSettings,
        start: Head | None,
        device: torch.device,
        train: Examples,
    ) -> None:
        assert isinstance(train, Bags)
        self._solvers: dict[str, Solver] = {}
        if settings.pooling != "attention":
            self._solvers["mean"] = method_for(settings, task, start, device)(train)
        if settings.pooling != "mean":
            self._solvers["attention"] = Attention(train, task, settings, start, device)
        self.candidates: list[Choice] = [
            {"pooling": name} | choice
            for name, solver in self._solvers.items()
            for choice in solver.candidates
        ]
        self.patience: int | None = None
        self.curves = Curves()

    def trials(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        for solver in self._solvers.values():
            yield from solver.trials(fitting, held_out)

    def fit(self, choice: Choice, test: Examples) -> Fitted:
        solver = self._solvers[choice["pooling"]]
        fitted, self.curves = solver.fit(choice, test), solver.curves
        if fitted.head and fitted.head.pooling is None:  # a query of zeros gives the mean
            fitted.head = replace(fitted.head, pooling=torch.zeros(1, test.width))
        return fitted


def probe_groups(
    features: Features,
    labels: GroupLabels,
    settings: LinearSettings,
    start: Head | None,
    world: World,
    draws: list[np.ndarray],
    is_baseline: bool = False,
) -> Outcome:
    """`features` are those of tiles. Every process of a job calls it."""
    tiles = labels.tiles
    splits = [(labels.train, tiles.train), (labels.test, tiles.test)]
    splits += [(labels.valid, tiles.valid)] * (len(labels.valid) > 0 and not settings.has_budget)
    extracted = [features(rows) for _, rows in splits]

    def fit() -> Outcome:
        if start:
            start.check_width(extracted[0].width)
        parts = [
            (groups, Bags.of(examples, labels.places(groups, rows)))
            for (groups, rows), examples in zip(splits, extracted, strict=True)
        ]

        def bags_of(rows: np.ndarray) -> Bags:
            groups, bags = next(part for part in parts if rows[0] in part[0])
            return bags.subset(np.searchsorted(groups, rows))

        counted = tiles if is_baseline else with_near_copies(tiles, *extracted[:2])
        method = partial(Pooled, labels.task, settings, start, world.device)
        return evaluate(method, bags_of, replace(labels, tiles=counted), draws, settings)

    return world.lead(fit)


def probe_encoder_on_groups(
    weights: Weights,
    images: ImageSet,
    labels: GroupLabels,
    settings: LinearSettings,
    rivals: Rivals,
    start: Head | None,
    world: World,
) -> Outcome:
    """Raw pixels are left out of the baselines, since those of whole slides would fill memory."""
    draws = label_draws(labels, settings)

    def probe(encoder: Weights, head: Head | None) -> Outcome:
        extract = Extractor(encoder, images, world, settings.dataset)

        def features(rows: np.ndarray) -> Examples:
            targets = labels.tiles.targets[rows]
            return Examples(extract(rows), np.arange(len(rows)), targets, extract.widths)

        return probe_groups(features, labels, settings, head, world, draws, encoder is not weights)

    outcome = probe(weights, start)
    for name, rival in rivals.items():
        if rival:
            results = probe(rival, None).results
            brief = {key: value for key, value in results.items() if key not in _DETAILS}
            outcome.results.setdefault("baselines", {})[name] = brief
    return outcome
