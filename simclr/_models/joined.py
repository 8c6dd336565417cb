"""Several encoders as one, with their features side by side."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from simclr._data.preprocessing import Preprocessing
from simclr._errors import UserError

_LUMINANCE = (0.299, 0.587, 0.114)


def side_by_side(features: Sequence[Tensor]) -> Tensor:
    """Each encoder's features get the length 1, so that none outweighs another."""
    return torch.cat([F.normalize(part, dim=1) for part in features], dim=1)


def common_input(members: Sequence[Preprocessing]) -> Preprocessing:
    """Images in [0, 1] from which each member's input can be made without a loss of detail."""
    bands = {member.input_shape[2] for member in members}
    if len(bands) > 1 and bands != {1, 3}:
        raise UserError(
            f"encoders of {' and '.join(map(str, sorted(bands)))} bands cannot be joined. Join "
            "encoders that take the same bands."
        )
    height, width = (
        max(round(each.input_shape[axis] / min(1, each.center_crop)) for each in members)
        for axis in (0, 1)
    )
    count = max(bands)
    plain = Preprocessing((height, width, count), (0.0,) * count, (1.0,) * count)
    return plain.reading_as(members[0])


class JoinedBackbone(nn.Module):
    """Takes the common input. Where there are files, each member decodes them for itself."""

    def __init__(self, backbones: Sequence[nn.Module], members: Sequence[Preprocessing]) -> None:
        super().__init__()
        common = common_input(members)
        self.parts = nn.ModuleList(backbones)
        self.fittings = nn.ModuleList(_Fitting(common, member) for member in members)

    def forward(self, images: Tensor) -> Tensor:
        pairs = zip(self.parts, self.fittings, strict=True)
        return side_by_side([backbone(fitting(images)) for backbone, fitting in pairs])


class _Fitting(nn.Module):
    """From the common input to a member's. It resizes by products, which any runtime has."""

    def __init__(self, common: Preprocessing, own: Preprocessing) -> None:
        super().__init__()
        (*sides, bands), (*own_sides, own_bands) = common.input_shape, own.input_shape
        scale = min(1, own.center_crop) * min(a / b for a, b in zip(sides, own_sides, strict=True))
        mode = "bicubic" if own.interpolation == "bicubic" and not own.stored_size else "bilinear"
        down, across = (
            _resampling(side, round(scale * own_side), own_side, mode)
            for side, own_side in zip(sides, own_sides, strict=True)
        )
        self.down, self.across = (
            nn.Buffer(down, persistent=False),
            nn.Buffer(across.T, persistent=False),
        )
        self.mean = nn.Buffer(torch.tensor(own.mean).view(-1, 1, 1), persistent=False)
        self.std = nn.Buffer(torch.tensor(own.std).view(-1, 1, 1), persistent=False)
        self.luminance = nn.Buffer(torch.tensor(_LUMINANCE).view(-1, 1, 1), persistent=False)
        self._is_grey = own_bands < bands

    def forward(self, images: Tensor) -> Tensor:
        if self._is_grey:
            images = (images * self.luminance).sum(dim=1, keepdim=True)
        return ((self.down @ images @ self.across).clamp(0, 1) - self.mean) / self.std


def _resampling(source: int, kept: int, target: int, mode: str) -> Tensor:
    """[target, source]: the central `kept` pixels, resized."""
    first = (source - kept) // 2
    rows = torch.eye(source)[None, None, first : first + kept]
    return F.interpolate(rows, (target, source), mode=mode, antialias=True)[0, 0]
