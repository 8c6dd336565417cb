"""SimCLR (Chen et al., 2020): views of one image should agree, and those of others should not.

N images, V views of each, D features, and P dimensions in a projection.
"""

from collections.abc import Callable
from itertools import combinations

import torch
from torch import Tensor

from simclr.config.schema import LossSettings
from simclr.engine.method import Measures, Method
from simclr.loss import chance_level, nt_xent
from simclr.metrics import contrast_measures
from simclr.model import ResNetSimCLR

PairLoss = Callable[[Tensor, Tensor], Tensor]


class SimCLR(Method):
    """An encoder f and a projection head g, trained with NT-Xent."""

    network: ResNetSimCLR

    def __init__(
        self, network: ResNetSimCLR, views: int, settings: LossSettings, pair_loss: PairLoss | None
    ) -> None:
        """`pair_loss` is the user's own, in the place of NT-Xent."""
        super().__init__(network, is_custom=network._architecture.is_custom)
        self.views, self.settings, self.pair_loss = views, settings, pair_loss
        self.uses_labels = settings.positives == "labels"  # SupCon (Khosla et al., 2020)

    def forward(self, x: Tensor) -> Tensor:
        """Projects views [N * V, C, H, W], those of an image next to each other."""
        z = self.network.head(self.features(x))  # z = g(h) is [N * V, P]
        return z.unflatten(0, (-1, self.views))  # [N, V, P]

    def features(self, x: Tensor) -> Tensor:
        """h = f(x), without the projection head."""
        return self.network._for_head(x)  # [N, D]

    def loss(self, z: Tensor, labels: Tensor, own: slice) -> Tensor:
        if self.pair_loss is not None:  # it cannot take a share, so each process takes them all
            pairs = combinations(z.unbind(dim=1), 2)  # of [N, P]
            return torch.stack([self.pair_loss(z_a, z_b) for z_a, z_b in pairs]).mean()
        temperature, cosine = self.settings.temperature, self.settings.use_cosine_similarity
        return nt_xent(z, temperature, cosine, own, labels if self.uses_labels else None)

    def measure(self, z: Tensor, labels: Tensor) -> Measures:
        chance = {"chance_loss": chance_level(len(z), self.views)} if self.pair_loss is None else {}
        return {**chance, **contrast_measures(z, self.settings.use_cosine_similarity)}
