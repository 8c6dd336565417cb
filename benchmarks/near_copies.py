"""Plants altered copies of images, and counts those that are detected and the false alarms.

By default it measures the detector that works within one data set. With --ckpt it measures the
sketches, with which a saved model recognises its training images in other data.
"""

import argparse
from collections.abc import Callable
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import simclr
from benchmarks.measuring import scratch, show
from simclr.config.dataset import DatasetSettings
from simclr.data.history import resembles
from simclr.data.image_set import ImageSet, open_images
from simclr.ingest.dispatch import open_manifest
from simclr.preprocessing import Preprocessing

COPIES = 50  # of each kind
# With --ckpt: the training images, the new test images, and the copies of each kind among those.
FITTED, NEW, LEAKED = 400, 300, 20
# The detector should agree between an encoder of small whole images and one of central crops.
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


def images_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("*") if file.suffix in (".jpg", ".jpeg", ".png"))


def plant(originals: list[Path], folder: Path) -> list[Path]:
    """Saves a copy of each image, cycling through the kinds of change."""
    copies = [folder / f"{number}.jpg" for number in range(len(originals))]
    for original, copy, (change, quality) in zip(originals, copies, cycle(KINDS.values())):
        change(Image.open(original).convert("RGB")).save(copy, quality=quality)
    return copies


def by_kind(is_found: np.ndarray) -> list[str]:
    return [f"{is_found[kind :: len(KINDS)].mean():.0%}" for kind in range(len(KINDS))]


def measure_within(data: Path, pictures: Path | None) -> list[str]:
    files = images_in(data)
    originals = np.random.default_rng(0).permutation(len(files))[: len(KINDS) * COPIES]
    with scratch() as folder:
        planted = plant([files[row] for row in originals], folder)
        images = opened(files + planted, WHOLE)
        families, other = images.families, opened(files + planted, CROPPED).families
    is_found = families[originals] == families[len(files) :]
    own, digests = families[: len(files)], images.store.facts["pixels"][: len(files)]
    is_joined = own != np.arange(len(files))
    near = np.flatnonzero(is_joined & (digests != digests[own]))
    if pictures and len(near):
        pairs = [(files[own[row]], files[row]) for row in near[:60]]
        draw_pairs(pairs, pictures / f"{data.name}.png")
    largest, differing = np.bincount(own).max(), (families != other).sum()
    counts = (len(files), is_joined.sum() - len(near), len(near), largest, differing)
    return [data.name, *by_kind(is_found), *(f"{count:,}" for count in counts)]


def measure_across(data: Path, ckpt: str) -> list[str]:
    """Scores a linear probe on new test images mixed with copies of its training images."""
    encoder, random = simclr.load_encoder(ckpt), np.random.default_rng(0)
    fitted, new = (
        [files[row] for row in random.permutation(len(files))[:count]]
        for files, count in ((images_in(data / "train"), FITTED), (images_in(data / "test"), NEW))
    )
    originals = fitted[: len(KINDS) * LEAKED]
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    probe.fit(encoder.embed(fitted).numpy(), [file.parent.name for file in fitted])
    with scratch() as folder:
        test = new + plant(originals, folder)
        is_dropped = resembles(opened(test, WHOLE).sketches, opened(fitted, WHOLE).sketches)
        predicted = probe.predict(encoder.embed(test).numpy())
    is_right = predicted == np.array([file.parent.name for file in new + originals])
    false_alarms, is_found = np.split(is_dropped, [len(new)])
    scores = (is_right[: len(new)], is_right[~is_dropped], is_right)
    counts = (f"{is_found.mean():.0%}", f"{false_alarms.sum()} of {len(new)}")
    return [data.name, *by_kind(is_found), *counts, *(f"{100 * x.mean():.1f}" for x in scores)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, help="folders of images")
    parser.add_argument("--pictures", type=Path, help="a folder for the data's own near-copies")
    parser.add_argument("--ckpt", help="an encoder; each folder then needs train/ and test/")
    given = parser.parse_args()
    if given.ckpt:
        scores = ["top-1 on new images", "with sketches", "without"]
        header = ["data", *KINDS, "all kinds", "false alarms", *scores]
        show(header, [measure_across(data, given.ckpt) for data in given.data])
        return
    own = ["images", "own exact copies", "own near-copies", "largest family"]
    header = ["data", *KINDS, *own, "differ for another encoder"]
    show(header, [measure_within(data, given.pictures) for data in given.data])


if __name__ == "__main__":
    main()
