"""Supervised training, as a method for the step that pretraining uses too."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from feature_eval._tasks import Task, Units
from simclr._engine.method import Measures, Method
from simclr._errors import UserError

Loss = Callable[[Tensor, Tensor], Tensor]


class Supervised(Method):
    def __init__(
        self, network: nn.Module, is_custom: bool, task: Task, units: Units, loss: Loss | None
    ) -> None:
        super().__init__(network, is_custom)
        self.task, self.units = task, units
        self._loss = partial(loss or task.loss)  # as a submodule, it would enter the checkpoints

    def forward(self, inputs: Tensor) -> Tensor:
        outputs, needed = self.network(inputs), self.task.width
        if isinstance(outputs, Tensor) and outputs.ndim == 1 and needed == 1:
            return outputs[:, None]
        if not isinstance(outputs, Tensor) or outputs.shape[1:] != (needed,):
            given = list(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
            raise UserError(
                f"the model gives {given}, and the task needs a tensor [N, {needed}]. Change its "
                "last layer, or the task."
            )
        return outputs

    def loss(self, outputs: Tensor, labels: Tensor, own: slice) -> Tensor:
        return self._loss(self.task.guesses(outputs[own]), labels[own])

    def measure(self, outputs: Tensor, labels: Tensor) -> Measures:
        return {**self.task.measure(outputs, labels, self.units)}
