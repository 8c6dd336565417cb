"""Cross-fitting: judges an encoder that was trained on the labels, through stand-ins."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.examples import Examples
from feature_eval.core.tasks.calibration import Calibration
from feature_eval.estimators.estimator import Estimator, MakeEstimator, Model, Params


class CrossFitted(Estimator):
    """Fits another estimator, and validates each image on an encoder that never saw its label."""

    def __init__(
        self, train: Examples, make: MakeEstimator, features: Sequence[Tensor], judges: np.ndarray
    ) -> None:
        """`judges` says, for each place, which of the matrices of `features` is to serve."""
        self._inner, self._judges = make(train), judges
        self._stand_ins = [make(replace(train, features=each)) for each in features]
        super().__init__(train, self._inner.task)
        self.grid = self._inner.grid

    def fit(self, examples: Examples, params: Params) -> Model:
        return self._inner.fit(examples, params)

    def validate(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        judges, parts = self._judges[held_out.places], []
        for judge in np.unique(judges):
            estimator = self._stand_ins[judge]
            pair = fitting, held_out.subset(judges == judge)
            parts.append(
                estimator.validate(*(replace(x, features=estimator.train.features) for x in pair))
            )
        order = np.argsort(np.argsort(judges, kind="stable"))
        return (torch.cat(pieces)[order] for pieces in zip(*parts, strict=True))

    def calibration(self, outputs: Tensor, targets: np.ndarray) -> Calibration:
        return self._inner.calibration(outputs, targets)
