"""SimCLR's augmentation: several random views of each image, made on the image's device."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from simclr.augment import transforms
from simclr.augment.parameters import (
    HUE,
    ViewParameters,
    center_boxes,
    draw_parameters,
    places_in_views,
)
from simclr.config.layers import from_python, load_settings
from simclr.config.schema import PretrainSettings, ResolvedAugment
from simclr.io.errors import UserError
from simclr.preprocessing import LONG_ASPECT, Pixels, Preprocessing

# A CPU works through a batch in chunks of about this many values, which stay in its cache.
_CHUNK_VALUES = 2**19
_WHITE_LEVELS = {torch.uint8: 255.0, torch.uint16: 65535.0}


class RandomViews(Protocol):
    """What training needs of an augmentation."""

    count: int  # the views of each image
    size: tuple[int, int]

    def make(self, pixels: Pixels, key: Sequence[int], first_position: int = 0) -> Tensor: ...


class PairedViews:
    """A transform that makes several random views of an image, as `run.py` does.

    Each view is a random resized crop, with flips, colour jitter, greyscale and blur. Given a PIL
    image or a tensor `[C, H, W]`, it returns a tuple of views `[C, h, w]`. Given a batch
    `[N, C, H, W]`, it returns a tuple of batches, which is faster and also works on a GPU. Tensors
    hold uint8, uint16, or floats in [0, 1]. It draws from torch's global generator.
    An image that is longer than 3:2 is cropped as if it were square, so that views reach its ends.
    `replace` makes a variant of it.

    Args:
        size: The side of a view, or its height and width.
        views: The number of views of each image.
        mean: The mean that is subtracted, as one number or one for each channel.
        std: The standard deviation to divide by. Without `mean` and `std`, views are in [0, 1].
        **augment_settings: Keys of the settings' section `augment`, such as `crop_scale` or
            `flip_probability`, and `s`, the strength of the colour jitter.

    Example:
        >>> views = simclr.PairedViews(96, mean=0.5, std=0.25, crop_scale=(0.2, 1))
        >>> dataset = torchvision.datasets.ImageFolder("my_images", transform=views)
        >>> (view_a, view_b), label = dataset[0]
    """

    def __init__(
        self,
        size: int | Sequence[int],
        views: int = 2,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        **augment_settings: Any,
    ) -> None:
        sides = np.ravel(size).tolist()
        if len(sides) not in (1, 2) or not isinstance(views, int) or views < 1:
            raise UserError("size must be a side or (height, width), and views at least 1.")
        self._arguments: dict[str, Any] = {"size": size, "views": views, "mean": mean, "std": std}
        self._arguments |= augment_settings
        dataset = {
            "input_shape": (sides[0], sides[-1], 3),
            "mean": np.ravel(0.0 if mean is None else mean).tolist(),
            "std": np.ravel(1.0 if std is None else std).tolist(),
        }
        if "s" in augment_settings:
            dataset["s"] = augment_settings.pop("s")
        layer = from_python({"dataset": dataset, "augment": augment_settings})
        given: Any = load_settings(PretrainSettings, [layer])
        self.settings = ResolvedAugment.of(given.augment, min(sides)).updated(views=views)
        self.count, self.strength, scale = views, given.dataset.s, self.settings.view_scale
        self.size = max(1, round(sides[0] * scale)), max(1, round(sides[-1] * scale))
        if self.settings.quarter_turns and self.size[0] != self.size[1]:
            raise UserError("quarter_turns needs square views. Give size as one side.")
        if len({len(given.dataset.mean), len(given.dataset.std)} - {1}) > 1:
            raise UserError(
                "mean and std must each have one value, or as many as there are channels."
            )
        means, stds = (
            tuple(x.tolist()) for x in np.broadcast_arrays(given.dataset.mean, given.dataset.std)
        )
        self._preprocessing = Preprocessing((*self.size, len(means)), means, stds)
        # The paper's kernel is a tenth of the side; beyond three deviations it adds nothing.
        side, widest = min(self.size), math.ceil(3 * self.settings.blur_sigma[1])
        self.blur_radius = min(max(1, side // 20), widest, side - 1)
        self._squashes_long = True

    @classmethod
    def from_settings(
        cls, settings: ResolvedAugment, strength: float, preprocessing: Preprocessing
    ) -> Self:
        """The views that a run's settings describe, for an encoder's preprocessing."""
        size, mean, std = preprocessing.input_shape[:2], preprocessing.mean, preprocessing.std
        views = cls(size, mean=mean, std=std, s=strength, **dict(settings))
        views._squashes_long = bool(preprocessing.squash_above)
        return views

    def replace(self, **changes: Any) -> Self:
        """Gives a copy with some arguments changed, such as `size`, `views` or `crop_scale`."""
        unscaled: dict[str, Any] = {"view_scale": 1.0} if "size" in changes else {}
        views = type(self)(**self._arguments | unscaled | changes)
        views._squashes_long = self._squashes_long
        return views

    def compiled(self) -> Self:
        """Gives a copy whose transforms run under `torch.compile`."""
        twin = copy.copy(self)
        twin.apply = torch.compile(self.apply)  # type: ignore[method-assign]
        return twin

    def __call__(self, images: Image.Image | Tensor) -> tuple[Tensor, ...]:
        """Gives a tuple of views, or of batches of views."""
        pixels, seed = _as_pixels(images), int(torch.randint(2**62, (), device="cpu"))
        channels, given = pixels.values.shape[3], len(self._preprocessing.mean)
        if given not in (1, channels):
            raise UserError(
                f"mean and std have {given} values, and the image has {channels} channels. Give "
                "one value, or one for each channel of a tensor [C, H, W]."
            )
        views = self.make(pixels, (seed,)).unflatten(0, (-1, self.count)).unbind(dim=1)
        is_batch = isinstance(images, Tensor) and images.ndim == 4
        return tuple((view if is_batch else view[0]).contiguous() for view in views)

    def make(self, pixels: Pixels, key: Sequence[int], first_position: int = 0) -> Tensor:
        """Gives the normalised views `[N * views, C, h, w]`, with those of an image together.

        They depend only on `key` and on each image's position in the whole batch, so a run gets
        the same views after a resume and with any number of processes.
        """
        values, views = pixels.values, self.count
        parameters = self._draw(pixels, key, first_position).to(values.device)
        shape = (len(values) * views, values.shape[3], *self.size)
        result = torch.empty(shape, device=values.device, memory_format=torch.channels_last)
        chunk = len(values)
        if values.device.type == "cpu":
            chunk = max(1, _CHUNK_VALUES // (views * math.prod(shape[1:])))
        for start in range(0, len(values), chunk):
            stop = start + chunk
            chosen = parameters.rows(start * views, stop * views)
            made = self.apply(values[start:stop], pixels.bounds[start:stop], chosen)
            result[start * views : stop * views] = self._preprocessing.normalise_(made)
        return result

    def places(self, pixels: Pixels, key: Sequence[int], first_position: int) -> Tensor:
        """Gives `places_in_views` for the views that `make` gives with these arguments."""
        chosen = self._draw(pixels, key, first_position)
        places = places_in_views(chosen, self.count, pixels.values.shape[1:3])
        return places.to(pixels.values.device, non_blocking=pixels.values.is_cuda)

    def _draw(self, pixels: Pixels, key: Sequence[int], first_position: int) -> ViewParameters:
        sizes, shape = pixels.sizes, pixels.values.shape[1:]
        if self._squashes_long:  # as in evaluation. A large crop would not fit the true shape
            shorter, longer = np.sort(sizes).T[:, :, None]
            sizes = np.where(longer > LONG_ASPECT * shorter, longer, sizes)
        return draw_parameters(self.settings, self.strength, sizes, shape, key, first_position)

    def apply(self, values: Tensor, bounds: Tensor, chosen: ViewParameters) -> Tensor:
        """Applies drawn parameters to images `[N, H, W, C]`, which gives views in [0, 1]."""
        settings, bands = self.settings, values.shape[3]
        views = transforms.resample(values, chosen.box, chosen.flips, self.size)
        views = to_unit_(views, bounds)
        if settings.quarter_turns:
            for turns in (1, 2, 3):
                turn = partial(torch.rot90, k=turns, dims=(2, 3))
                views = _where(chosen.turns == turns, turn, views)
        if settings.jitter_probability and self.strength:
            weights = transforms.blend_weights(chosen.factors, chosen.order)
            for position in range(4):
                if bands > 1 and settings.hue:
                    due = chosen.jitter & (chosen.order[:, position] == HUE)
                    views = _where(due, transforms.shift_hue, views, chosen.hue)
                if position < 3:
                    views = transforms.blend_(views, weights[position])
        if settings.grey_probability and bands > 1:
            views = _where(chosen.grey, transforms.greyscale, views)
        if settings.blur_probability:
            blur = partial(transforms.blur, radius=self.blur_radius)
            views = _where(chosen.sigma > 0, blur, views, chosen.sigma)
        return views


def _as_pixels(images: Image.Image | Tensor) -> Pixels:
    """A PIL image, a tensor [C, H, W] or a batch [N, C, H, W], in the form that training has."""
    if isinstance(images, Image.Image):
        is_plain = images.mode in ("L", "RGB", "I;16", "I", "F")
        array = np.array(images if is_plain else images.convert("RGB"))
        images = torch.from_numpy(np.atleast_3d(array)).permute(2, 0, 1)
    if not isinstance(images, Tensor) or images.ndim not in (3, 4) or not images.numel():
        given = list(images.shape) if isinstance(images, Tensor) else type(images).__name__
        raise UserError(
            f"PairedViews got {given}. Give a PIL image, or a tensor [C, H, W] or [N, C, H, W]."
        )
    if images.shape[-1] <= 4 < images.shape[-3]:
        raise UserError(f"PairedViews got {list(images.shape)}. Put the channels first: [C, H, W].")
    white = _WHITE_LEVELS.get(images.dtype)
    # Only a CPU is checked, since a GPU would have to wait. Resizing may overshoot a little.
    if not white and images.is_cpu and not -0.25 <= images.min() <= images.max() <= 1.25:
        raise UserError(
            f"PairedViews got {images.dtype} values from {images.min():g} to {images.max():g}. "
            "Give uint8, or floats in [0, 1], and normalise through its own mean and std."
        )
    values = images.detach().as_subclass(Tensor).reshape(-1, *images.shape[-3:]).permute(0, 2, 3, 1)
    bounds = torch.tensor([0.0, white or 1.0], device=values.device).expand(len(values), 2)
    return Pixels(values, bounds, np.tile(values.shape[1:3], (len(values), 1)))


def eval_view(pixels: Pixels, preprocessing: Preprocessing) -> Tensor:
    """An encoder's input, without augmentation."""
    return preprocessing.normalise_(center_view(pixels, preprocessing))


