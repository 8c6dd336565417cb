"""Quicker ways for a CPU to compute a convolution on small maps, with the same result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from simclr._engine import winograd
from simclr._models.attention import PlainAttention

# Beyond these, the direct convolution is as quick.
_LARGEST_SIDE, _FEWEST_MAPS, _FEWEST_CHANNELS = 14, 32, 16


class Shortcuts(PlainAttention):
    """Inside this context, convolutions take them where they can, and give channels-last maps."""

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
        return super().__torch_function__(func, types, args, kwargs)


def _convolve(maps: Tensor, kernel: Tensor, stride: tuple[int, int], padding: Any) -> Tensor:
    count, channels, height, width = maps.shape
    is_3x3 = (kernel.shape[2:], padding) == ((3, 3), (1, 1))
    is_1x1 = (kernel.shape[2:], padding) == ((1, 1), (0, 0))
    products_pay = (
        _products_are_precise()
        and max(height, width) <= _LARGEST_SIDE
        and count >= _FEWEST_MAPS
        and channels >= _FEWEST_CHANNELS
    )
    # The transformed kernel then takes at most twice the memory of the transformed maps.
    winograd_pays = products_pay and len(kernel) <= 2 * count
    if is_3x3 and max(height, width) <= 2:
        return _without_padding_taps(maps, kernel, stride)
    if is_3x3 and winograd_pays and height == width and stride == (1, 1):
        return winograd.convolve(maps, kernel)
    if is_1x1 and products_pay:
        pixels = maps.permute(0, 2, 3, 1)[:, :: stride[0], :: stride[1]]
        return F.linear(pixels.contiguous(), kernel.flatten(1)).permute(0, 3, 1, 2)
    return F.conv2d(maps, kernel, None, stride, padding)


def _products_are_precise() -> bool:
    """Winograd's method would magnify the rounding of bf16 until nothing was left."""
    allowed = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    return allowed in ("none", "ieee") and not torch.is_autocast_enabled("cpu")


def _without_padding_taps(maps: Tensor, kernel: Tensor, stride: tuple[int, int]) -> Tensor:
    """On maps of 1x1 or 2x2, most taps of a 3x3 kernel fall on padding."""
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
