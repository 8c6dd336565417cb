"""Heat maps (saliency maps), which show the regions of an image that led to a prediction.

A patch's relevance is gradient times activation, with the mean patch subtracted, summed over all
blocks. Patches are coarse, so the result is sharpened by the image's local contrast. The method
works for ResNets, ViTs and joined encoders.
"""

from collections.abc import Callable
from functools import partial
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
from feature_eval.core.tasks.kinds import Classification
from simclr.manifest import Reader
from simclr.models import (
    BlockRecorder,
    JoinedBackbone,
    Preprocess,
    as_maps,
    blocks_in_order,
    whole_image,
)
from simclr.training import as_rgb

_MIN_PICTURE_SIDE = 224  # smaller images are enlarged until their longer side has this many pixels
_OPACITY = 0.65
_SURROUNDINGS, _DETAIL = 1 / 7, 1 / 36  # Gaussian sigmas, as fractions of the longer side
_CONTRAST_FLOOR = 0.25  # a fraction of the mean contrast, so that flat regions keep some heat


class Explainer:
    """Computes a classifier's heat maps on the CPU. It is not thread-safe."""

    def __init__(self, classifier: Classifier) -> None:
        weights, self._head = classifier.weights, classifier.head
        self._preprocessing = weights.preprocessing
        backbone = weights.build()[0].eval().requires_grad_(False)
        is_joined = isinstance(backbone, JoinedBackbone)
        self._network = (
            backbone if is_joined else nn.Sequential(Preprocess(self._preprocessing), backbone)
        )
        parts = backbone.parts if isinstance(backbone, JoinedBackbone) else [backbone]
        self._blocks, self._architectures = {}, {}
        for part, member in zip(parts, weights.members(), strict=True):
            self._blocks[part] = blocks_in_order(part, member.example_for(part)[:1])
            self._architectures[part] = member.architecture

    def picture(self, reader: Reader, row: int) -> Image.Image:
        """Returns the image in grey with its heat map drawn over it. The image must be readable."""
        image = whole_image(reader, row, self._preprocessing)
        assert image is not None
        heat, colours = self.heat(image)[None, None], as_rgb(image, self._preprocessing)
        both = torch.cat([heat / heat.max().clamp(min=1e-30), colours], dim=1)
        zoom = max(1, _MIN_PICTURE_SIDE / max(image.shape[2:]))
        shown = F.interpolate(both, scale_factor=zoom, mode="bilinear")[0].permute(1, 2, 0)
        share, below = np.split(shown.clamp(0, 1).numpy(), [1], axis=2)
        below = below.mean(axis=2, keepdims=True)
        above = np.asarray(colormaps["turbo"](0.5 + share[..., 0] / 2.2))[..., :3]
        mixed = below + _OPACITY * share**0.7 * (above - below)
        return Image.fromarray((255 * mixed).round().astype(np.uint8))

    @torch.enable_grad()
    def heat(self, image: Tensor) -> Tensor:
        """Returns [H, W]: how much each pixel supports the predicted class, or a higher value."""
        image = image.clone().requires_grad_()
        modules = [each for part, blocks in self._blocks.items() for each in (part, *blocks)]
        with BlockRecorder(modules) as recorder, _LinearGradients():
            outputs = self._head(self._network(image))[0]
        passes, found = [], list[Tensor]()
        for module, taken, given in recorder.take():
            if module in self._blocks:  # a whole backbone, which returns after its blocks
                passes.append((module, taken, found))
                found = []
            else:  # a ViT's class token attends to a block's input. In a CNN, the output counts
                found.append(taken if taken.ndim == 3 else given)
        is_softmax = isinstance(self._head.task, Classification)
        answer = outputs.max() - outputs.mean() if is_softmax else outputs.max()
        activations = [each for *_, found in passes for each in found]
        gradients = iter(torch.autograd.grad(answer, activations, retain_graph=True))
        heats = []
        for part, inputs, found in passes:
            size, architecture = inputs.shape[2:], self._architectures[part]
            shaped = partial(as_maps, backbone=part, architecture=architecture, size=size)
            maps = [_relevance(shaped(x.detach()), shaped(next(gradients)), size) for x in found]
            count = len(self._blocks[part])  # further maps come from the mirrored image
            maps[count:] = [each.flip(3) for each in maps[count:]]
            heats.append(torch.stack(maps).sum(dim=0).expand_as(inputs))
        # Resizing and cropping are linear, so their gradient carries each map back to the image.
        (heat,) = torch.autograd.grad([inputs for _, inputs, _ in passes], image, heats)
        return heat[0].sum(dim=0).clamp(min=0) * _contrast(image.detach())


class _LinearGradients(TorchFunctionMode):
    """A context in which attention and layer norms pass gradients on as if they were linear.

    Without it, a transformer's gradient is orthogonal to its tokens (Ali et al., 2022).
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
    """Returns [H, W]: how much each pixel's colour differs from that of its surroundings."""
    side = max(image.shape[2:])
    surroundings = gaussian_filter(image[0].numpy(), side * _SURROUNDINGS, axes=(1, 2))
    found = gaussian_filter(np.abs(image[0].numpy() - surroundings).mean(axis=0), side * _DETAIL)
    return torch.from_numpy(found + _CONTRAST_FLOOR * found.mean() + 1e-6)


def _relevance(activation: Tensor, gradient: Tensor, size: torch.Size) -> Tensor:
    """Returns a map [1, 1, H, W] that sums to the contribution of one block's patches."""
    found = (gradient * (activation - activation.mean(dim=(2, 3), keepdim=True))).sum(1, True)
    return F.interpolate(found, size, mode="bilinear") * found.numel() / size.numel()