def center_view(pixels: Pixels, preprocessing: Preprocessing) -> Tensor:
    """What evaluation sees, [B, C, h, w] in [0, 1] and not yet normalised."""
    values, size = pixels.values, preprocessing.input_shape[:2]
    stored = values.shape[1:3]
    # Without a stored size, decoding has already cut out the centre.
    box = torch.tensor([[0.0, 0.0, *stored]]).expand(len(values), 4)
    if preprocessing.stored_size:
        box = center_boxes(pixels.sizes, stored, preprocessing)
    if stored == size and np.all(box[:, 2:].numpy() == size):
        views = values.permute(0, 3, 1, 2).to(torch.float32, copy=True)
    else:
        flips = torch.zeros(len(values), 2, dtype=torch.bool, device=values.device)
        views = transforms.resample(values, box.to(values.device), flips, size)
    return to_unit_(views, pixels.bounds).contiguous(memory_format=torch.channels_last)


def to_unit_(views: Tensor, bounds: Tensor) -> Tensor:
    """Scales views in place, so that their images' bounds become 0 and 1."""
    low, high = bounds.repeat_interleave(len(views) // len(bounds), dim=0).T[..., None, None, None]
    return views.sub_(low).div_(high - low)


def _where(
    chosen: Tensor, operation: Callable[..., Tensor], views: Tensor, *parameters: Tensor
) -> Tensor:
    """Applies an operation to the chosen views only."""
    if not transforms.is_eager_cpu(views):
        # Fixed shapes keep a GPU from waiting for the host, and compile to one kernel.
        return torch.where(chosen[:, None, None, None], operation(views, *parameters), views)
    rows = chosen.nonzero()[:, 0]
    if len(rows) == 0:
        return views
    changed = operation(views.index_select(0, rows), *(values[rows] for values in parameters))
    views.numpy()[rows.numpy()] = changed.numpy()  # copies whole rows, unlike index_copy_
    return views
