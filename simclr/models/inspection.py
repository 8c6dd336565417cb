"""Inspects any backbone: its device, its number of features, and an input that it accepts."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from simclr.io.errors import UserError, first_line
from simclr.models.architecture import SMALL, TORCHVISION, Architecture


def count_features(backbone: nn.Module, architecture: Architecture, size: tuple[int, ...]) -> int:
    """Counts a backbone's features by running it once.

    Refuses a size that the backbone cannot take, and a backbone whose output is not [N, D].
    """
    images = torch.zeros(2, architecture.bands, size[0], size[1], device=device_of(backbone))
    try:
        with torch.no_grad(), in_eval_mode(backbone):
            features = backbone(images)
    except (RuntimeError, ValueError, AssertionError) as error:
        has_stems = architecture.base_model in (SMALL, *TORCHVISION)
        remedy = ", or try model.stem=small" if has_stems else ""
        raise UserError(
            f"{architecture} cannot take images of {size[0]} x {size[1]} x {architecture.bands} "
            f"({first_line(error)}). Change dataset.input_shape or augment.view_scale{remedy}."
        ) from error
    if not isinstance(features, Tensor) or features.shape[:-1] != (len(images),):
        given = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise UserError(
            f"{architecture} gives {given} for {len(images)} images, but must give a tensor "
            "[N, D]. End it with a pooling and nn.Flatten()."
        )
    return features.shape[1]


def example_for(backbone: nn.Module, channels: int, size: tuple[int, ...]) -> Tensor:
    """A batch of two noise images. It does not use the global random generator."""
    noise = torch.randn(2, channels, *size[:2], generator=torch.Generator().manual_seed(0))
    return noise.to(device_of(backbone))


def device_of(module: nn.Module) -> torch.device:
    tensors = chain(module.parameters(), module.buffers())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


@contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Temporarily sets eval mode. A module already in it is left alone, which threads rely on."""
    modes = {part: part.training for part in module.modules()}
    if not any(modes.values()):
        yield
        return
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode
