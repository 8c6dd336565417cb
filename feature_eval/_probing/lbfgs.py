"""Logistic or ridge regression by L-BFGS, along a path from strong decay to weak."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from feature_eval._probing.examples import Examples
from feature_eval._probing.protocol import Choice, Curves, Fitted
from feature_eval._probing.scaling import Linear, Scaling
from feature_eval._shared.heads import Head
from feature_eval._shared.settings import LinearSettings
from feature_eval._tasks import Task
from simclr._config.fields import or_else

_DECAYS = [10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6]
_MOST_PASSES = 300
_ROWS_FOR_AXES = 8192
_KEPT_VALUES = 2**28  # standardised features up to this many stay in memory between passes


class Lbfgs:
    """Searches in coordinates where the loss is nearly round, which takes far fewer passes."""

    def __init__(
        self,
        train: Examples,
        task: Task,
        settings: LinearSettings,
        start: Head | None,
        device: torch.device,
    ) -> None:
        decays = sorted(or_else(settings.weight_decays, _DECAYS), reverse=True)
        self.candidates: list[Choice] = [{"weight_decay": decay} for decay in decays]
        self.patience = 2 if settings.weight_decays == "auto" else None
        self.curves = Curves()
        self._train, self._passes = train, or_else(settings.epochs, _MOST_PASSES)
        self._scaling = Scaling(train, task, device)
        self._first_head, self._start = start, self._scaling.start_from(start)
        self._axes, self._variances = self._principal_axes()
        self._curvature = task.curvature
        self._solved: dict[float, Linear] = {}

    def trials(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        linear, data = self._start, _Passes(fitting, self._scaling)
        for choice in self.candidates:
            linear = self._solve(data, choice["weight_decay"], linear)[0]
            self._solved[choice["weight_decay"]] = linear
            yield self._scaling.outputs_of(linear, held_out)

    def fit(self, choice: Choice, test: Examples) -> Fitted:
        decay, data = choice["weight_decay"], _Passes(self._train, self._scaling)
        linear, losses = self._solve(data, decay, self._solved.get(decay, self._start))
        self.curves = [("fit/loss", step, loss) for step, loss in enumerate(losses, 1)]
        head = self._scaling.to_head(linear, self._first_head)
        return Fitted(test.through(head), head, {})

    def _principal_axes(self) -> tuple[Tensor, Tensor]:
        """With fewer rows than features, the solution lies in the span of the rows."""
        train, device = self._train, self._scaling.device
        count = min(len(train), max(_ROWS_FOR_AXES, 2 * train.width))
        x = self._scaling.features(train.subset(np.linspace(0, len(train) - 1, count).astype(int)))
        is_wide = count < train.width
        variances, axes = torch.linalg.eigh(((x @ x.T if is_wide else x.T @ x) / count).cpu())
        if is_wide:
            kept = variances >= 1e-5 * variances[-1]
            variances = variances[kept]
            axes = torch.nn.functional.normalize(x.T.cpu() @ axes[:, kept], dim=0)
        return axes.to(device), variances.clamp(min=0).to(device)

    def _solve(self, data: "_Passes", decay: float, start: Linear) -> tuple[Linear, list[float]]:
        stretch = (self._curvature * self._variances + max(decay, 1e-7)).rsqrt()[:, None]
        bias_stretch = self._curvature**-0.5
        point = torch.cat([self._axes.T @ start.weight / stretch, start.bias[None] / bias_stretch])
        losses: list[float] = []

        def linear_at() -> Linear:
            return Linear(self._axes @ (point[:-1] * stretch), point[-1] * bias_stretch)

        def objective() -> float:
            linear = linear_at()
            loss, gradient = data.loss_and_gradient(linear)
            to_axes = self._axes.T @ gradient.weight.add(linear.weight, alpha=decay)
            point.grad = torch.cat([to_axes * stretch, gradient.bias[None] * bias_stretch])
            losses.append(loss)
            return loss + decay / 2 * float(linear.weight.square().sum())

        optimizer = torch.optim.LBFGS(
            [point],
            max_iter=self._passes,
            max_eval=self._passes,
            tolerance_change=self._scaling.task.tolerance,
            history_size=20,
            line_search_fn="strong_wolfe",
        )
        optimizer.step(objective)
        return linear_at(), losses


class _Passes:
    """The mean loss over examples, and its gradient, a chunk at a time."""

    def __init__(self, examples: Examples, scaling: Scaling) -> None:
        self._examples, self._scaling = examples, scaling
        self._kept = (
            list(self._chunks()) if len(examples) * examples.width <= _KEPT_VALUES else None
        )

    def _chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        for chunk in self._examples.chunks(self._scaling.device):
            yield self._scaling.features(chunk), self._scaling.targets(chunk)

    def loss_and_gradient(self, linear: Linear) -> tuple[float, Linear]:
        weight, losses = linear.weight.T.contiguous(), []
        to_weight, to_bias = torch.zeros_like(weight), torch.zeros_like(linear.bias)
        for features, targets in self._kept or self._chunks():
            outputs = torch.addmm(linear.bias[:, None], weight, features.T)  # [C, n]
            loss, residuals = self._scaling.task.loss_and_residuals(outputs, targets)
            losses.append(loss)
            to_weight.addmm_(residuals, features)
            to_bias += residuals.sum(dim=1)
        count, total = len(self._examples), float(torch.stack(losses).cpu().double().sum())
        return total / count, Linear(to_weight.T / count, to_bias / count)
