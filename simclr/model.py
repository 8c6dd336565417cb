"""The network that SimCLR trains: a backbone and a projection head."""

from itertools import pairwise
from typing import Self

from torch import Tensor, nn

from simclr.io.errors import UserError
from simclr.models.architecture import CUSTOM, SMALL, Architecture, HeadShape
from simclr.models.backbones import build_backbone
from simclr.models.inspection import count_features
from simclr.models.small_resnet import DEFAULT_WIDTH, LAST_FEATURES, SmallResNet

_WIDEST_AUTO_HEAD = 512


class ResNetSimCLR(nn.Module):
    """A backbone and a projection head, which give (representation, projection).

    The options mean what the `model.*` settings do.
    `base_model` may be a module that maps [N, C, H, W] to [N, D]. Without `image_size`, the head
    then takes its size from the first batch.
    """

    def __init__(
        self,
        base_model: str | nn.Module | Architecture = "resnet18",
        out_dim: int = 128,
        *,
        stem: str = "imagenet",
        norm: str = "batch",
        bands: int = 3,
        width: int = DEFAULT_WIDTH,
        extra_layers: int = 0,
        image_size: tuple[int, int] | None = None,
        head_layers: int = 2,
        head_width: int | str = "auto",
        head_norm: bool = True,
        readout: str = "last",
    ) -> None:
        super().__init__()
        if isinstance(base_model, nn.Module):
            self._architecture, self.backbone = Architecture(CUSTOM, bands, norm=norm), base_model
            features = (
                count_features(base_model, self._architecture, image_size) if image_size else 0
            )
        else:
            if isinstance(base_model, str):
                own_width = width if base_model == SMALL else None
                shape = bands, stem, norm, own_width, image_size
                base_model = Architecture(
                    base_model, *shape, readout=readout, extra_layers=extra_layers
                )
            self._architecture = base_model
            self.backbone, features = build_backbone(base_model)
            features = LAST_FEATURES if base_model.base_model == SMALL else features
        if head_width == "features" and not features:
            raise UserError("head_width='features' needs their number. Give image_size too.")
        widest = features or _WIDEST_AUTO_HEAD
        named_widths = {"auto": min(widest, _WIDEST_AUTO_HEAD), "features": widest}
        hidden = named_widths[head_width] if isinstance(head_width, str) else head_width
        self._head_shape = HeadShape(out_dim, head_layers, hidden, head_norm and norm == "batch")
        self.head = _projection_head(features, self._head_shape)
        self._frozen: list[str] = []  # by name, since BatchNorm is replaced for several GPUs

    def train(self, mode: bool = True) -> Self:
        """Sets the mode. Frozen parts stay in eval mode, so they keep their statistics."""
        super().train(mode)
        for name in self._frozen:
            self.backbone.get_submodule(name).training = False
        return self

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        representation = self.backbone(images)  # [N, D]
        small = self._small_backbone()
        last = small.last_features_in(representation) if small else representation
        return representation, self.head(last)

    def _for_head(self, images: Tensor) -> Tensor:
        """The part of the representation that the head takes, without the work on the rest."""
        small = self._small_backbone()
        return small.last_features(images) if small else self.backbone(images)

    def _small_backbone(self) -> SmallResNet | None:
        is_ours = self._architecture.base_model == SMALL
        return self.backbone if is_ours and isinstance(self.backbone, SmallResNet) else None


def _projection_head(features: int, shape: HeadShape) -> nn.Sequential:
    def linear(inputs: int, outputs: int, bias: bool) -> nn.Module:
        return nn.Linear(inputs, outputs, bias) if inputs else nn.LazyLinear(outputs, bias)

    sizes, head = [features] + [shape.width] * (shape.layers - 1), nn.Sequential()
    for inputs, outputs in pairwise(sizes):
        head.append(linear(inputs, outputs, bias=not shape.norm))
        if shape.norm:
            head.append(nn.BatchNorm1d(outputs))
        head.append(nn.ReLU(inplace=True))
    return head.append(linear(sizes[-1], shape.out_dim, bias=True))
