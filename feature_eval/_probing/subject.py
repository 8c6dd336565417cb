"""Probes one encoder on one set of images, beside raw pixels and the untrained network."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feature_eval._probing.examples import Examples
from feature_eval._probing.lbfgs import Lbfgs
from feature_eval._probing.protocol import Features, Method, Outcome, evaluate, label_draws
from feature_eval._probing.sgd import Sgd
from feature_eval._probing.voting import Voting
from feature_eval._shared.features import Extractor, cache_key, data_key, outputs_in_order
from feature_eval._shared.heads import Head
from feature_eval._shared.labels import Labels
from feature_eval._shared.opening import untrained
from feature_eval._shared.settings import KnnSettings, LinearSettings, ProbeSettings
from feature_eval._tasks import Task
from simclr._interface.commands import write_json
from simclr._interface.data import CacheEntry, ImageSet, in_batches
from simclr._interface.encoders import Weights, batch_for
from simclr._interface.training import World

_PIXEL_SIDE, _PIXEL_VALUES = 32, 3072
_BASELINE_TRAIN, _BASELINE_TEST = 50_000, 20_000
_DETAILS = ("per_class", "classes", "confusion", "confusion_cells", "n_test_pretrained")
_BESIDE_THE_POINT = {"dataset", "device", "head", "input_sizes"}  # for a baseline's result


def method_for(
    settings: ProbeSettings, task: Task, start: Head | None, device: torch.device
) -> Method:
    if isinstance(settings, KnnSettings):
        return lambda train: Voting(train, task, settings, device)
    assert isinstance(settings, LinearSettings)
    solver = Lbfgs if settings.solver == "lbfgs" else Sgd
    return lambda train: solver(train, task, settings, start, device)


def features_by_row(parts: Sequence[tuple[np.ndarray, Tensor]], labels: Labels) -> Features:
    """`parts` pairs sorted rows with their features."""

    def features(rows: np.ndarray) -> Examples:
        known, values = next(part for part in parts if rows[0] in part[0])
        return Examples(values, np.searchsorted(known, rows), labels.targets[rows])

    return features


def pixel_features(inputs: Tensor) -> Tensor:
    _, bands, height, width = inputs.shape
    shrink = min(1, _PIXEL_SIDE / max(height, width), (_PIXEL_VALUES / inputs[0].numel()) ** 0.5)
    size = max(1, int(height * shrink + 1e-6)), max(1, int(width * shrink + 1e-6))
    return F.adaptive_avg_pool2d(inputs.cpu(), size).flatten(1)


def _read_cached(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):  # absent or damaged, so it is worked out again
        return dict(json.loads(path.read_text()))
    return {}


@dataclass
class Subject:
    """Every process of a job calls these methods, and gets the same results."""

    weights: Weights
    images: ImageSet
    labels: Labels
    world: World

    def probe(self, settings: ProbeSettings, start: Head | None = None) -> Outcome:
        labels, draws = self.labels, label_draws(self.labels, settings)
        extractor = self._extractor(self.weights, settings)
        outcome = self._evaluate(extractor, labels, draws, settings, start)
        if settings.baselines:
            labels = replace(
                labels,
                valid=labels.at_most(labels.valid, _BASELINE_TEST, 0),
                test=labels.at_most(labels.test, _BASELINE_TEST, 0),
            )
            draws = [labels.at_most(rows, _BASELINE_TRAIN, 0) for rows in draws]
            labels.train = np.unique(np.concatenate(draws))
            outcome.results["baselines"] = {
                kind: self._baseline(kind, labels, draws, settings) for kind in ("random", "pixels")
            }
        return outcome

    def _extractor(self, weights: Weights, settings: ProbeSettings) -> Extractor:
        return Extractor(weights, self.images, self.world, settings.dataset)

    def _evaluate(
        self,
        extract: Callable[[np.ndarray], Tensor],
        labels: Labels,
        draws: list[np.ndarray],
        settings: ProbeSettings,
        start: Head | None = None,
    ) -> Outcome:
        splits = [labels.train, labels.test] + [labels.valid] * (not settings.has_budget)
        parts = [(rows, extract(rows)) for rows in splits if len(rows)]
        if start:
            start.check_width(parts[0][1].shape[1])
        method = method_for(settings, labels.task, start, self.world.device)
        features = features_by_row(parts, labels)
        return self.world.lead(lambda: evaluate(method, features, labels, draws, settings))

    def _baseline(
        self, kind: str, labels: Labels, draws: list[np.ndarray], settings: ProbeSettings
    ) -> dict[str, Any]:
        splits = (*draws, labels.valid, labels.test)
        key = cache_key(
            self.weights.architecture if kind == "random" else kind,
            settings.model_dump(exclude=_BESIDE_THE_POINT),
            labels.task,
            labels.groups,
            labels.copies,
            *(data_key(self.images, rows) for rows in splits),
            *(labels.targets[rows] for rows in splits),
        )

        def work_out() -> dict[str, Any]:
            extract: Callable[[np.ndarray], Tensor] = self._pixels
            if kind == "random":
                extract = self._extractor(untrained(self.weights), settings)
            found = self._evaluate(extract, labels, draws, settings).results
            return {key: value for key, value in found.items() if key not in _DETAILS}

        if not settings.dataset.may_cache or self.weights.module is not None:
            return work_out()
        with CacheEntry("baselines", f"{key}.json", settings.dataset.cache_gb) as entry:
            if not (results := self.world.lead(lambda: _read_cached(entry.path))):
                results = work_out()
                self.world.lead(lambda: write_json(entry.path, results))
        return results

    def _pixels(self, rows: np.ndarray) -> Tensor:
        device = self.world.device
        batches = in_batches(rows, batch_for(self.images.preprocessing.input_shape, device))
        parts = outputs_in_order(
            pixel_features, partial(self.images.plain, device=device), batches, self.world
        )
        return torch.cat([*parts] or [torch.empty(0, 0)])
