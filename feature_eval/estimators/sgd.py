"""SGD with momentum, which trains a head for each learning rate and weight decay at once."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.examples import Examples
from feature_eval.core.head import Head
from feature_eval.estimators.estimator import LinearEstimator, Params
from feature_eval.estimators.standardization import Linear
from simclr.config.fields import if_auto
from simclr.data.image_set import in_batches
from simclr.io.errors import UserError

_DECAYS = [1e-1, 1e-2, 1e-3, 1e-4, 0.0]
_MOMENTUM = 0.9
_EPOCHS, _FEWEST_STEPS = 30, 300  # `epochs=auto` reaches both


class Sgd(LinearEstimator):
    """The estimator of `solver=sgd`."""

    def prepare(self) -> None:
        self.grid = [
            {"learning_rate": rate, "weight_decay": decay}
            for rate in self.settings.learning_rates
            for decay in if_auto(self.settings.weight_decays, _DECAYS)
        ]
        per_epoch = math.ceil(len(self.train) / self.settings.batch_size)
        enough = max(_EPOCHS, math.ceil(_FEWEST_STEPS / per_epoch))
        self._epochs = if_auto(self.settings.epochs, enough)

    def fit(self, examples: Examples, params: Params) -> Head:
        (weight,), (bias,) = self._train_heads(examples, [params])
        if not weight.isfinite().all():
            raise UserError("SGD diverged. Lower learning_rates, or use solver=lbfgs.")
        return self.standard.to_head(Linear(weight.T, bias))

    def validate(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        weights, biases = self._train_heads(fitting, self.grid)
        for weight, bias in zip(weights, biases, strict=True):
            yield self.standard.outputs(Linear(weight.T, bias), held_out)

    def _train_heads(self, examples: Examples, grid: list[Params]) -> tuple[Tensor, Tensor]:
        """Weights [heads, C, D] and biases [heads, C]."""
        standard, size = self.standard, self.settings.batch_size
        rates, decays = (
            torch.tensor([params[key] for params in grid], device=standard.device)[:, None, None]
            for key in ("learning_rate", "weight_decay")
        )
        weights = self.start.weight.T.repeat(len(grid), 1, 1)
        biases = self.start.bias[:, None].repeat(len(grid), 1, 1)
        weight_velocity, bias_velocity = torch.zeros_like(weights), torch.zeros_like(biases)
        generator = np.random.default_rng(self.settings.seed)
        step, steps = 0, self._epochs * math.ceil(len(examples) / size)
        self.curves = []
        for _ in range(self._epochs):
            total = torch.zeros(len(grid), device=standard.device)
            for chosen in in_batches(generator.permutation(len(examples)), size):
                batch = examples.subset(np.sort(chosen))
                features = standard.features(batch)
                outputs = (weights.flatten(0, 1) @ features.T).view(len(grid), -1, len(batch))
                targets = standard.targets(batch)
                loss, residuals = standard.task.loss_and_gradient(outputs + biases, targets)
                residuals /= min(size, len(examples))  # a short last batch takes a short step
                weight_velocity.mul_(_MOMENTUM).add_(residuals @ features).addcmul_(decays, weights)
                bias_velocity.mul_(_MOMENTUM).add_(residuals.sum(dim=2, keepdim=True))
                factor = (1 + math.cos(math.pi * step / steps)) / 2
                weights.addcmul_(rates, weight_velocity, value=-factor)
                biases.addcmul_(rates, bias_velocity, value=-factor)
                step, total = step + 1, total + loss
            self.curves.append(("fit/loss", step, float(total.min()) / len(examples)))
        return weights, biases[:, :, 0]
