"""The network that SimCLR trains: a backbone and a projection head."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, pairwise
from typing import Self

import torch
from torch import Tensor, nn

from simclr._errors import UserError, first_line
from simclr._models.architecture import CUSTOM, SMALL, TORCHVISION, Architecture, HeadShape
from simclr._models.backbones import build_backbone
from simclr._models.small_resnet import DEFAULT_WIDTH, LAST_FEATURES, SmallResNet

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


def count_features(backbone: nn.Module, architecture: Architecture, size: tuple[int, ...]) -> int:
    """Counts a backbone's features by running it once.

    Refuses a size that the backbone cannot take, and a backbone that gives no [N, D].
    """
    images = torch.zeros(2, architecture.bands, size[0], size[1], device=device_of(backbone))
    try:
        with torch.no_grad(), in_eval_mode(backbone):
            features = backbone(images)
    except (RuntimeError, ValueError, AssertionError) as error:
        remedy = ", or try model.stem=small" * (architecture.base_model in (SMALL, *TORCHVISION))
        raise UserError(
            f"{architecture} cannot take images of {size[0]} x {size[1]} x {architecture.bands} "
            f"({first_line(error)}). Change dataset.input_shape or augment.view_scale{remedy}."
        ) from error
    if not isinstance(features, Tensor) or features.shape[:-1] != (len(images),):
        given = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise UserError(
            f"{architecture} gives {given} for {len(images)} images, but must give a tensor "
            "[N, D]. End it with a pooling and nn.Flatten()."
        )
    return features.shape[1]


def example_for(backbone: nn.Module, bands: int, size: tuple[int, ...]) -> Tensor:
    """Two images of noise, which leave the global generator as it was."""
    noise = torch.randn(2, bands, size[0], size[1], generator=torch.Generator().manual_seed(0))
    return noise.to(device_of(backbone))


def device_of(module: nn.Module) -> torch.device:
    tensors = chain(module.parameters(), module.buffers())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


@contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Puts a module in eval mode for a while. One that is in it already is not touched."""
    modes = {part: part.training for part in module.modules()}
    if not any(modes.values()):
        yield
        return
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode
