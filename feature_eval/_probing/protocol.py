"""Pick settings on held-out training data, refit, and score the test split once."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import mean, stdev
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from feature_eval._probing.examples import Examples
from feature_eval._probing.paired import Marks
from feature_eval._shared.heads import Head
from feature_eval._shared.labels import Labels
from feature_eval._shared.settings import ProbeSettings
from feature_eval._tasks import Calibration, Task

Choice = dict[str, Any]
Curves = list[tuple[str, int, float]]  # name, step, value
Features = Callable[[np.ndarray], Examples]  # of some rows, all from one split
Parts = list[tuple[np.ndarray, np.ndarray]]  # rows to fit on, and rows to judge on
_FOLDS = 5
_ONE_FOLD_FROM = 5000  # training labels; with fewer, every fold takes a turn


@dataclass
class Fitted:
    outputs: Tensor  # on the test examples
    head: Head | None
    extras: dict[str, Any]


class Solver(Protocol):
    """Made for one set of training examples."""

    candidates: list[Choice]
    patience: int | None  # stop trying after this many worse candidates in a row
    curves: Curves

    def trials(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        """The outputs on `held_out` of each candidate in turn."""

    def fit(self, choice: Choice, test: Examples) -> Fitted: ...


Method = Callable[[Examples], Solver]


class Selection(NamedTuple):
    choice: Choice
    calibration: Calibration
    outputs: Tensor  # calibrated, on the judging rows of each part in turn


@dataclass
class Outcome:
    results: dict[str, Any]
    fitted: Fitted  # of the first draw
    curves: Curves
    marks: Marks
    baselines: dict[str, Marks] = field(default_factory=dict)


def label_draws(labels: Labels, settings: ProbeSettings) -> list[np.ndarray]:
    repeats = settings.repeats if settings.has_budget else 1
    return [labels.draw(settings, (settings.seed, repeat)) for repeat in range(repeats)]


def evaluate(
    method: Method,
    features: Features,
    labels: Labels,
    draws: Sequence[np.ndarray],
    settings: ProbeSettings,
) -> Outcome:
    outcomes = [_evaluate_draw(method, features, labels, rows, settings) for rows in draws]
    first, each = outcomes[0], [outcome.results for outcome in outcomes]
    if len(each) > 1:
        averaged = [key for key, value in first.results.items() if isinstance(value, float)]
        results = dict(first.results)
        for key in averaged:
            values = [results[key] for results in each]
            results |= {key: mean(values), f"{key}_std": stdev(values)}
        marks = np.concatenate([each.marks.values for each in outcomes])
        results |= labels.task.intervals(marks.mean(axis=0), first.marks.groups)
        results["repeats"] = [{key: one[key] for key in (*averaged, "selected")} for one in each]
        first.results, first.marks = results, first.marks._replace(values=marks)
    return first


def _evaluate_draw(
    method: Method, features: Features, labels: Labels, rows: np.ndarray, settings: ProbeSettings
) -> Outcome:
    train, test = features(rows), features(labels.test)
    solver = method(train)
    parts, how = held_out(labels, rows, settings.has_budget, settings.seed)
    choice, calibration = solver.candidates[len(solver.candidates) // 2], Calibration()
    curves = Curves()
    if parts:
        choice, calibration, _ = select(solver, features, parts, labels.task, curves)
    fitted = solver.fit(choice, test)
    fitted.outputs = calibration(fitted.outputs)
    if head := fitted.head:
        fitted_on = np.union1d(head.fitted_on, labels.digests_of(rows))
        fitted.head = replace(head.calibrated(calibration), fitted_on=fitted_on)
    groups = labels.test_groups
    results = labels.score(fitted.outputs) | fitted.extras
    results |= {"n_train": len(rows), **labels.test_counts()}
    results |= {"selected": choice, "selected_on": how if len(solver.candidates) > 1 else "given"}
    marks = Marks(labels.test, labels.task.marks(fitted.outputs, test.targets)[None], groups)
    return Outcome(results, fitted, curves + solver.curves, marks)


def held_out(labels: Labels, rows: np.ndarray, has_budget: bool, seed: int) -> tuple[Parts, str]:
    """A validation split would break a label budget."""
    if len(labels.valid) and not has_budget:
        return [(rows, labels.valid)], "the validation split"
    folds = labels.folds(rows, _FOLDS, seed)
    if np.bincount(labels.task.strata(labels.targets[rows])).max() < 2 or not folds.any():
        return [], "nothing: too few labels to hold any out"
    used = range(1 if len(rows) >= _ONE_FOLD_FROM else folds.max() + 1)
    parts = [(rows[folds != fold], rows[folds == fold]) for fold in used]
    return parts, "cross-validation" if len(parts) > 1 else "held-out training images"


def select(
    solver: Solver, features: Features, parts: Parts, task: Task, curves: Curves
) -> Selection:
    """By the calibrated loss, which is steadier than accuracy and never level."""
    pairs = [(features(fitting), features(judging)) for fitting, judging in parts]
    targets = np.concatenate([judging.targets for _, judging in pairs])
    trials = zip(*(solver.trials(*pair) for pair in pairs), strict=True)
    losses: list[float] = []
    for choice, pieces in zip(solver.candidates, trials, strict=False):
        calibration = task.calibration(outputs := torch.cat(pieces), targets)
        found = task.merit(outputs := calibration(outputs), targets)
        losses.append(found["loss"] if math.isfinite(found["loss"]) else math.inf)
        curves += [(f"selection/held_out_{name}", len(losses), found[name]) for name in found]
        since_best = len(losses) - 1 - np.argmin(losses)
        if not since_best:
            best = Selection(choice, calibration, outputs)
        if solver.patience and since_best >= solver.patience:
            break
    return best
