"""Linear discriminant analysis with shrinkage. It suits few labels and wide features."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feature_eval.core.examples import Examples
from feature_eval.core.head import Head
from feature_eval.core.tasks.calibration import Calibration, prior_scaling
from feature_eval.estimators.estimator import LinearEstimator, Params
from feature_eval.estimators.standardization import Linear, Standardization
from simclr.config.fields import if_auto
from simclr.io.errors import UserError

_SHRINKAGES = [1.0, 0.3, 0.1, 0.03]  # relative to the mean squared norm of the features
_MARGIN = 4.0  # the logit by which a class wins at its own mean, before calibration


class Lda(LinearEstimator):
    """Models each class as a Gaussian with a shared covariance. Calibration adds the priors."""

    def standardization(self, device: torch.device) -> Standardization:
        return Standardization(self.train, self.task, device, softness=1.0)

    def prepare(self) -> None:
        if self.task.name != "classification":
            raise UserError(f"solver=lda is for classes, and task is {self.task.name}. Drop it.")
        shrinkages = sorted(if_auto(self.settings.weight_decays, _SHRINKAGES), reverse=True)
        self.grid = [{"weight_decay": shrinkage} for shrinkage in shrinkages]

    def fit(self, examples: Examples, params: Params) -> Head:
        return self.standard.to_head(next(self._solutions(examples, [params])))

    def validate(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        # All at once, so that only one fold's scatter matrix is in memory at a time.
        solutions = list(self._solutions(fitting, self.grid))
        return (self.standard.outputs(linear, held_out) for linear in solutions)

    def calibration(self, outputs: Tensor, targets: np.ndarray) -> Calibration:
        counts = np.bincount(self.train.targets, minlength=self.task.width)
        return prior_scaling(outputs, targets, counts)

    def _solutions(self, examples: Examples, grid: list[Params]) -> Iterator[Linear]:
        means, is_wide = self._means(examples), len(examples) < examples.width
        residuals = (
            self.standard.features(chunk) - means[self.standard.targets(chunk)]
            for chunk in examples.chunks(self.standard.device)
        )
        if is_wide:  # Woodbury's identity then needs only the Gram matrix
            rows = torch.cat(list(residuals))
            products, wanted = rows @ rows.T, rows @ means.T
        else:
            products, wanted = means.new_zeros(examples.width, examples.width), means.T
            for chunk in residuals:
                products.addmm_(chunk.T, chunk)
        total = float(products.trace()) / len(examples) + float(means.square().sum(dim=1).mean())
        for params in grid:
            scatter = products.cpu().double()
            scatter.diagonal().add_(max(params["weight_decay"], 1e-3) * total or 1.0)
            weight = wanted.cpu().double().cholesky_solve(torch.linalg.cholesky(scatter))
            weight = weight.float().to(means.device)
            yield _at_usual_margin(means.T - rows.T @ weight if is_wide else weight, means)

    def _means(self, examples: Examples) -> Tensor:
        sums = torch.zeros(self.task.width, examples.width, device=self.standard.device)
        for chunk in examples.chunks(self.standard.device):
            sums.index_add_(0, self.standard.targets(chunk), self.standard.features(chunk))
        counts = np.bincount(examples.targets, minlength=len(sums)).clip(min=1)
        return sums / torch.from_numpy(counts).to(sums)[:, None]


def _at_usual_margin(weight: Tensor, means: Tensor) -> Linear:
    """Scales the discriminant, so that one calibration holds for any number of labels."""
    scores = means @ weight
    bias = -scores.diagonal() / 2
    margin = F.relu(-bias - (scores + bias).mean(dim=1)).mean().clamp(min=1e-20)
    return Linear(weight * (_MARGIN / margin), bias * (_MARGIN / margin))
