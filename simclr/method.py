"""SimCLR (Chen et al., 2020): views of one image should agree, and those of others should not.

Shapes: N images, V views of each, and P dimensions in a projection.
"""

from typing import Any

import torch
from torch import Tensor

from simclr.engine.method import Batch, Measures, Method
from simclr.loss import chance_level, nt_xent
from simclr.metrics import contrast_measures


class SimCLR(Method):
    """An encoder f and a projection head g, trained with the NT-Xent loss.

    It is the default method. Subclass it to change a part, such as the views or the loss.

    Args:
        network: The `ResNetSimCLR` that holds f and g.
        settings: The run's settings, of which it reads the section `loss`.

    Example:
        >>> class SmallProjections(simclr.SimCLR):
        ...     def loss(self, z, batch):
        ...         return super().loss(z, batch) + 1e-4 * z.square().mean()
        >>> simclr.pretrain(data="my_images", method=SmallProjections)
    """

    def forward(self, *views: Any) -> Tensor:
        """Gives z = g(f(x)) for each view x, as `[N, V, P]`."""
        return torch.cat([self.network.project(x) for x in views], dim=1)  # x is [N, V, C, H, W]

    def loss(self, z: Tensor, batch: Batch) -> Tensor:
        """NT-Xent: each view must pick out the other views of its image from the whole batch."""
        options = self.settings.loss
        labels = batch.labels if options.positives == "labels" else None  # SupCon (Khosla, 2020)
        return nt_xent(z, options.temperature, options.use_cosine_similarity, batch.own, labels)

    def measure(self, z: Tensor, batch: Batch) -> Measures:
        """Gives the loss at chance, the contrastive accuracy and the mean similarities."""
        cosine = self.settings.loss.use_cosine_similarity
        return {"chance_loss": chance_level(*z.shape[:2]), **contrast_measures(z, cosine)}
