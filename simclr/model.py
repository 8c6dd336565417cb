"""The network that SimCLR trains: a backbone and a projection head."""

from itertools import pairwise
from typing import Self

from torch import Tensor, nn

from simclr.io.errors import UserError
from simclr.models.architecture import CUSTOM, SMALL, Architecture, HeadShape, names_weights
from simclr.models.backbones import build_backbone
from simclr.models.inspection import count_features
from simclr.models.small_resnet import DEFAULT_WIDTH, LAST_FEATURES, SmallResNet

_MAX_AUTO_HEAD_WIDTH = 512


class ResNetSimCLR(nn.Module):
    """A backbone and a projection head. Calling it gives `(features, projections)`.

    The options mean what the `model.*` settings do.

    Args:
        base_model: `resnet_small`, the name of a torchvision or timm backbone, or a module of your
            own that maps images `[N, C, H, W]` to features `[N, D]`.
        out_dim: The size of a projection.
        stem: `imagenet` is the stock stem, and `small` keeps the resolution of small images.
        norm: `batch`, `group` or `instance`.
        bands: The number of input channels.
        width: The number of channels in the first layer of `resnet_small`.
        extra_layers: The number of residual layers that are added to `resnet_small`.
        image_size: The input's height and width. Without it, the head of your own backbone takes
            its size from the first batch.
        head_layers: The number of linear layers in the projection head.
        head_width: The size of the head's hidden layers, or `features` for that of the features.
        head_norm: Whether the head has BatchNorm.
        readout: How `resnet_small` pools its layers into features.

    Attributes:
        backbone: The encoder.
        head: The projection head.
        feature_dim: The number of features that `features` gives, and the head takes.

    Example:
        >>> model = simclr.ResNetSimCLR("resnet18", out_dim=128)
        >>> features, projections = model(torch.randn(8, 3, 32, 32))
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
        if names_weights(base_model):
            raise UserError(
                f"{base_model} names published weights, and ResNetSimCLR starts from random ones. "
                "Give it the module simclr.load_encoder(NAME).backbone, or a bare network name."
            )
        if isinstance(base_model, nn.Module):
            self.architecture, self.backbone = Architecture(CUSTOM, bands, norm=norm), base_model
            features = (
                count_features(base_model, self.architecture, image_size) if image_size else 0
            )
        else:
            if isinstance(base_model, str):
                own_width = width if base_model == SMALL else None
                shape = bands, stem, norm, own_width, image_size
                base_model = Architecture(
                    base_model, *shape, readout=readout, extra_layers=extra_layers
                )
            self.architecture = base_model
            self.backbone, features = build_backbone(base_model)
            features = LAST_FEATURES if base_model.base_model == SMALL else features
        if head_width == "features" and not features:
            raise UserError("head_width='features' needs their number. Give image_size too.")
        widest = features or _MAX_AUTO_HEAD_WIDTH
        named_widths = {"auto": min(widest, _MAX_AUTO_HEAD_WIDTH), "features": widest}
        hidden = named_widths[head_width] if isinstance(head_width, str) else head_width
        self.head_shape = HeadShape(out_dim, head_layers, hidden, head_norm and norm == "batch")
        self.feature_dim, self.head = features, projection_head(features, self.head_shape)
        self.frozen_modules: list[str] = []  # names, since SyncBatchNorm replaces some modules

    def train(self, mode: bool = True) -> Self:
        """Sets the mode. Frozen parts stay in eval mode, so they keep their statistics."""
        super().train(mode)
        for name in self.frozen_modules:
            self.backbone.get_submodule(name).training = False
        return self

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the features `[N, D]` and the projections `[N, out_dim]` of images."""
        features = self.backbone(images)
        if isinstance(self.backbone, SmallResNet) and not self.architecture.is_custom:
            return features, self.head(self.backbone.last_features_in(features))
        return features, self.head(features)

    def features(self, images: Tensor) -> Tensor:
        """Gives the features that the head takes. Those of `resnet_small` are its last layer's.

        Args:
            images: Images `[N, C, H, W]`, or views `[N, V, C, H, W]`.

        Returns:
            Features `[N, feature_dim]`, or `[N, V, feature_dim]`.
        """
        if images.ndim == 5:
            return self.features(images.flatten(0, 1)).unflatten(0, images.shape[:2])
        if isinstance(self.backbone, SmallResNet) and not self.architecture.is_custom:
            return self.backbone.last_features(images)
        return self.backbone(images)

    def project(self, images: Tensor) -> Tensor:
        """Gives the projections alone, which is all that the loss needs.

        Args:
            images: Images `[N, C, H, W]`, or views `[N, V, C, H, W]`.

        Returns:
            Projections `[N, out_dim]`, or `[N, V, out_dim]`.
        """
        projections = self.head(self.features(images.flatten(0, -4)))
        return projections.unflatten(0, images.shape[:2]) if images.ndim == 5 else projections


def projection_head(features: int, shape: HeadShape) -> nn.Sequential:
    def linear(inputs: int, outputs: int, bias: bool) -> nn.Module:
        return nn.Linear(inputs, outputs, bias) if inputs else nn.LazyLinear(outputs, bias)

    sizes, head = [features] + [shape.width] * (shape.layers - 1), nn.Sequential()
    for inputs, outputs in pairwise(sizes):
        head.append(linear(inputs, outputs, bias=not shape.norm))
        if shape.norm:
            head.append(nn.BatchNorm1d(outputs))
        head.append(nn.ReLU(inplace=True))
    return head.append(linear(sizes[-1], shape.out_dim, bias=True))
