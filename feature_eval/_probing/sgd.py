"""SGD with momentum on a bank of heads: one for each rate and decay, in one pass."""

import math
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
from simclr._data.image_set import in_batches
from simclr._errors import UserError

_DECAYS = [1e-1, 1e-2, 1e-3, 1e-4, 0.0]
_MOMENTUM = 0.9
_EPOCHS, _FEWEST_STEPS = 30, 300


class Sgd:
    def __init__(
        self,
        train: Examples,
        task: Task,
        settings: LinearSettings,
        start: Head | None,
        device: torch.device,
    ) -> None:
        self.candidates: list[Choice] = [
            {"learning_rate": rate, "weight_decay": decay}
            for rate in settings.learning_rates
            for decay in or_else(settings.weight_decays, _DECAYS)
        ]
        self.patience: int | None = None
        self.curves = Curves()
        self._train, self._settings = train, settings
        self._scaling = Scaling(train, task, device)
        self._first_head, self._start = start, self._scaling.start_from(start)
        per_epoch = math.ceil(len(train) / settings.batch_size)
        self._epochs = or_else(settings.epochs, max(_EPOCHS, math.ceil(_FEWEST_STEPS / per_epoch)))

    def trials(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        weights, biases = self._train_bank(fitting, self.candidates)
        for weight, bias in zip(weights, biases, strict=True):
            yield self._scaling.outputs_of(Linear(weight.T, bias), held_out)

    def fit(self, choice: Choice, test: Examples) -> Fitted:
        (weight,), (bias,) = self._train_bank(self._train, [choice])
        if not weight.isfinite().all():
            raise UserError("SGD diverged. Lower learning_rates, or use solver=lbfgs.")
        head = self._scaling.to_head(Linear(weight.T, bias), self._first_head)
        return Fitted(test.through(head), head, {})

    def _train_bank(self, examples: Examples, choices: list[Choice]) -> tuple[Tensor, Tensor]:
        """Weights [heads, C, D] and biases [heads, C]."""
        scaling, size = self._scaling, self._settings.batch_size
        rates, decays = (
            torch.tensor([choice[key] for choice in choices], device=scaling.device)[:, None, None]
            for key in ("learning_rate", "weight_decay")
        )
        weights = self._start.weight.T.repeat(len(choices), 1, 1)
        biases = self._start.bias[:, None].repeat(len(choices), 1, 1)
        weight_speed, bias_speed = torch.zeros_like(weights), torch.zeros_like(biases)
        generator = np.random.default_rng(self._settings.seed)
        step, steps = 0, self._epochs * math.ceil(len(examples) / size)
        self.curves = []
        for _ in range(self._epochs):
            total = torch.zeros(len(choices), device=scaling.device)
            for chosen in in_batches(generator.permutation(len(examples)), size):
                batch = examples.subset(np.sort(chosen))
                features = scaling.features(batch)
                outputs = (weights.flatten(0, 1) @ features.T).view(len(choices), -1, len(batch))
                targets = scaling.targets(batch)
                loss, residuals = scaling.task.loss_and_residuals(outputs + biases, targets)
                residuals /= min(size, len(examples))  # a short last batch takes a short step
                weight_speed.mul_(_MOMENTUM).add_(residuals @ features).addcmul_(decays, weights)
                bias_speed.mul_(_MOMENTUM).add_(residuals.sum(dim=2, keepdim=True))
                factor = (1 + math.cos(math.pi * step / steps)) / 2
                weights.addcmul_(rates, weight_speed, value=-factor)
                biases.addcmul_(rates, bias_speed, value=-factor)
                step, total = step + 1, total + loss
            self.curves.append(("fit/loss", step, float(total.min()) / len(examples)))
        return weights, biases[:, :, 0]
