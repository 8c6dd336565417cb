"""Heat maps: where in an image a classifier's answer comes from.

A patch counts by the gradient of the answer times how the patch differs from the image's mean one,
summed over all blocks. Patches are coarse, so pixels that stand out from their surroundings then
get the most of it. That needs one backward pass, and suits ResNets, ViTs and joins alike.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from feature_eval.core.classifier import Classifier
from feature_eval.core.tasks.classification import Classification
from simclr.manifest import Reader
from simclr.models.blocks import blocks_in_order
from simclr.models.encoder import whole_image
from simclr.models.joined import JoinedBackbone
from simclr.models.resampling import Preprocess
from simclr.training.thumbnails import as_rgb

_SHORTEST_SHOWN = 224  # for the longer side of a picture
_OPACITY = 0.65
_SURROUNDINGS, _DETAIL = 1 / 7, 1 / 36  # of the longer side
_FLAT_SHARE = 0.25


class Explainer:
    """Makes a classifier's heat maps, on the CPU. One thread may use it at a time."""

    def __init__(self, classifier: Classifier) -> None:
        weights, self._head = classifier.weights, classifier.head
        self._preprocessing = weights.preprocessing
        backbone = weights.build()[0].eval().requires_grad_(False)
        is_joined = isinstance(backbone, JoinedBackbone)
        self._network = (
            backbone if is_joined else nn.Sequential(Preprocess(self._preprocessing), backbone)
        )
        parts = backbone.parts if isinstance(backbone, JoinedBackbone) else [backbone]
        self._blocks = {}
        for part, member in zip(parts, weights.members(), strict=True):
            self._blocks[part] = blocks_in_order(part, member.example_for(part)[:1])

    def picture(self, reader: Reader, row: int) -> Image.Image:
        """A readable image, with its heat map over it."""
        image = whole_image(reader, row, self._preprocessing)
        assert image is not None
        heat, colours = self.heat(image)[None, None], as_rgb(image, self._preprocessing)
        both = torch.cat([heat / heat.max().clamp(min=1e-30), colours], dim=1)
        zoom = max(1, _SHORTEST_SHOWN / max(image.shape[2:]))
        shown = F.interpolate(both, scale_factor=zoom, mode="bilinear")[0].permute(1, 2, 0)
        share, below = np.split(shown.clamp(0, 1).numpy(), [1], axis=2)
        below = below.mean(axis=2, keepdims=True)  # grey, so that only the heat has a colour
        above = np.asarray(colormaps["turbo"](0.5 + share[..., 0] / 2.2))[..., :3]
        mixed = below + _OPACITY * share**0.7 * (above - below)
        return Image.fromarray((255 * mixed).round().astype(np.uint8))

    @torch.enable_grad()
    def heat(self, image: Tensor) -> Tensor:
        """[H, W]: how much each pixel speaks for the likeliest class, or for a higher value."""
        image = image.clone().requires_grad_()
        passes: list[tuple[nn.Module, Tensor, list[Tensor]]] = []

        def begin(part: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            passes.append((part, inputs[0], []))

        def note(_: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
            # A class token reads the patches that enter a block. A map is read after it.
            output = output[0] if isinstance(output, tuple) else output
            passes[-1][2].append(inputs[0] if inputs and inputs[0].ndim == 3 else output)

        with ExitStack() as hooks, _FixedWeights():
            for part, blocks in self._blocks.items():
                hooks.enter_context(part.register_forward_pre_hook(begin))
                for block in blocks:
                    hooks.enter_context(block.register_forward_hook(note))
            outputs = self._head(self._network(image))[0]
        answer = outputs.max() - outputs.mean() * isinstance(self._head.task, Classification)
        activations = [each for *_, found in passes for each in found]
        gradients = iter(torch.autograd.grad(answer, activations, retain_graph=True))
        heats = []
        for part, inputs, found in passes:
            maps = [_relevance(part, each, next(gradients), inputs.shape[2:]) for each in found]
            count = len(self._blocks[part])  # any more are of a pass over the mirror image
            maps[count:] = [each.flip(3) for each in maps[count:]]
            heats.append(torch.stack(maps).sum(dim=0).expand_as(inputs))
        # Resizing and cropping are linear, so their gradient carries each map back to the image.
        (heat,) = torch.autograd.grad([inputs for _, inputs, _ in passes], image, heats)
        return heat[0].sum(dim=0).clamp(min=0) * _contrast(image.detach())


class _FixedWeights(TorchFunctionMode):
    """A context in which attention and layer norms pass gradients on as if they were linear.

    Otherwise a transformer's gradient is at right angles to its tokens (Ali et al., 2022).
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        options = kwargs or {}
        if func is F.scaled_dot_product_attention and len(args) >= 3:
            return func(args[0].detach(), args[1].detach(), *args[2:], **options)
        if func is F.layer_norm and len(args[1]) == 1:
            centred, weight = args[0] - args[0].mean(dim=-1, keepdim=True), options["weight"]
            gain = (centred.square().mean(dim=-1, keepdim=True) + options["eps"]).rsqrt().detach()
            linear = centred * (gain if weight is None else gain * weight)
            return linear + (func(*args, **options) - linear).detach()
        return func(*args, **options)


def _contrast(image: Tensor) -> Tensor:
    """[H, W]: how far each place is from its surroundings' colour, and a little more everywhere."""
    side = max(image.shape[2:])
    surroundings = gaussian_filter(image[0].numpy(), side * _SURROUNDINGS, axes=(1, 2))
    found = gaussian_filter(np.abs(image[0].numpy() - surroundings).mean(axis=0), side * _DETAIL)
    return torch.from_numpy(found + _FLAT_SHARE * found.mean() + 1e-6)


def _relevance(part: nn.Module, activation: Tensor, gradient: Tensor, size: torch.Size) -> Tensor:
    """[1, 1, H, W], which sums to what the block's patches add to the answer."""
    activation, gradient = (_as_maps(each.detach(), part, size) for each in (activation, gradient))
    found = (gradient * (activation - activation.mean(dim=(2, 3), keepdim=True))).sum(1, True)
    return F.interpolate(found, size, mode="bilinear") * found.numel() / size.numel()


def _as_maps(values: Tensor, part: nn.Module, size: torch.Size) -> Tensor:
    """A block's output as [1, C, h, w], without the class token and registers that lead it."""
    if values.ndim == 4:
        return values.permute(0, 3, 1, 2) if getattr(part, "output_fmt", "") == "NHWC" else values
    height = math.isqrt(values.shape[1] * size[0] // size[1])
    width = height * size[1] // size[0]
    return values[:, -height * width :].mT.unflatten(2, (height, width))
