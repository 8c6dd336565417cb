"""Probes one encoder on one set of images, beside raw pixels and the untrained network."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feature_eval._probing.examples import Examples
from feature_eval._probing.lbfgs import Lbfgs
from feature_eval._probing.paired import Marks
from feature_eval._probing.protocol import Features, Method, Outcome, evaluate, label_draws
from feature_eval._probing.sgd import Sgd
from feature_eval._probing.spreading import Graph, Spreading
from feature_eval._probing.voting import Voting
from feature_eval._shared.fairness import with_near_copies
from feature_eval._shared.features import Extractor, cache_key, data_key, outputs_in_order
from feature_eval._shared.heads import Head
from feature_eval._shared.labels import Labels
from feature_eval._shared.opening import starting_weights, untrained
from feature_eval._shared.settings import KnnSettings, LinearSettings, ProbeSettings
from feature_eval._tasks import Task
from simclr._data.cache import CacheEntry
from simclr._data.image_set import ImageSet, in_batches, sample
from simclr._engine.distributed import World
from simclr._errors import UserError
from simclr._files import write_json
from simclr._models.encoder import batch_for
from simclr._models.weights import Weights

_PIXEL_SIDE, _PIXEL_VALUES = 32, 3072
_MOST_IMAGES, _MOST_IMAGES_IF_COSTLY = (50_000, 20_000), (1000, 500)  # to train and test a baseline
_PROTOCOL = 2  # raise it whenever the same features give other results
DETAILS = {"per_class", "classes", "confusion", "confusion_cells"}
DETAILS |= {"n_test_pretrained", "n_test_near_copies"}
_BESIDE_THE_POINT = {"dataset", "device", "head", "input_sizes", "precision"}  # for a baseline
Rivals = Mapping[str, Weights | None]  # by their names among the baselines; None is raw pixels


def method_for(
    settings: ProbeSettings, task: Task, start: Head | None, device: torch.device
) -> Method:
    if isinstance(settings, KnnSettings):
        return lambda train: Voting(train, task, settings, device)
    assert isinstance(settings, LinearSettings)
    solver = Lbfgs if settings.solver == "lbfgs" else Sgd
    return lambda train: solver(train, task, settings, start, device)


def probe_features(
    settings: ProbeSettings,
    features: Features,
    labels: Labels,
    draws: Sequence[np.ndarray],
    start: Head | None,
    device: torch.device,
) -> Outcome:
    method = method_for(settings, labels.task, start, device)
    if _is_spread(settings):
        if not (len(labels.spare) or settings.has_budget):
            raise UserError(
                "unlabeled=spread has no images to spread to, since every training image has a "
                "label. Give more as dataset.unlabeled, or drop the setting."
            )
        graph = Graph(features(np.union1d(labels.train, labels.spare)), labels.task, device)
        method = partial(Spreading, graph=graph, method=method)
    return evaluate(method, features, labels, draws, settings)


def _is_spread(settings: ProbeSettings) -> bool:
    return isinstance(settings, LinearSettings) and settings.unlabeled == "spread"


class _Extracted(NamedTuple):
    weights: Weights | None
    rows: np.ndarray  # sorted
    values: Tensor
    widths: tuple[int, ...]


def _by_row(parts: Sequence[_Extracted], labels: Labels) -> Features:
    def features(rows: np.ndarray) -> Examples:
        _, known, values, widths = next(part for part in parts if rows[0] in part.rows)
        return Examples(values, np.searchsorted(known, rows), labels.targets[rows], widths)

    return features


def pixel_features(inputs: Tensor) -> Tensor:
    _, bands, height, width = inputs.shape
    shrink = min(1, _PIXEL_SIDE / max(height, width), (_PIXEL_VALUES / inputs[0].numel()) ** 0.5)
    size = max(1, int(height * shrink + 1e-6)), max(1, int(width * shrink + 1e-6))
    return F.adaptive_avg_pool2d(inputs.cpu(), size).flatten(1)


def rivals_of(weights: Weights, is_start_enough: bool = False) -> Rivals:
    first = starting_weights(weights)
    twin = {} if first and is_start_enough else {"random": untrained(weights)}
    return {**({"start": first} if first else {}), **twin, "pixels": None}


def _bounded(
    labels: Labels, draws: list[np.ndarray], most_train: int, most_test: int
) -> tuple[Labels, list[np.ndarray]]:
    draws = [labels.at_most(rows, most_train, 0) for rows in draws]
    valid, test = (labels.at_most(rows, most_test, 0) for rows in (labels.valid, labels.test))
    labels = labels.keeping(np.unique(np.concatenate(draws)))
    return replace(labels, valid=valid, test=test, spare=sample(labels.spare, most_train)), draws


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
    _extracted: list[_Extracted] = field(default_factory=list)

    def probe(self, settings: ProbeSettings, rivals: Rivals, start: Head | None = None) -> Outcome:
        if self.labels.near_copies is None:
            self._count_near_copies(settings)
        draws = label_draws(self.labels, settings)
        outcome = self._evaluate(self.weights, self.labels, draws, settings, start)
        for name, rival in rivals.items():
            labels, fewer = _bounded(self.labels, draws, *self._most_images(name))
            results = self._baseline(rival, labels, fewer, settings)
            marks = np.array(results.pop("marks"))
            outcome.baselines[name] = Marks(labels.test, marks, labels.test_groups)
            outcome.results.setdefault("baselines", {})[name] = results
        return outcome

    def _count_near_copies(self, settings: ProbeSettings) -> None:
        labels, splits = self.labels, (self.labels.train, self.labels.test)
        features = _by_row(
            [self._features(self.weights, rows, settings) for rows in splits], labels
        )
        count = self.world.lead(
            lambda: with_near_copies(labels, *map(features, splits)).near_copies
        )
        self.labels = replace(labels, near_copies=count)

    def _most_images(self, rival: str) -> tuple[int, int]:
        """The untrained twin of a public encoder costs as much as that, and says little."""
        is_large = any(each.preprocessing.resize_like for each in self.weights.members())
        is_costly = rival == "random" and is_large and self.world.device.type == "cpu"
        return _MOST_IMAGES_IF_COSTLY if is_costly else _MOST_IMAGES

    def _evaluate(
        self,
        weights: Weights | None,
        labels: Labels,
        draws: list[np.ndarray],
        settings: ProbeSettings,
        start: Head | None = None,
    ) -> Outcome:
        known = np.union1d(labels.train, labels.spare) if _is_spread(settings) else labels.train
        splits = [known, labels.test] + [labels.valid] * (not settings.has_budget)
        parts = [self._features(weights, rows, settings) for rows in splits if len(rows)]
        if start:
            start.check_width(parts[0].values.shape[1])
        features, device = _by_row(parts, labels), self.world.device
        return self.world.lead(
            lambda: probe_features(settings, features, labels, draws, start, device)
        )

    def _features(
        self, weights: Weights | None, rows: np.ndarray, settings: ProbeSettings
    ) -> _Extracted:
        """Of these rows, or of more, if an earlier probe took them."""
        for found in self._extracted:
            if found.weights is weights and np.isin(rows, found.rows).all():
                return found
        if weights:
            extract = Extractor(weights, self.images, self.world, settings.dataset)
            self._extracted.append(_Extracted(weights, rows, extract(rows), extract.widths))
        else:
            self._extracted.append(_Extracted(None, rows, self._pixels(rows), ()))
        return self._extracted[-1]

    def _baseline(
        self,
        rival: Weights | None,
        labels: Labels,
        draws: list[np.ndarray],
        settings: ProbeSettings,
    ) -> dict[str, Any]:
        def work_out() -> dict[str, Any]:
            found = self._evaluate(rival, labels, draws, settings)
            results = {key: value for key, value in found.results.items() if key not in DETAILS}
            return results | {"marks": found.marks.values.tolist()}

        if not settings.dataset.may_cache or (rival and rival.is_custom):
            return work_out()
        splits = (*draws, labels.valid, labels.test, *[labels.spare] * _is_spread(settings))
        key = cache_key(
            _PROTOCOL,
            rival and rival.digest(),
            settings.model_dump(exclude=_BESIDE_THE_POINT),
            self.world.frozen_precision,
            labels.task,
            labels.groups,
            labels.copies,
            *(data_key(self.images, rows) for rows in splits),
            *(labels.targets[rows] for rows in splits),
        )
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
