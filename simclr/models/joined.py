"""The network of joined encoders, which concatenates their features."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from simclr.io.errors import UserError
from simclr.models.resampling import Preprocess
from simclr.preprocessing import RANGES, SEEN, Preprocessing


def join_features(features: Sequence[Tensor]) -> Tensor:
    """Concatenates L2-normalised features, so that no encoder outweighs another."""
    return torch.cat([F.normalize(part, dim=1) for part in features], dim=1)


def check_bands(members: Sequence[Preprocessing]) -> None:
    """Refuses encoders that cannot all read the same image."""
    whole = {each.input_shape[2] for each in members if not each.bands}
    highest = max(max(each.bands or [0]) for each in members)
    if (len(whole) > 1 and whole != {1, 3}) or (whole and highest > max(whole)):
        counts = sorted(whole | ({highest} - {0}))
        raise UserError(
            f"encoders of {' and '.join(map(str, counts))} bands cannot be joined as they are. "
            "Name the bands that the smaller one takes, as in dataset.bands=4,3,2."
        )


def common_input(members: Sequence[Preprocessing]) -> Preprocessing:
    """The shared input of joined encoders: in [0, 1], with enough pixels and channels for all."""
    height, width = (
        max(round(each.input_shape[axis] / min(1, each.center_crop)) for each in members)
        for axis in (0, 1)
    )
    whole = [each.input_shape[2] for each in members if not each.bands]
    bands = None if whole else tuple(dict.fromkeys(b for each in members for b in each.bands or ()))
    count = len(bands) if bands else max(whole)
    plain = Preprocessing((height, width, count), (0.0,) * count, (1.0,) * count)
    limit = min((each.squash_above for each in members if each.squash_above), default=None)
    common = replace(plain.with_value_scaling_of(members[0]), bands=bands, squash_above=limit)
    if not any(each.bands for each in members):
        return common
    spans: dict[str, Any] = dict.fromkeys(SEEN.values(), ())  # each member checks its own range
    for key in RANGES.values():
        lows, highs = zip(*(getattr(each, key) for each in members), strict=True)
        spans[key] = min(lows), max(highs)
    return replace(common, **spans)


class JoinedBackbone(nn.Module):
    """Several backbones, each of which preprocesses the common input in its own way."""

    def __init__(self, backbones: Sequence[nn.Module], members: Sequence[Preprocessing]) -> None:
        super().__init__()
        check_bands(members)
        common = common_input(members)
        present = common.bands or range(1, common.input_shape[2] + 1)
        self._bands = [[present.index(band) for band in each.bands or present] for each in members]
        self.parts = nn.ModuleList(backbones)
        # A tensor does not show its file's bit depth, so assume one that every member knows.
        met = [key for depth, key in RANGES.items() if not any(m.is_open(depth) for m in members)]
        keys = met or list(RANGES.values())
        self.inputs = nn.ModuleList(Preprocess(x, _rescaling(common, x, keys)) for x in members)

    def forward(self, images: Tensor) -> Tensor:
        members = zip(self.parts, self.inputs, self._bands, strict=True)
        return join_features([part(prepare(images[:, bands])) for part, prepare, bands in members])


def _rescaling(common: Preprocessing, own: Preprocessing, keys: list[str]) -> tuple[float, float]:
    """The gain and offset from the common value range to a member's, where those differ."""
    pairs = [(getattr(common, key), getattr(own, key)) for key in keys]
    differing = [(theirs, ours) for theirs, ours in pairs if theirs != ours]
    if len(differing) != 1:  # a range is only ever fitted for the data's own bit depth
        return 1.0, 0.0
    (low, high), (own_low, own_high) = differing[0]
    return (high - low) / (own_high - own_low), (low - own_low) / (own_high - own_low)
