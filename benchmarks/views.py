"""Views a second on one core, beside lightly's SimCLRTransform with the same settings."""

import numpy as np
import torch

from benchmarks.measuring import median_seconds, show
from benchmarks.samples import photo
from simclr.augment.views import PairedViews
from simclr.config.schema import ResolvedAugment
from simclr.io.processes import reusing_freed_memory
from simclr.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Pixels, Preprocessing

BATCH = 128


@reusing_freed_memory()  # as in a run, and for both sides
def compare(side: int, blur: float) -> list[str]:
    from lightly.transforms import SimCLRTransform

    pictures = [photo(side, side, seed) for seed in range(BATCH)]
    transform = SimCLRTransform(
        side, cj_strength=1, min_scale=0.08, random_gray_scale=0.2, gaussian_blur=blur
    )
    settings = ResolvedAugment(
        view_scale=1, crop_scale=(0.08, 1), grey_probability=0.2, blur_probability=blur
    )
    views = PairedViews.from_settings(
        settings, 1, Preprocessing((side, side, 3), IMAGENET_MEAN, IMAGENET_STD)
    )
    bounds = torch.tensor([[0.0, 255.0]] * BATCH)
    pixels = Pixels(torch.from_numpy(np.array(pictures)), bounds, np.full((BATCH, 2), side))
    steps = iter(range(10**6))
    ours = 2 * BATCH / median_seconds(lambda: views.make(pixels, (next(steps),)))
    theirs = 2 * BATCH / median_seconds(lambda: [transform(picture) for picture in pictures])
    return [f"{side} px", f"{blur:g}", f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.1f}"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    cases = [(32, 0.0), (32, 0.5), (96, 0.5), (224, 0.5)]
    show(["size", "chance of blur", "ours", "lightly", "ratio"], [compare(*case) for case in cases])
