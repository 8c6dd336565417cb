"""Faster CPU convolutions on small maps, such as Winograd's, with the same result.

A convolution multiplies polynomials. Evaluated at a few points, they multiply point by point,
which over the channels is one matrix product for each point. So Winograd's method does a padded
3x3 convolution in a third of the multiplications or fewer."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from simclr.models.kernels import PlainAttention

_LONGEST_TILE = 8  # in float32, rounding is 5e-5 of the result here and ten times that at 10


class _Transforms(NamedTuple):
    """Winograd's three transforms along one axis."""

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


# Beyond these limits, torch's direct convolution is as fast.
_LARGEST_SIDE, _FEWEST_MAPS, _FEWEST_CHANNELS = 14, 32, 16


class CpuKernels(PlainAttention):
    """A context in which convolutions use these kernels where they can, in channels-last."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # These are the arguments that nn.Conv2d passes, without a bias, dilation or groups.
        if func is F.conv2d and args[5:] == ((1, 1), 1) and args[2] is None and args[0].ndim == 4:
            return _convolve(args[0], args[1], args[3], args[4])
        if func is F.conv2d and len(args) == 7 and _is_slow_in_bf16(args[1], args[3], args[6]):
            with torch.autocast("cpu", enabled=False):
                maps = F.conv2d(args[0].float(), *args[1:])
            return maps.to(torch.get_autocast_dtype("cpu"))
        return super().__torch_function__(func, types, args, kwargs)


def _is_slow_in_bf16(kernel: Tensor, stride: Any, groups: int) -> bool:
    """In bf16, most depthwise convolutions' gradients take 3 to 100 times as long as in fp32."""
    is_depthwise = groups > 1 and kernel.shape[1] == 1
    is_usual = (kernel.shape[2:], stride) == ((3, 3), (1, 1))
    return is_depthwise and not is_usual and torch.is_autocast_enabled("cpu")


def _convolve(maps: Tensor, kernel: Tensor, stride: tuple[int, int], padding: Any) -> Tensor:
    count, channels, height, width = maps.shape
    is_3x3 = (kernel.shape[2:], padding) == ((3, 3), (1, 1))
    is_1x1 = (kernel.shape[2:], padding) == ((1, 1), (0, 0))
    is_matmul_faster = (
        _products_are_precise()
        and max(height, width) <= _LARGEST_SIDE
        and count >= _FEWEST_MAPS
        and channels >= _FEWEST_CHANNELS
    )
    # The transformed kernel then takes at most twice the memory of the transformed maps.
    is_winograd_faster = is_matmul_faster and len(kernel) <= 2 * count
    if is_3x3 and max(height, width) <= 2:
        return _without_padding_taps(maps, kernel, stride)
    if is_3x3 and is_winograd_faster and height == width and stride == (1, 1):
        return convolve(maps, kernel)
    if is_1x1 and is_matmul_faster:
        pixels = maps.permute(0, 2, 3, 1)[:, :: stride[0], :: stride[1]]
        return F.linear(pixels.contiguous(), kernel.flatten(1)).permute(0, 3, 1, 2)
    return F.conv2d(maps, kernel, None, stride, padding)


def _products_are_precise() -> bool:
    """Whether matrix products use full float32. Winograd's method magnifies rounding errors."""
    allowed = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    return allowed in ("none", "ieee") and not torch.is_autocast_enabled("cpu")


def _without_padding_taps(maps: Tensor, kernel: Tensor, stride: tuple[int, int]) -> Tensor:
    """A 3x3 convolution on maps of 1x1 or 2x2, without the taps that fall on padding."""
    count, _, height, width = maps.shape
    pixels = maps.permute(0, 2, 3, 1).reshape(count, -1)  # [N, H * W * C]
    kernel = kernel.permute(0, 2, 3, 1)  # [O, 3, 3, C]
    rows, columns = range(0, height, stride[0]), range(0, width, stride[1])
    # For each output position, the taps that fall on the map.
    taps = [
        kernel[:, 1 - row : 1 - row + height, 1 - column : 1 - column + width]
        for row in rows
        for column in columns
    ]
    result = F.linear(pixels, torch.cat(taps).flatten(1))
    return result.view(count, len(rows), len(columns), -1).permute(0, 3, 1, 2)
