"""How many planted copies are found, by kind, and how many other images are taken for copies."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from benchmarks.measuring import scratch, show
from simclr.config.dataset import DatasetSettings
from simclr.data.image_set import ImageSet, open_images
from simclr.ingest.dispatch import open_manifest
from simclr.preprocessing import Preprocessing

COPIES = 50  # of each kind
# One decodes whole images to a small size, and the other cuts out their centres.
WHOLE = Preprocessing((32, 32, 3), (0.0,), (1.0,), stored_size=(48, 48))
CROPPED = Preprocessing((224, 224, 3), (0.0,), (1.0,), center_crop=0.875)


def scaled(image: Image.Image, factor: float) -> Image.Image:
    return image.resize((round(image.width * factor), round(image.height * factor)))


def brighter(image: Image.Image, factor: float) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(factor)


# Each change, and the JPEG quality that it is saved at.
KINDS: dict[str, tuple[Callable[[Image.Image], Image.Image], int]] = {
    "JPEG 75": (lambda image: image, 75),
    "JPEG 40": (lambda image: image, 40),
    "3/4 size": (lambda image: scaled(image, 0.75), 90),
    "1/2 size": (lambda image: scaled(image, 0.5), 90),
    "224 x 224": (lambda image: image.resize((224, 224)), 90),
    "mirrored": (ImageOps.mirror, 90),
    "turned": (lambda image: image.rotate(90, expand=True), 90),
    "15% brighter": (lambda image: brighter(image, 1.15), 90),
    "40% brighter": (lambda image: brighter(image, 1.4), 90),
    "gamma 0.7": (lambda image: image.point(lambda x: round(255 * (x / 255) ** 0.7)), 90),
    "all at once": (lambda image: brighter(ImageOps.mirror(scaled(image, 0.75)), 1.2), 75),
}


def opened(files: list[Path], preprocessing: Preprocessing) -> ImageSet:
    with scratch() as folder:
        (folder / "list.txt").write_text("".join(f"{file.resolve()}\n" for file in files))
        settings = DatasetSettings(source=str(folder / "list.txt"), cache=False)
        return open_images(open_manifest(settings, None), preprocessing, settings)


def draw_pairs(pairs: list[tuple[Path, Path]], out: Path, side: int = 128, across: int = 6) -> None:
    sheet = Image.new("RGB", (across * (2 * side + 8), -(-len(pairs) // across) * (side + 8)))
    for number, pair in enumerate(pairs):
        x, y = number % across * (2 * side + 8), number // across * (side + 8)
        for place, file in enumerate(pair):
            sheet.paste(Image.open(file).resize((side, side)), (x + place * side, y))
    out.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(out)


def measure(data: Path, pictures: Path | None) -> list[str]:
    files = sorted(file for file in data.rglob("*") if file.suffix in (".jpg", ".jpeg", ".png"))
    originals = np.random.default_rng(0).permutation(len(files))[: len(KINDS) * COPIES]
    with scratch() as folder:
        planted = [folder / f"{number}.jpg" for number in range(len(originals))]
        for number, row in enumerate(originals):
            change, quality = list(KINDS.values())[number % len(KINDS)]
            change(Image.open(files[row]).convert("RGB")).save(planted[number], quality=quality)
        images = opened(files + planted, WHOLE)
        families, other = images.families, opened(files + planted, CROPPED).families
    is_found = families[originals] == families[len(files) :]
    own, digests = families[: len(files)], images.store.facts["pixels"][: len(files)]
    is_joined = own != np.arange(len(files))
    near = np.flatnonzero(is_joined & (digests != digests[own]))
    if pictures and len(near):
        pairs = [(files[own[row]], files[row]) for row in near[:60]]
        draw_pairs(pairs, pictures / f"{data.name}.png")
    shares = (f"{is_found[kind :: len(KINDS)].mean():.0%}" for kind in range(len(KINDS)))
    largest, differing = np.bincount(own).max(), (families != other).sum()
    counts = (len(files), is_joined.sum() - len(near), len(near), largest, differing)
    return [data.name, *shares, *(f"{count:,}" for count in counts)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, help="folders of images")
    parser.add_argument("--pictures", type=Path, help="a folder for the data's own near-copies")
    given = parser.parse_args()
    own = ["images", "own exact copies", "own near-copies", "largest family"]
    header = ["data", *KINDS, *own, "differ for another encoder"]
    show(header, [measure(data, given.pictures) for data in given.data])


if __name__ == "__main__":
    main()
