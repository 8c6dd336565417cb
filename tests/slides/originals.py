"""Generated slides and scenes."""

import csv
from pathlib import Path

import numpy as np
import rasterio
import tifffile
from support import call

APERIO = "Aperio|AppMag = 20|MPP = 0.499"
NORTH_UP = rasterio.Affine(10, 0, 500_000, 0, -10, 4_600_000)


def stained(height, width, colour=(190, 110, 170), noise=20, seed=0):
    pixels = np.random.default_rng(seed).normal(colour, noise, (height, width, 3))
    return pixels.clip(0, 255).astype(np.uint8)


def write_slide(path, pixels, description=APERIO, levels=(1,), unscanned=(), **options):
    """`unscanned` counts the stored blocks of 32 pixels that are missing."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as tiff:
        for step in levels:
            level = pixels[::step, ::step]
            starts = [range(0, side, 32) for side in level.shape[:2]]
            blocks = [level[y : y + 32, x : x + 32] for y in starts[0] for x in starts[1]]
            tiff.write(
                (None if at in unscanned else block for at, block in enumerate(blocks)),
                shape=level.shape,
                dtype=np.uint8,
                tile=(32, 32),
                compression="zlib",
                description=description,
                metadata=None,
                **options,
            )
    return path


def write_scene(path, pixels, mask=None, **profile):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    shape = dict(zip(("count", "height", "width"), pixels.shape, strict=True))
    profile = {"crs": "EPSG:32633", "transform": NORTH_UP} | profile
    with rasterio.open(path, "w", driver="GTiff", dtype=pixels.dtype, **shape, **profile) as scene:
        scene.write(pixels)
        if mask is not None:
            scene.write_mask(mask)
    return path


def bands(count, height, width, dtype=np.uint16, seed=0):
    return np.random.default_rng(seed).uniform(1, 250, (count, height, width)).astype(dtype)


def rows_of(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def cut(data, *settings, out="out"):
    assert call("simclr.tile", "--data", data, "--out", out, "tile_size=32", *settings) == 0
    return rows_of(f"{out}/tiles.csv")


def corners(rows):
    return [(int(row["x"]), int(row["y"])) for row in rows]
