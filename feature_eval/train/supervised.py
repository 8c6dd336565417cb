"""The network and the Method for training on labels."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feature_eval.core.head import Head
from feature_eval.core.tasks.task import TargetScale, Task
from simclr.data import History
from simclr.engine import Batch, Measures, Method
from simclr.io.errors import UserError
from simclr.models import SMALL, Adapters, Weights, build_backbone, count_features, state_of
from simclr.randomness import seeded

Loss = Callable[[Tensor, Tensor], Tensor]


def is_small(weights: Weights | None) -> bool:
    return weights is not None and weights.architecture.base_model == SMALL


class BackboneWithHead(nn.Module):
    """A backbone and a linear head, which are trained together.

    Args:
        weights: The encoder to start from.
        outputs: The number of outputs of the head.
        seed: For the weights that are initialised at random.
        from_scratch: Use only the architecture of `weights`.
        rank: If above 0, freeze the backbone and train adapters of this rank.
        cosine_scale: Use a cosine head, whose outputs are this multiple of the cosine similarity
            between the centred features and its weights. `to_head` does not apply to it.
    """

    centre: Tensor  # the mean of the features, which only a cosine head has

    def __init__(
        self,
        weights: Weights,
        outputs: int,
        seed: int,
        *,
        from_scratch: bool = False,
        rank: int = 0,
        cosine_scale: float | None = None,
    ) -> None:
        super().__init__()
        self._cosine_scale, architecture = cosine_scale, weights.architecture
        with seeded(seed):
            self.backbone, width = build_backbone(architecture) if from_scratch else weights.build()
            head, example = nn.Linear(width, outputs), weights.example_for(self.backbone)
            self.adapters = Adapters(self.backbone, rank, example) if rank else None
        self.head = head  # after the adapters, which is the order in stored optimizer states
        count_features(self.backbone, architecture, weights.preprocessing.input_shape)
        if cosine_scale:
            self.register_buffer("centre", torch.zeros(width))
        # The small network's features vary little around a large mean, which slows a linear head.
        self.is_standardised = is_small(weights) and architecture.norm == "batch"
        self.centring = (
            nn.BatchNorm1d(width, affine=False) if self.is_standardised else nn.Identity()
        )

    def forward(self, images: Tensor) -> Tensor:
        features = self.centring(self.backbone(images))
        if not self._cosine_scale:
            return self.head(features)
        directions = self._cosine_scale * F.normalize(features.float() - self.centre)
        return F.linear(directions, F.normalize(self.head.weight), self.head.bias)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.train(mode and self.adapters is None)
        return self

    def omit_backbone_from_checkpoints(self) -> None:
        """Unregisters a frozen backbone as a submodule. `to` no longer moves it either."""
        vars(self)["backbone"] = self._modules.pop("backbone")

    def to_weights(self, start: Weights, history: History) -> Weights:
        """The encoder `start` after training, with any adapters merged into it."""
        adapters, backbone = self.adapters, self.backbone
        state = state_of(backbone) if adapters is None else adapters.merged_into(backbone)
        trained = replace(start, backbone=state, start=None, head={}, head_shape=None)
        return replace(trained, kind=trained.kind.after_training(), history=history)

    def to_head(self, task: Task, scale: TargetScale) -> Head:
        """The linear head, with the standardisation of features and targets folded into it."""
        layer, (mean, deviation) = state_of(self.head), self._standardisation()
        weight = layer["weight"].cpu() / deviation
        return Head(task, weight * scale.unit, scale.undo(layer["bias"].cpu() - weight @ mean))

    @torch.no_grad()
    def load_head(self, head: Head, scale: TargetScale) -> None:
        """The inverse of `to_head`."""
        mean, deviation = (each.double() for each in self._standardisation())
        weight, bias = head.weight.double(), head.bias.double()
        self.head.weight.copy_((weight * deviation / scale.unit).float())
        self.head.bias.copy_(((bias + weight @ mean - scale.shift) / scale.unit).float())

    def set_feature_statistics(self, variance: Tensor, mean: Tensor) -> None:
        statistics = {"running_var": variance, "running_mean": mean}
        self.centring.load_state_dict(self.centring.state_dict() | statistics)

    def _standardisation(self) -> tuple[Tensor, Tensor]:
        if isinstance(self.centring, nn.Identity):
            zeros = torch.zeros(self.head.in_features)
            return zeros, zeros + 1
        statistics = {key: value.cpu() for key, value in state_of(self.centring).items()}
        return statistics["running_mean"], (statistics["running_var"] + self.centring.eps).sqrt()


class Supervised(Method):
    """Trains a network on labels, with the loss of the task unless another is given."""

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
