"""Supervised: the Method that trains a network on labels."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from feature_eval._tasks.task import TargetScale, Task
from simclr._engine.method import Measures, Method
from simclr._errors import UserError

Loss = Callable[[Tensor, Tensor], Tensor]


class Supervised(Method):
    """Training on labels, for the Step that pretraining uses too."""

    def __init__(
        self, network: nn.Module, is_custom: bool, task: Task, scale: TargetScale, loss: Loss | None
    ) -> None:
        super().__init__(network, is_custom)
        self.task, self.scale = task, scale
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
        return self._loss(self.task.loss_inputs(outputs[own]), labels[own])

    def measure(self, outputs: Tensor, labels: Tensor) -> Measures:
        return {**self.task.batch_metrics(outputs, labels, self.scale)}
