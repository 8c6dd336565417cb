"""Logistic or ridge regression by L-BFGS, along a path from strong to weak weight decay."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.examples import Examples
from feature_eval.core.head import Head
from feature_eval.core.pca import principal_axes
from feature_eval.estimators.estimator import LinearEstimator, Params
from feature_eval.estimators.standardization import Linear, Standardization
from simclr.config.fields import if_auto

_DECAYS = [10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6]
_MOST_PASSES = 300
_ROWS_FOR_AXES = 8192  # the principal axes are estimated from a sample
_KEPT_VALUES = 2**28  # standardised features up to this many stay in memory between passes


class Lbfgs(LinearEstimator):
    """The default solver. Preconditioning by the principal axes saves most of its passes."""

    def prepare(self) -> None:
        decays = sorted(if_auto(self.settings.weight_decays, _DECAYS), reverse=True)
        self.grid = [{"weight_decay": decay} for decay in decays]
        self.patience = 2 if self.settings.weight_decays == "auto" else None
        count = min(len(self.train), max(_ROWS_FOR_AXES, 2 * self.train.width))
        sample = self.train.subset(np.linspace(0, len(self.train) - 1, count).astype(int))
        self._axes, self._variances = principal_axes(self.standard.features(sample))
        self._solved: dict[float, Linear] = {}

    def fit(self, examples: Examples, params: Params) -> Head:
        decay, passes = params["weight_decay"], _Passes(examples, self.standard)
        linear, losses = self._solve(passes, decay, self._solved.get(decay, self.start))
        self.curves = [("fit/loss", step, loss) for step, loss in enumerate(losses, 1)]
        return self.standard.to_head(linear)

    def validate(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        """Warm-starts each weight decay from the solution for the previous one."""
        linear, passes = self.start, _Passes(fitting, self.standard)
        for params in self.grid:
            linear = self._solve(passes, params["weight_decay"], linear)[0]
            self._solved[params["weight_decay"]] = linear
            yield self.standard.outputs(linear, held_out)

    def _solve(self, passes: "_Passes", decay: float, start: Linear) -> tuple[Linear, list[float]]:
        curvature, most = self.task.curvature, if_auto(self.settings.epochs, _MOST_PASSES)
        scale = (curvature * self._variances + max(decay, 1e-7)).rsqrt()[:, None]
        bias_scale = curvature**-0.5
        point = torch.cat(
            [_times(self._axes.T, start.weight) / scale, start.bias[None] / bias_scale]
        )
        losses: list[float] = []

        def linear_at() -> Linear:
            return Linear(_times(self._axes, point[:-1] * scale), point[-1] * bias_scale)

        def objective() -> float:
            linear = linear_at()
            loss, gradient = passes.loss_and_gradient(linear)
            axes_grad = _times(self._axes.T, gradient.weight.add(linear.weight, alpha=decay))
            point.grad = torch.cat([axes_grad * scale, gradient.bias[None] * bias_scale])
            losses.append(loss)
            return loss + decay / 2 * float(linear.weight.square().sum())

        optimizer = torch.optim.LBFGS(
            [point],
            max_iter=most,
            max_eval=most,
            tolerance_change=self.task.tolerance,
            history_size=20,
            line_search_fn="strong_wolfe",
        )
        optimizer.step(objective)
        return linear_at(), losses


def _times(large: Tensor, narrow: Tensor) -> Tensor:
    """`large @ narrow`. With the narrow matrix first, a CPU can be many times as fast."""
    return (narrow.T.contiguous() @ large.T).T


class _Passes:
    """The mean loss over examples, and its gradient, a chunk at a time."""

    def __init__(self, examples: Examples, standard: Standardization) -> None:
        self._examples, self._standard = examples, standard
        fits_in_memory = len(examples) * examples.width <= _KEPT_VALUES
        self._kept = list(self._chunks()) if fits_in_memory else None

    def _chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        for chunk in self._examples.chunks(self._standard.device):
            yield self._standard.features(chunk), self._standard.targets(chunk)

    def loss_and_gradient(self, linear: Linear) -> tuple[float, Linear]:
        weight, losses = linear.weight.T.contiguous(), []
        weight_grad, bias_grad = torch.zeros_like(weight), torch.zeros_like(linear.bias)
        for features, targets in self._kept or self._chunks():
            outputs = torch.addmm(linear.bias[:, None], weight, features.T)  # [C, n]
            loss, residuals = self._standard.task.loss_and_gradient(outputs, targets)
            losses.append(loss)
            weight_grad.addmm_(residuals, features)
            bias_grad += residuals.sum(dim=1)
        count, total = len(self._examples), float(torch.stack(losses).cpu().double().sum())
        return total / count, Linear(weight_grad.T / count, bias_grad / count)
