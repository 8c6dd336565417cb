"""The network that SimCLR trains: a backbone and a projection head."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor, nn

from simclr._errors import UserError, first_line
from simclr._models.architecture import SMALL, Architecture, HeadShape
from simclr._models.backbones import build_backbone
from simclr._models.small import DEFAULT_WIDTH

_WIDEST_AUTO_HEAD = 512


class ResNetSimCLR(nn.Module):
    """Gives (representation, projection). The options mean what the `model.*` settings do."""

    def __init__(
        self,
        base_model: str = "resnet18",
        out_dim: int = 128,
        *,
        stem: str = "imagenet",
        norm: str = "batch",
        bands: int = 3,
        width: int = DEFAULT_WIDTH,
        image_size: tuple[int, int] | None = None,
        head_layers: int = 2,
        head_width: int | str = "auto",
        head_norm: bool = True,
    ) -> None:
        super().__init__()
        own_width = width if base_model == SMALL else None
        self._architecture = Architecture(base_model, bands, stem, norm, own_width, image_size)
        self.backbone, features = build_backbone(self._architecture)
        named_widths = {"auto": min(features, _WIDEST_AUTO_HEAD), "features": features}
        hidden = named_widths[head_width] if isinstance(head_width, str) else head_width
        self._head_shape = HeadShape(out_dim, head_layers, hidden, head_norm and norm == "batch")
        self.head = _projection_head(features, self._head_shape)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        representation = self.backbone(images)  # [N, D]
        return representation, self.head(representation)


def _projection_head(features: int, shape: HeadShape) -> nn.Sequential:
    sizes, head = [features] + [shape.width] * (shape.layers - 1), nn.Sequential()
    for inputs, outputs in pairwise(sizes):
        head.append(nn.Linear(inputs, outputs, bias=not shape.norm))
        if shape.norm:
            head.append(nn.BatchNorm1d(outputs))
        head.append(nn.ReLU(inplace=True))
    return head.append(nn.Linear(sizes[-1], shape.out_dim))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Networks built inside get the same weights each time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def check_input(backbone: nn.Module, architecture: Architecture, size: tuple[int, ...]) -> None:
    """Refuses a size that the backbone, still on the CPU, cannot take."""
    was_training = backbone.training
    try:
        with torch.no_grad():
            backbone.eval()(torch.zeros(1, architecture.bands, size[0], size[1]))
    except (RuntimeError, ValueError, AssertionError) as error:
        raise UserError(
            f"{architecture} cannot take images of {size[0]} x {size[1]} ({first_line(error)}). "
            "Change dataset.input_shape or augment.view_scale, or try model.stem=small."
        ) from error
    backbone.train(was_training)
