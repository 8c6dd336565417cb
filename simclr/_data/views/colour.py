"""Colour operations on views [M, C, h, w] in [0, 1], each with its own parameters."""

import torch
from torch import Tensor

from simclr._data.views.parameters import BRIGHTNESS, CONTRAST, HUE, SATURATION


def luminance(views: Tensor) -> Tensor:
    """[M, 1, h, w]. Bands that are not RGB count equally."""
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
    """Turns the HSV hue of RGB views. Other views get a gain for each band instead."""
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
