"""Images for the benchmarks that are given no folder."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from simclr.ingest.arrays import BUNDLED


def photo(width: int, height: int, seed: int) -> Image.Image:
    """Noise at several scales, which compresses about as a photograph does."""
    generator, total = np.random.default_rng(seed), np.zeros((height, width, 3), np.float32)
    for cell, share in ((128, 0.55), (16, 0.3), (3, 0.15)):
        noise = generator.integers(
            256, size=(height // cell + 2, width // cell + 2, 3), dtype=np.uint8
        )
        total += share * np.asarray(Image.fromarray(noise).resize((width, height)))
    return Image.fromarray(total.astype(np.uint8))


def write_photos(folder: Path, count: int, width: int, height: int) -> Path:
    """Sixteen different JPEGs, repeated, a thousand to a subfolder."""
    files = [io.BytesIO() for _ in range(16)]
    for seed, file in enumerate(files):
        photo(width, height, seed).save(file, "JPEG", quality=90)
    for number in range(count):
        if number % 1000 == 0:
            (folder / str(number // 1000)).mkdir(parents=True)
        (folder / f"{number // 1000}/{number}.jpg").write_bytes(files[number % 16].getvalue())
    return folder


def write_bundled(folder: Path) -> Path:
    arrays = np.load(BUNDLED)
    for split in ("train", "test"):
        pairs = zip(arrays[f"{split}_images"], arrays[f"{split}_labels"], strict=True)
        for number, (pixels, label) in enumerate(pairs):
            (folder / split / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).convert("RGB").save(folder / f"{split}/{label}/{number}.png")
    return folder
