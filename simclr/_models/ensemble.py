"""Several encoders as one, with their features side by side."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from simclr._data.preprocessing import Preprocessing
from simclr._errors import UserError

_SCALES = ("uint16_range", "float_range")
_LUMINANCE = (0.299, 0.587, 0.114)


def side_by_side(features: Sequence[Tensor]) -> Tensor:
    """Each encoder's features get the length 1, so that none outweighs another."""
    return torch.cat([F.normalize(part, dim=1) for part in features], dim=1)


def check_bands(members: Sequence[Preprocessing]) -> None:
    """One image must serve them all."""
    whole = {each.input_shape[2] for each in members if not each.bands}
    highest = max(max(each.bands or [0]) for each in members)
    if (len(whole) > 1 and whole != {1, 3}) or (whole and highest > max(whole)):
        counts = sorted(whole | ({highest} - {0}))
        raise UserError(
            f"encoders of {' and '.join(map(str, counts))} bands cannot be joined as they are. "
            "Name the bands that the smaller one takes, as in dataset.bands=4,3,2."
        )


def common_input(members: Sequence[Preprocessing]) -> Preprocessing:
    """Images in [0, 1] from which each member's input can be made without a loss of detail."""
    height, width = (
        max(round(each.input_shape[axis] / min(1, each.center_crop)) for each in members)
        for axis in (0, 1)
    )
    whole = [each.input_shape[2] for each in members if not each.bands]
    bands = None if whole else tuple(dict.fromkeys(b for each in members for b in each.bands or ()))
    count = len(bands) if bands else max(whole)
    plain = Preprocessing((height, width, count), (0.0,) * count, (1.0,) * count)
    common = replace(plain.reading_as(members[0]), bands=bands)
    if not any(each.bands for each in members):
        return common
    spans: dict[str, Any] = {key: _span(members, key) for key in _SCALES}
    return replace(common, **spans)


def _span(members: Sequence[Preprocessing], key: str) -> tuple[float, float]:
    lows, highs = zip(*(getattr(each, key) for each in members), strict=True)
    return min(lows), max(highs)


class JoinedBackbone(nn.Module):
    """Takes the common input. Where there are files, each member decodes them for itself."""

    def __init__(self, backbones: Sequence[nn.Module], members: Sequence[Preprocessing]) -> None:
        super().__init__()
        check_bands(members)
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
        present = common.bands or range(1, bands + 1)
        self._picks = [present.index(band) for band in own.bands] if own.bands else None
        self._is_grey = own_bands < len(own.bands or present)
        self._gain, self._offset = _rescaling(common, own)

    def forward(self, images: Tensor) -> Tensor:
        if self._picks:
            images = images[:, self._picks]
        if self._is_grey:
            images = (images * self.luminance).sum(dim=1, keepdim=True)
        images = (self.down @ images @ self.across).clamp(0, 1) * self._gain + self._offset
        return (images - self.mean) / self.std


def _rescaling(common: Preprocessing, own: Preprocessing) -> tuple[float, float]:
    """Picked bands get a scale of their own, for the one depth that the images have."""
    pairs = [(getattr(common, key), getattr(own, key)) for key in _SCALES]
    differing = [(theirs, ours) for theirs, ours in pairs if theirs != ours]
    if len(differing) != 1 or not (own.bands or common.bands or common.input_shape[2] > 3):
        return 1.0, 0.0
    (low, high), (own_low, own_high) = differing[0]
    return (high - low) / (own_high - own_low), (low - own_low) / (own_high - own_low)


def _resampling(source: int, kept: int, target: int, mode: str) -> Tensor:
    """[target, source]: the central `kept` pixels, resized."""
    first = (source - kept) // 2
    rows = torch.eye(source)[None, None, first : first + kept]
    return F.interpolate(rows, (target, source), mode=mode, antialias=True)[0, 0]
