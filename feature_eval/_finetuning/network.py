"""A backbone with a new linear head."""

from torch import Tensor, nn

from simclr._interface.encoders import SMALL, Weights, build_backbone, count_features, state_of
from simclr._interface.training import seeded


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

    def plain_head(self) -> tuple[Tensor, Tensor]:
        """The weight and bias that give the eval-mode outputs from the backbone's features."""
        head, statistics = state_of(self.head), state_of(self.centring)
        if isinstance(self.centring, nn.Identity):
            return head["weight"], head["bias"]
        weight = head["weight"] / (statistics["running_var"] + self.centring.eps).sqrt()
        return weight, head["bias"] - weight @ statistics["running_mean"]
