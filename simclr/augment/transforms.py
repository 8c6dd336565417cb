"""Batched transforms of views [M, C, h, w]: crop, resize, flip, blur and colour jitter."""

import torch
from torch import Tensor
from torch.nn import functional as F

from simclr.augment.parameters import BRIGHTNESS, CONTRAST, HUE, SATURATION

# Above this many stored pixels, a CPU resizes image by image faster than by dense products.
_DENSE_PIXELS = 144 * 144


def is_eager_cpu(images: Tensor) -> bool:
    """Whether branching on a tensor's values is free, so that work can be skipped."""
    return images.device.type == "cpu" and not torch.compiler.is_compiling()


def resample(images: Tensor, box: Tensor, flips: Tensor, size: tuple[int, int]) -> Tensor:
    """Crops, resizes and flips images [B, H, W, C] to views [M, C, h, w], M / B of each."""
    count, height, width, bands = images.shape
    views = len(box) // count
    if is_eager_cpu(images) and height * width > _DENSE_PIXELS:
        return _resample_each(images, box, flips, size)
    down = _filter(box[:, 0], box[:, 2], flips[:, 0], height, size[0])  # [M, h, H]
    across = _filter(box[:, 1], box[:, 3], flips[:, 1], width, size[1])  # [M, w, W]
    planes = images.transpose(2, 3).to(torch.float32, memory_format=torch.contiguous_format)
    rows = down.reshape(count, views * size[0], height) @ planes.reshape(count, height, -1)
    pixels = rows.view(len(box), size[0] * bands, width) @ across.mT
    return pixels.view(len(box), size[0], bands, size[1]).transpose(1, 2).contiguous()


def _filter(start: Tensor, extent: Tensor, flip: Tensor, source: int, target: int) -> Tensor:
    """Bilinear weights [M, target, source], widened for antialiasing if the crop shrinks."""
    step = (extent / target)[:, None]
    outputs = torch.arange(target, device=start.device) + 0.5
    centers = start[:, None] + step * torch.where(flip[:, None], target - outputs, outputs)
    inputs = torch.arange(source, device=start.device) + 0.5
    inside = (inputs > start[:, None]) & (inputs < (start + extent)[:, None])
    distance = (centers[:, :, None] - inputs).abs_()
    weights = ((step.clamp(min=1) * inside)[:, None, :] - distance).clamp_min_(0)
    return weights.div_(weights.sum(dim=2, keepdim=True))


def _resample_each(images: Tensor, box: Tensor, flips: Tensor, size: tuple[int, int]) -> Tensor:
    views = len(box) // len(images)
    result = torch.empty(len(box), images.shape[3], *size)
    for row, ((top, left, height, width), flip) in enumerate(
        zip(box.long().tolist(), flips.tolist(), strict=True)
    ):
        crop = images[row // views, top : top + height, left : left + width].permute(2, 0, 1)
        crop = crop[None].to(torch.float32, memory_format=torch.contiguous_format)
        shrinks = height > size[0] or width > size[1]
        view = F.interpolate(crop, size, mode="bilinear", antialias=shrinks)[0]
        result[row] = view.flip([axis for axis in (1, 2) if flip[axis - 1]])
    return result


def blur(views: Tensor, sigma: Tensor, radius: int) -> Tensor:
    offsets = torch.arange(-radius, radius + 1, device=views.device)
    kernel = (-0.5 * (offsets / sigma.clamp(min=1e-3)[:, None]) ** 2).softmax(dim=1)
    # The far tail of a narrow kernel is denormal, which a CPU multiplies very slowly.
    taps = (kernel * (kernel > 1e-12)).T[:, :, None, None, None]
    size = views.shape
    views = F.pad(views, [radius] * 4, mode="reflect")
    for axis in (2, 3):
        total = views.narrow(axis, 0, size[axis]) * taps[0]
        for offset in range(1, len(taps)):
            total.addcmul_(views.narrow(axis, offset, size[axis]), taps[offset])
        views = total
    return views


def luminance(views: Tensor) -> Tensor:
    """The grey value of each pixel, [M, 1, h, w]. Channels that are not RGB count equally."""
    if views.shape[1] != 3:
        return views.mean(dim=1, keepdim=True)
    red, green, blue = views.split(1, dim=1)
    return (red * 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def blend_weights(factors: Tensor, order: Tensor) -> Tensor:
    """For each view's three blends in turn: the weights of pixel, luminance and mean luminance.

    Brightness, contrast and saturation differ only in these, so one pass serves a batch
    whose views each want a different one. The result is [3, 3, M, 1, 1, 1].
    """
    hue_last = (order == HUE).int().argsort(dim=1, stable=True)
    operations = order.gather(1, hue_last)[:, :3]
    own = factors.gather(1, operations)
    rest = (1 - own) * (operations != BRIGHTNESS)
    weights = torch.stack([own, rest * (operations == SATURATION), rest * (operations == CONTRAST)])
    return weights.permute(2, 0, 1)[..., None, None, None]


def blend_(views: Tensor, weights: Tensor) -> Tensor:
    own, of_luminance, of_mean = weights
    grey = luminance(views)
    mean = grey.mean(dim=(2, 3), keepdim=True)
    grey.mul_(of_luminance).add_(mean * of_mean)
    return views.mul_(own).add_(grey).clamp_(0, 1)


def shift_hue(views: Tensor, shift: Tensor) -> Tensor:
    """Rotates the hue of RGB views. Other views get a random gain for each channel instead."""
    shift = shift[:, :, None, None]
    if views.shape[1] != 3:
        return (views * (1 + shift)).clamp_(0, 1)
    red, green, blue = views.split(1, dim=1)
    low = torch.minimum(torch.minimum(red, green), blue)
    chroma = torch.maximum(torch.maximum(red, green), blue).sub_(low)
    # The distance from red around the colour hexagon, in sixths of a turn, without branches.
    hue = (green + blue).sub_(red).sub_(low).div_(chroma.clamp(min=1e-8)).add_(1)
    hue.copysign_(green - blue)
    primaries = torch.arange(3, device=views.device).view(1, 3, 1, 1) / 3
    # Half a turn is added to centre each primary, and two more keep the angle positive.
    away = (hue.div_(6) + (shift - primaries + 2.5)).frac_().sub_(0.5).abs_()
    return away.mul_(-6).add_(2).clamp_(0, 1).mul_(chroma).add_(low)


def greyscale(views: Tensor) -> Tensor:
    return luminance(views).expand_as(views)
