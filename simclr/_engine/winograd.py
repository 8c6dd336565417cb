"""A padded 3x3 convolution in a third of the multiplications or fewer (Winograd's method).

A convolution multiplies polynomials. Evaluated at a few points, they multiply point by point,
which over the channels is one matrix product for each point.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

_LONGEST_TILE = 8  # in float32, rounding is 5e-5 of the result here and ten times that at 10


class _Transforms(NamedTuple):
    """Along one axis."""

    of_maps: Tensor  # [points, side]
    of_kernel: Tensor  # [points, 3]
    back: Tensor  # [side, points]


def convolve(maps: Tensor, kernel: Tensor) -> Tensor:
    """`conv2d(maps, kernel, padding=1)` for square maps [N, C, side, side]."""
    transforms = _transforms(maps.shape[2], maps.dtype)
    inputs = _on_both_axes(transforms.of_maps, maps.permute(2, 3, 0, 1))  # [P, P, N, C]
    weights = _on_both_axes(transforms.of_kernel, kernel.permute(2, 3, 0, 1))  # [P, P, O, C]
    outputs = _on_both_axes(transforms.back, inputs @ weights.mT)  # [side, side, N, O]
    return outputs.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def _on_both_axes(matrix: Tensor, grid: Tensor) -> Tensor:
    points, side = matrix.shape
    rows = (matrix @ grid.reshape(side, -1)).view(points, side, -1)
    return torch.bmm(matrix.expand(points, -1, -1), rows).view(points, points, *grid.shape[2:])


@cache
@torch.inference_mode(False)  # a later backward pass may need these
def _transforms(side: int, dtype: torch.dtype) -> _Transforms:
    tiles = math.ceil(side / _LONGEST_TILE)
    tile = math.ceil(side / tiles)
    points = tile + 2
    # Points (cos, sin) spread evenly round a half circle keep the rounding small.
    angles = torch.arange(points, dtype=torch.float64, device="cpu")[:, None] * math.pi / points

    def evaluation(terms: int) -> Tensor:
        powers = torch.arange(terms, device="cpu")
        return angles.sin() ** powers * angles.cos() ** powers.flip(0)

    of_padded = angles.new_zeros(tiles, points, tiles * tile + 2)
    for number, rows in enumerate(of_padded):
        rows[:, number * tile : number * tile + points] = evaluation(points).inverse().T
    matrices = (
        of_padded.flatten(0, 1)[:, 1 : side + 1],
        evaluation(3).repeat(tiles, 1),
        torch.block_diag(*[evaluation(tile).T] * tiles)[:side],
    )
    return _Transforms(*(matrix.to(dtype).contiguous() for matrix in matrices))
