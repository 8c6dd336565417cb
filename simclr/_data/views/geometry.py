"""Crop, resize and flip as one antialiased resampling, and the Gaussian blur."""

import torch
from torch import Tensor
from torch.nn import functional as F

# Above this many stored pixels, a CPU resizes image by image faster than by dense products.
_DENSE_PIXELS = 144 * 144


def is_eager_cpu(images: Tensor) -> bool:
    """Whether it costs nothing to branch on values, and so to skip work."""
    return images.device.type == "cpu" and not torch.compiler.is_compiling()


def resample(images: Tensor, box: Tensor, flips: Tensor, size: tuple[int, int]) -> Tensor:
    """Images [B, H, W, C] to float views [M, C, h, w], with M / B views of each in a row."""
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
    """Triangle weights [M, target, source], widened where the crop shrinks."""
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
