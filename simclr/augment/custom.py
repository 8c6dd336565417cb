"""Views from the caller's own augmentation, one at a time on the CPU."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from simclr.augment.views import center_view, to_unit_
from simclr.io.errors import UserError, first_line
from simclr.preprocessing import Pixels, Preprocessing
from simclr.randomness import seed_of

Augment = Callable[[Tensor], Tensor]
_LOWEST_UNNORMALISED = -0.75  # added noise seldom reaches this


class CustomViews:
    """Views that the caller's augmentation makes.

    An augmentation that resizes gets images in their true shape. Any other gets evaluation's view.
    """

    def __init__(self, augment: Augment, count: int, preprocessing: Preprocessing) -> None:
        self._augment, self.count, self._preprocessing = augment, count, preprocessing
        height, width, bands = preprocessing.input_shape
        self.size = size_of_views(augment, (bands, height, width))
        if _trial_view(augment, (bands, height, width)).min() < _LOWEST_UNNORMALISED:
            raise UserError(
                "augment gives values far below 0, and its views are normalised afterwards. If it "
                "ends in a Normalize, leave that out, and set dataset.mean and dataset.std. "
                "Otherwise, end it with a clamp to [0, 1]."
            )
        stored = preprocessing.stored_size or (height, width)
        self._short_side = max(min(stored), height, width)
        self._takes_whole_images = stored != (height, width) and self._resizes(bands)

    def _resizes(self, bands: int) -> bool:
        try:
            wide = (bands, self._short_side, 2 * self._short_side)
            return size_of_views(self._augment, wide) == self.size
        except UserError:  # it accepts only one size
            return False

    def make(self, pixels: Pixels, key: Sequence[int], first_position: int = 0) -> Tensor:
        with _preserving_random_state():
            views = [
                _view_of(self._augment, image, seed_of(*key, position, number))
                for position, image in enumerate(self._images(pixels), first_position)
                for number in range(self.count)
            ]
        if odd := {tuple(view.shape[1:]) for view in views} - {self.size}:
            raise UserError(
                f"augment gives views of several sizes, such as {self.size} and {odd.pop()}. "
                "End it with a resize or a crop to one size."
            )
        return self._preprocessing.normalise_(torch.stack(views).to(pixels.values.device))

    def _images(self, pixels: Pixels) -> Iterator[Tensor]:
        if not self._takes_whole_images:
            yield from center_view(pixels, self._preprocessing).cpu().clamp_(0, 1)
            return
        values = pixels.values.permute(0, 3, 1, 2).to(torch.float32, copy=True)
        for image, size in zip(to_unit_(values, pixels.bounds).cpu(), pixels.sizes, strict=True):
            true_aspect = tuple((size * self._short_side / size.min()).round().astype(int).tolist())
            if true_aspect != image.shape[1:]:
                image = F.interpolate(image[None], true_aspect, mode="bilinear", antialias=True)[0]
            yield image.clamp_(0, 1)


def size_of_views(augment: Augment, shape: tuple[int, int, int]) -> tuple[int, int]:
    """The height and width of the views of an image [C, H, W]."""
    _, height, width = _trial_view(augment, shape).shape
    return height, width


def _trial_view(augment: Augment, shape: tuple[int, int, int]) -> Tensor:
    """A view of an image that is black along a cross, and brighter towards its corners."""
    down, across = (torch.linspace(-1, 1, side) for side in shape[1:])
    with _preserving_random_state():
        return _view_of(augment, torch.outer(down, across).abs().expand(shape), seed=0)


def _view_of(augment: Augment, image: Tensor, seed: int) -> Tensor:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    try:
        view = augment(image.clone(memory_format=torch.contiguous_format))
    except (TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
        raise UserError(
            f"augment fails on a float tensor {list(image.shape)} in [0, 1]: {first_line(error)}. "
            "Leave out steps for PIL images, such as ToTensor, or set dataset.input_shape."
        ) from error
    is_tensor = isinstance(view, Tensor)
    if not (is_tensor and view.is_floating_point() and view.shape[:-2] == image.shape[:1]):
        given = f"{view.dtype} {list(view.shape)}" if is_tensor else f"a {type(view).__name__}"
        raise UserError(
            f"augment gives {given}, but must give one view, as a float tensor "
            f"[{len(image)}, H, W]. It is called once for each view."
        )
    return view.detach().as_subclass(Tensor).float()


@contextmanager
def _preserving_random_state() -> Iterator[None]:
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
