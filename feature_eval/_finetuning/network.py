"""A backbone with a linear head."""

import torch
from torch import Tensor, nn

from feature_eval._shared.heads import Head
from feature_eval._tasks import Units
from simclr._models.architecture import SMALL
from simclr._models.backbones import build_backbone
from simclr._models.network import count_features
from simclr._models.state_dict import state_of
from simclr._models.weights import Weights
from simclr._randomness import seeded


class Classifier(nn.Module):
    def __init__(self, weights: Weights, outputs: int, from_scratch: bool, seed: int) -> None:
        super().__init__()
        architecture = weights.architecture
        with seeded(seed):
            self.backbone, width = build_backbone(architecture) if from_scratch else weights.build()
            self.head = nn.Linear(width, outputs)
        count_features(self.backbone, architecture, weights.preprocessing.input_shape)
        # The small network's features vary little around a large mean, which slows a plain head.
        is_centred = (architecture.base_model, architecture.norm) == (SMALL, "batch")
        self.centring = nn.BatchNorm1d(width, affine=False) if is_centred else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.centring(self.backbone(images)))

    def plain_head(self, units: Units) -> tuple[Tensor, Tensor]:
        """The weight and bias that give the eval-mode outputs, restored, from the features."""
        head, (mean, deviation) = state_of(self.head), self._standardisation()
        weight = head["weight"] / deviation
        return weight * units.unit, (head["bias"] - weight @ mean) * units.unit + units.shift

    @torch.no_grad()
    def take_head(self, head: Head, units: Units) -> None:
        """The reverse of `plain_head`."""
        mean, deviation = (each.cpu().double() for each in self._standardisation())
        weight, bias = head.weight.cpu().double(), head.bias.cpu().double()
        self.head.weight.copy_(weight * deviation / units.unit)
        self.head.bias.copy_((bias + weight @ mean - units.shift) / units.unit)

    def centre_on(self, variance: Tensor, mean: Tensor) -> None:
        self.centring.load_state_dict(
            self.centring.state_dict() | {"running_var": variance, "running_mean": mean}
        )

    @property
    def is_centred(self) -> bool:
        return not isinstance(self.centring, nn.Identity)

    def _standardisation(self) -> tuple[Tensor, Tensor]:
        if isinstance(self.centring, nn.Identity):
            zeros = torch.zeros(self.head.in_features, device=self.head.weight.device)
            return zeros, zeros + 1
        statistics = state_of(self.centring)
        return statistics["running_mean"], (statistics["running_var"] + self.centring.eps).sqrt()
