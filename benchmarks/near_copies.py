"""How many altered copies of training images are found, and how many other images are flagged."""

import argparse
import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance

import simclr
from benchmarks.measuring import show
from feature_eval._probing.examples import Examples
from feature_eval._shared.near_copies import near_copies

TRAIN, OTHERS, COPIES = 2000, 1000, 100


def resaved(image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "jpeg", quality=75)
    return Image.open(file)


def cropped(image: Image.Image) -> Image.Image:
    x, y = (round(0.03 * side) for side in image.size)
    return image.crop((x, y, image.width - x, image.height - y))


CHANGES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "JPEG 75": resaved,
    "resized to 3/4": lambda image: image.resize((image.width * 3 // 4, image.height * 3 // 4)),
    "3% off each edge": cropped,
    "10% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.1),
}


def flagged(train: torch.Tensor, *test: torch.Tensor) -> np.ndarray:
    def whole(features: torch.Tensor) -> Examples:
        return Examples(features, np.arange(len(features)), np.zeros(len(features)))

    return near_copies(whole(train), whole(torch.cat(test)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ckpt", required=True)
    parser.add_argument("--data", required=True, type=Path, help="a folder of class folders")
    given = parser.parse_args()
    encoder, files = simclr.load_encoder(given.ckpt), sorted(given.data.glob("*/*"))
    files = [files[at] for at in np.random.default_rng(0).permutation(len(files))]
    train, others = encoder.embed(files[:TRAIN]), encoder.embed(files[TRAIN : TRAIN + OTHERS])
    originals, cells = [Image.open(file).convert("RGB") for file in files[:COPIES]], []
    for change in CHANGES.values():
        copies = encoder.embed(list(map(change, originals)))
        cells.append(f"{flagged(train, copies, others)[:COPIES].mean():.0%}")
    cells.append(f"{flagged(train, others).sum()} of {len(others):,}")
    show([*CHANGES, "other images flagged"], [cells])


if __name__ == "__main__":
    main()
