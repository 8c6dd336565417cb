"""Cross-fitting: validates an encoder that was trained on the labels, through its fold models."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.examples import Examples
from feature_eval.estimators.estimator import MakeEstimator, Model, Params, Wrapper


class CrossFitted(Wrapper):
    """Validates each image with the features of a fold model that never saw its label."""

    def __init__(
        self, train: Examples, make: MakeEstimator, features: Sequence[Tensor], judges: np.ndarray
    ) -> None:
        """`features` has a matrix for each fold model, and `judges` indexes it for each example."""
        super().__init__(train, make(train))
        self._judges = judges
        self._by_fold_model = [make(replace(train, features=each)) for each in features]

    def fit(self, examples: Examples, params: Params) -> Model:
        return self.inner.fit(examples, params)

    def validate(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        judges, parts = self._judges[held_out.places], []
        for judge in np.unique(judges):
            estimator = self._by_fold_model[judge]
            pair = fitting, held_out.subset(judges == judge)
            parts.append(
                estimator.validate(*(replace(x, features=estimator.train.features) for x in pair))
            )
        order = np.argsort(np.argsort(judges, kind="stable"))
        return (torch.cat(pieces)[order] for pieces in zip(*parts, strict=True))
