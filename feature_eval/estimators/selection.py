"""Model selection: selects an estimator's hyperparameters, then fits and calibrates it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.eval_data import EvalData, Folds
from feature_eval.core.head import Examples, Head
from feature_eval.core.settings import KnnSettings, LinearSettings, ProbeSettings
from feature_eval.core.tasks.calibration import Calibration
from feature_eval.estimators.estimator import Curves, Estimator, MakeEstimator, Model, Params
from feature_eval.estimators.neighbours import Graph, Knn, LabelPropagation
from feature_eval.estimators.solvers import SOLVERS, Attention, Lbfgs
from simclr.features import FeatureStore

_FEWEST_GPU_VALUES = 2**21  # with fewer feature values, kernel launches make a GPU slower


@dataclass(frozen=True)
class Fitted:
    """A calibrated model, and how its hyperparameters were selected."""

    model: Model
    params: Params
    calibration: Calibration
    grid: list[Params]
    selected_on: str
    held_out_outputs: Tensor | None  # calibrated, on the folds' held-out rows in turn
    curves: Curves

    @property
    def head(self) -> Head:
        assert isinstance(self.model, Head)
        return self.model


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


def choose_estimator(
    settings: ProbeSettings,
    features: FeatureStore,
    data: EvalData,
    device: torch.device,
    initial_head: Head | None = None,
) -> MakeEstimator:
    """The estimator that the settings ask for."""
    task = data.task
    rows = np.union1d(data.train, data.unlabeled) if settings.spreads else data.train
    if len(data.image_rows(rows)) * sum(features.widths) < _FEWEST_GPU_VALUES:
        device = torch.device("cpu")
    if isinstance(settings, KnnSettings):
        return lambda train: Knn(train, task, settings.k, settings.temperature, device)
    assert isinstance(settings, LinearSettings)
    first = initial_head.as_start_for(task, sum(features.widths)) if initial_head else None

    def solver(train: Examples) -> Estimator:
        return SOLVERS[settings.solver](train, task, settings, first, device)

    if settings.by_group:
        attention = partial(Attention, task=task, settings=settings, start=first, device=device)
        poolings: dict[str, MakeEstimator] = {"mean": solver, "attention": attention}
        if settings.pooling != "auto":
            poolings = {settings.pooling: poolings[settings.pooling]}
        return partial(Pooling, poolings=poolings)
    if settings.spreads:
        graph = Graph(data.examples(features, rows), task, device)
        plain = partial(Lbfgs, task=task, settings=LinearSettings(), start=None, device=device)
        return partial(LabelPropagation, graph=graph, make=solver, make_plain=plain)
    return solver


def select_and_fit(
    make_estimator: MakeEstimator, features: FeatureStore, data: EvalData, folds: Folds
) -> Fitted:
    """Selects hyperparameters and a calibration on held-out labels, then fits on all labels."""
    train = data.examples(features, data.train)
    estimator, curves = make_estimator(train), Curves()
    params, calibration, outputs = estimator.grid[len(estimator.grid) // 2], Calibration(), None

    def examples(rows: np.ndarray) -> Examples:
        if rows[0] in data.train:
            return train.subset(np.searchsorted(data.train, rows))
        return data.examples(features, rows)

    if folds.pairs:
        pairs = [(examples(fitting), examples(held_out)) for fitting, held_out in folds.pairs]
        params, calibration, outputs = _select(estimator, pairs, each_once(folds), curves)
    model = estimator.fit(train, params).calibrated(calibration)
    if isinstance(model, Head):
        model = replace(model, history=data.history_of(data.train))
    selected_on = folds.description if len(estimator.grid) > 1 else "given"
    curves += estimator.curves
    return Fitted(model, params, calibration, estimator.grid, selected_on, outputs, curves)


def each_once(folds: Folds) -> np.ndarray:
    """Each image's first place among the held-out rows. A repeat would inflate the confidence."""
    return np.sort(np.unique(folds.held_out, return_index=True)[1])


def _select(
    estimator: Estimator, pairs: list[tuple[Examples, Examples]], once: np.ndarray, curves: Curves
) -> tuple[Params, Calibration, Tensor]:
    """Selects by the calibrated loss, which is less noisy than accuracy and rarely ties."""
    task, targets = estimator.task, np.concatenate([held_out.targets for _, held_out in pairs])
    by_params = zip(*(estimator.validate(*pair) for pair in pairs), strict=True)
    losses: list[float] = []
    for params, pieces in zip(estimator.grid, by_params, strict=False):
        calibration = estimator.calibration(outputs := torch.cat(pieces), targets)
        found = task.selection_metrics(calibration(outputs), targets)
        losses.append(found["loss"] if math.isfinite(found["loss"]) else math.inf)
        curves += [(f"selection/held_out_{name}", len(losses), found[name]) for name in found]
        since_best = len(losses) - 1 - np.argmin(losses)
        if not since_best:
            best = params, calibration, outputs
        if estimator.patience and since_best >= estimator.patience:
            break
    params, calibration, outputs = best
    if len(once) < len(targets):  # repeats make the selection less noisy, but are no more evidence
        calibration = estimator.calibration(outputs[once], targets[once])
    return params, calibration, calibration(outputs)
