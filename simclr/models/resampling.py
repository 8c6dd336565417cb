"""Preprocessing as a torch module, for images that arrive as a tensor of any height and width.

It reproduces what decoding and `center_view` do to a file, with Pillow's filters and rounding.
A resize is two matrix products, which every ONNX runtime supports.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from simclr.images.spec import Interpolation
from simclr.preprocessing import Preprocessing

_LUMINANCE = (0.299, 0.587, 0.114)


def _box(x: Tensor) -> Tensor:
    return ((x > -0.5) & (x <= 0.5)).float()


def _bicubic(x: Tensor) -> Tensor:
    x = x.abs()
    near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    return torch.where(x < 1, near, far * (x < 2))


_FILTERS: dict[Interpolation, Callable[[Tensor], Tensor]] = {
    "nearest": _box,
    "box": _box,
    "bilinear": lambda x: (1 - x.abs()).clamp(min=0),
    "bicubic": _bicubic,
    "hamming": lambda x: x.sinc() * (0.54 + 0.46 * (math.pi * x).cos()) * (x.abs() < 1),
    "lanczos": lambda x: x.sinc() * (x / 3).sinc() * (x.abs() < 3),
}


class Preprocess(nn.Module):
    """Maps images [N, C, H, W] in [0, 1] to an encoder's normalised input.

    Colour becomes grey for a one-channel encoder. `rescale` is a gain and an offset for images
    that are not 8-bit.
    """

    def __init__(self, preprocessing: Preprocessing, rescale: tuple[float, float] = (1, 0)) -> None:
        super().__init__()
        self.preprocessing, self._rescale = preprocessing, rescale

    def forward(self, images: Tensor) -> Tensor:
        own, levels = self.preprocessing, images * 255
        is_8bit = (levels - levels.round()).abs().amax(dim=(1, 2, 3), keepdim=True) < 1e-3

        def per_channel(values: tuple[float, ...]) -> Tensor:
            return images.new_tensor(values)[:, None, None]

        def rounded(levels: Tensor) -> Tensor:
            """Rounds an 8-bit image to bytes again. Gradients pass straight through."""
            return levels + ((levels + 0.5).floor().clamp(0, 255) - levels).detach() * is_8bit

        down, across = (x.to(images) for x in _decoding_weights(own, *images.shape[2:]))
        levels = rounded(down @ rounded(levels @ across.T))
        if own.input_shape[2] < images.shape[1]:
            levels = rounded((levels * per_channel(_LUMINANCE)).sum(dim=1, keepdim=True))
        if own.stored_size:
            down, across = (x.to(images) for x in _cropping_weights(own, *images.shape[2:]))
            levels = down @ levels @ across.T
        gain, offset = self._rescale
        values = torch.where(is_8bit, levels / 255, levels * (gain / 255) + offset)
        if own.resize_like and not own.stored_size:
            is_picture = down.sum(dim=1, keepdim=True) * across.sum(dim=1) > 0.5
            padding = per_channel(own.mean) * (own.crop_mode == "border")
            values = torch.where(is_picture, values, rounded(padding * 255) / 255)
        return (values - per_channel(own.mean)) / per_channel(own.std)


def _decoding_weights(own: Preprocessing, height: int, width: int) -> list[Tensor]:
    """The matrices [h, H] and [w, W] that resize an image as `images.resizing` resizes a file."""
    size, target = _doubles(height, width), own.stored_size or own.input_shape[:2]
    wanted, interpolation = _doubles(*target), own.interpolation
    if own.stored_size:
        skipped, resized, interpolation = _doubles(0, 0), wanted, "bilinear"
    elif own.resize_like:
        resized = _size_before_crop(own, size)
        half = (resized - wanted) / 2
        cropped = half.round() if own.resize_like == "timm" else half.floor()
        skipped = torch.where(half < 0, half.ceil(), cropped)
    else:
        resized = (size / ((size / wanted).min() * _doubles(own.center_crop))).maximum(wanted)
        skipped, interpolation = (resized - wanted) / 2, "bilinear"
    if limit := own.decode_spec().squash_above:
        is_long = _is_long(size, wanted, limit)
        skipped, resized = skipped * ~is_long, torch.where(is_long, wanted, resized)
    matrices = []
    for axis, count in enumerate((height, width)):
        step, places = size[axis] / resized[axis], _centres(target[axis]) + skipped[axis]
        weights = _filter_weights(places * step, _centres(count), step, interpolation)
        is_picture = (places > 0) & (places < resized[axis])  # the rest is padding
        matrices.append(_normalised(weights * is_picture[:, None]))
    return matrices


def _size_before_crop(own: Preprocessing, size: Tensor) -> Tensor:
    slack = 0 if own.resize_like == "timm" else 1e-6
    sides = [max(1, math.floor(side / own.center_crop + slack)) for side in own.input_shape[:2]]
    wanted = _doubles(*sides)
    if own.crop_mode == "squash":
        return wanted
    if own.crop_mode == "center" and sides[0] == sides[1]:
        return (wanted * size / size.min()).floor()
    ratio = (size / wanted).max() if own.crop_mode == "border" else (size / wanted).min()
    return (size / ratio).round().clamp(min=1)


def _cropping_weights(own: Preprocessing, height: int, width: int) -> list[Tensor]:
    """The matrices from the stored size to the input, which crop as `center_view` does."""
    assert own.stored_size
    size, stored = _doubles(height, width), _doubles(*own.stored_size)
    wanted = _doubles(*own.input_shape[:2])
    crop = wanted * (size / wanted).min() * _doubles(own.center_crop)
    if own.squash_above:
        crop = torch.where(_is_long(size, wanted, own.squash_above), size, crop)
    extent = (crop * stored / size).round().clamp(min=1).minimum(stored)
    start = ((size - crop) / 2 * stored / size).round().clamp(min=0).minimum(stored - extent)
    matrices = []
    for axis in (0, 1):
        step, inputs = extent[axis] / wanted[axis], _centres(own.stored_size[axis]) - start[axis]
        weights = _filter_weights(_centres(own.input_shape[axis]) * step, inputs, step, "bilinear")
        matrices.append(_normalised(weights * ((inputs > 0) & (inputs < extent[axis]))))
    return matrices


def _is_long(size: Tensor, wanted: Tensor, limit: float) -> Tensor:
    sides = size * wanted.flip(0)
    return sides.max() > _doubles(limit) * sides.min()


def _filter_weights(
    outputs: Tensor, inputs: Tensor, step: Tensor, interpolation: Interpolation
) -> Tensor:
    """A filter's weights [outputs, inputs]. It widens where it shrinks, to antialias."""
    reach = 1 if interpolation == "nearest" else step.clamp(min=1)
    return _FILTERS[interpolation](((inputs - outputs[:, None]) / reach).float())


def _normalised(weights: Tensor) -> Tensor:
    return weights / weights.sum(dim=1, keepdim=True).clamp(min=1e-6)


def _centres(count: int) -> Tensor:
    return torch.arange(count).double() + 0.5


def _doubles(*values: float) -> Tensor:
    """A float64 tensor, so that sizes and offsets round exactly as they do in Python."""
    return torch.tensor(values, dtype=torch.float64)
