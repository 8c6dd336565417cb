"""A backbone with a linear head, and Supervised, the Method that trains a network on labels."""

from collections.abc import Callable
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from feature_eval.core.head import Head
from feature_eval.core.tasks.task import TargetScale, Task
from simclr.engine.method import Batch, Measures, Method
from simclr.io.errors import UserError
from simclr.models.adapters import Adapters
from simclr.models.architecture import SMALL
from simclr.models.backbones import build_backbone
from simclr.models.inspection import count_features
from simclr.models.state_dict import State, state_of
from simclr.models.weights import Weights
from simclr.randomness import seeded

Loss = Callable[[Tensor, Tensor], Tensor]


class BackboneWithHead(nn.Module):
    """A backbone and a linear layer, to be trained together."""

    def __init__(
        self, weights: Weights, outputs: int, from_scratch: bool, rank: int, seed: int
    ) -> None:
        """With a `rank`, the backbone is frozen, and adapters are trained in its place."""
        super().__init__()
        architecture = weights.architecture
        with seeded(seed):
            self.backbone, width = build_backbone(architecture) if from_scratch else weights.build()
            self.head = nn.Linear(width, outputs)
            example = weights.example_for(self.backbone)
            self.adapters = Adapters(self.backbone, rank, example) if rank else None
        count_features(self.backbone, architecture, weights.preprocessing.input_shape)
        # The small network's features vary little around a large mean, which slows a plain head.
        is_centred = (architecture.base_model, architecture.norm) == (SMALL, "batch")
        self.centring = nn.BatchNorm1d(width, affine=False) if is_centred else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.centring(self.backbone(images)))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.train(mode and self.adapters is None)
        return self

    def backbone_state(self) -> State:
        """With any adapters merged into it."""
        if self.adapters is None:
            return state_of(self.backbone)
        return self.adapters.merged_into(self.backbone)

    def to_head(self, task: Task, scale: TargetScale) -> Head:
        """The Head that gives the eval-mode outputs from the features, in the targets' units."""
        layer, (mean, deviation) = state_of(self.head), self._standardisation()
        weight = layer["weight"].cpu() / deviation
        return Head(task, weight * scale.unit, scale.undo(layer["bias"].cpu() - weight @ mean))

    @torch.no_grad()
    def load_head(self, head: Head, scale: TargetScale) -> None:
        """The reverse of `to_head`."""
        mean, deviation = (each.double() for each in self._standardisation())
        weight, bias = head.weight.double(), head.bias.double()
        self.head.weight.copy_((weight * deviation / scale.unit).float())
        self.head.bias.copy_(((bias + weight @ mean - scale.shift) / scale.unit).float())

    def centre_on(self, variance: Tensor, mean: Tensor) -> None:
        self.centring.load_state_dict(
            self.centring.state_dict() | {"running_var": variance, "running_mean": mean}
        )

    @property
    def is_centred(self) -> bool:
        return not isinstance(self.centring, nn.Identity)

    def _standardisation(self) -> tuple[Tensor, Tensor]:
        if isinstance(self.centring, nn.Identity):
            zeros = torch.zeros(self.head.in_features)
            return zeros, zeros + 1
        statistics = {key: value.cpu() for key, value in state_of(self.centring).items()}
        return statistics["running_mean"], (statistics["running_var"] + self.centring.eps).sqrt()


class Supervised(Method):
    """Training on labels, for the Step that pretraining uses too."""

    def __init__(
        self, network: nn.Module, task: Task, scale: TargetScale, loss: Loss | None
    ) -> None:
        super().__init__(network)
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

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        return self._loss(self.task.loss_inputs(outputs[batch.own]), batch.labels[batch.own])

    def measure(self, outputs: Tensor, batch: Batch) -> Measures:
        return {**self.task.batch_metrics(outputs, batch.labels, self.scale)}
