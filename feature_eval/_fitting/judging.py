"""Cross-validates a head for each candidate, and weighs those that it cannot tell apart."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from feature_eval._probing.protocol import Choice, Features, Method, held_out, select
from feature_eval._shared.heads import Head
from feature_eval._shared.labels import Labels
from simclr._errors import UserError

_REPEATS, _REPEATED_UP_TO = 3, 500  # labels
_LEAST_WEIGHT = 0.2  # beside the best's. A smaller one is not worth a further encoder's time


@dataclass(frozen=True)
class Trial:
    head: Head  # fitted on all the labels, and calibrated
    choice: Choice
    outputs: Tensor  # on the judge's rows, each from a head that was fitted without it


class Judge:
    """Every candidate meets the same folds. It sees training and validation labels only."""

    def __init__(self, labels: Labels, seed: int) -> None:
        self._labels, self._task, self._parts = labels, labels.task, []
        is_repeated = len(labels.train) <= _REPEATED_UP_TO and not len(labels.valid)
        for repeat in range(_REPEATS if is_repeated else 1):
            parts, self.how = held_out(labels, labels.train, False, seed + repeat)
            self._parts += parts
        if not self._parts:
            raise UserError(
                "fit must hold some labels out to compare models, and outside the test split no "
                "class has two, or all lie in one group. Label more images, or use "
                "feature_eval.linear with one encoder."
            )
        self._rows = np.concatenate([judging for _, judging in self._parts])
        self.targets = labels.targets[self._rows]

    def tried(self, method: Method, features: Features) -> Trial:
        train = features(self._labels.train)
        solver = method(train)
        choice, calibration, outputs = select(solver, features, self._parts, self._task, [])
        head = solver.fit(choice, train.subset(slice(1))).head
        assert head
        return Trial(head.calibrated(calibration), choice, outputs)

    def loss(self, outputs: Tensor) -> float:
        return self._task.merit(outputs, self.targets)["loss"]

    def headline(self, outputs: Tensor) -> float:
        return float(self._task.marks(outputs, self.targets).mean())

    def weights(self, trials: Sequence[Trial]) -> np.ndarray:
        """The noise of a loss falls with the root of the judging images or groups."""
        groups = self._labels.groups
        units = len(np.unique(self._rows if groups is None else groups[self._rows]))
        losses = np.array([self.loss(trial.outputs) for trial in trials]) + np.finfo(float).tiny
        weights = (losses.min() / losses) ** np.sqrt(units)
        weights[weights < _LEAST_WEIGHT] = 0
        return np.asarray(weights / weights.sum())
