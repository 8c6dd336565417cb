"""Compares the tile command's speed with a plain OpenSlide loop, and measures its peak memory."""

import argparse
import math
import shutil
import subprocess
import sys
import time
from pathlib import Path

import imagecodecs
import numpy as np
import openslide
import tifffile

from benchmarks.measuring import scratch, show, timed
from benchmarks.samples import photo

TILE, STORED, GLASS, TISSUE_SHARE = 224, 256, 243, 0.3
# The command works in threads, so its one process holds all its memory.
_MEASURED = """
import re, sys
from simclr.tile import main
assert main(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def write_slide(path: Path, side: int) -> Path:
    """Writes a 20x Aperio slide with a vertical strip of tissue, so all rows cost the same."""
    if path.exists():
        return path
    noise = np.random.default_rng(0).normal(GLASS, 1.5, (STORED, STORED, 3))
    stained = [np.asarray(photo(STORED, STORED, seed)) * (1, 0.6, 0.9) for seed in range(16)]
    glass, *tissue = (imagecodecs.jpeg_encode(np.uint8(each), 85) for each in (noise, *stained))
    draft = path.with_suffix(".partial")
    with tifffile.TiffWriter(draft, bigtiff=True) as tiff:
        for level in (side, side // 4, side // 16):
            count = math.ceil(level / STORED)
            gaps = abs((np.arange(count) + 0.5) * STORED - level / 2) - STORED / 2
            is_tissue = gaps < TISSUE_SHARE * level / 2
            tiff.write(
                (tissue[at % 16] if is_tissue[at % count] else glass for at in range(count**2)),
                shape=(level, level, 3),
                dtype=np.uint8,
                tile=(STORED, STORED),
                compression="jpeg",
                photometric="ycbcr",
                description="Aperio|AppMag = 20|MPP = 0.5",
                metadata=None,
            )
    return draft.rename(path)


def ours(slide: Path, out: Path, *settings: str) -> tuple[float, float, float]:
    """Returns tile positions per second (with start-up), the fraction kept, and the peak GB."""
    command = [sys.executable, "-c", _MEASURED, "--data", str(slide), "--out", str(out), *settings]
    seconds, output = timed(lambda: subprocess.check_output(command, text=True))
    kept = len((out / "tiles.csv").read_text().splitlines()) - 1
    places = (openslide.OpenSlide(slide).dimensions[0] // TILE) ** 2
    shutil.rmtree(out)
    return places / seconds, kept / places, int(output.split()[-1]) * 1024 / 1e9


def plain_rate(slide: Path, out: Path, suffix: str, keep_all: bool, seconds: float) -> float:
    """Returns tile positions per second, over as many whole rows as fit in the time."""
    out.mkdir()
    opened, started, places = openslide.OpenSlide(slide), time.perf_counter(), 0
    starts = range(0, opened.dimensions[0] - TILE + 1, TILE)
    for y in starts:
        for x in starts:
            tile = opened.read_region((x, y), 0, (TILE, TILE)).convert("RGB")
            if keep_all or (np.asarray(tile)[..., 1] < 220).mean() >= 0.1:
                tile.save(out / f"{x}_{y}{suffix}")
        places += len(starts)
        if (elapsed := time.perf_counter() - started) > seconds:
            break
    shutil.rmtree(out)
    return places / elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=40_000, help="of the slide, in pixels")
    parser.add_argument("--slides", type=Path, help="a folder to keep the slides in, for reuse")
    parser.add_argument("--seconds", type=float, default=6, help="for each plain loop")
    given, rows = parser.parse_args(), []
    tenth = round(given.side / math.sqrt(10))
    with scratch() as root:
        (folder := given.slides or root).mkdir(parents=True, exist_ok=True)
        for side, keep_all in ((given.side, False), (tenth, False), (tenth, True)):
            slide = write_slide(folder / f"{side}.svs", side)
            rate, kept, peak = ours(slide, root / "out", f"min_cover={0 if keep_all else 'auto'}")
            row = [f"{side:,}", f"{kept:.0%}", f"{peak:.2f}", f"{rate:,.0f}"]
            for suffix in (".png", ".jpg"):
                plain = plain_rate(slide, root / "out", suffix, keep_all, given.seconds)
                row += [f"{plain:,.0f}", f"{rate / plain:.1f}"]
            rows.append(row)
    show(["side", "kept", "peak GB", "places/s", "loop, PNG", "ratio", "loop, JPEG", "ratio"], rows)


if __name__ == "__main__":
    main()
