"""Images a second on one core, from photo-sized JPEGs to 224 px, beside lightly's loader."""

from pathlib import Path

import numpy as np
import torch

from benchmarks.measuring import scratch, show, timed
from benchmarks.samples import write_photos
from simclr.augment.views import PairedViews
from simclr.config.dataset import DatasetSettings
from simclr.config.schema import ResolvedAugment
from simclr.data.auto_preprocessing import open_for_training
from simclr.data.image_set import in_batches
from simclr.ingest.dispatch import open_manifest
from simclr.io.processes import reusing_freed_memory

COUNT, BATCH, SIDE, PHOTO = 256, 32, 224, (2048, 1536)


def lightly_rate(folder: Path) -> float:
    from lightly.data import LightlyDataset
    from lightly.transforms import SimCLRTransform

    dataset = LightlyDataset(str(folder), transform=SimCLRTransform(SIDE))
    loader = torch.utils.data.DataLoader(dataset, BATCH, shuffle=True)
    return COUNT / timed(lambda: sum(1 for _ in loader))[0]


def our_rates(folder: Path, cache: bool) -> tuple[float, float, float]:
    """Of the first pass, of handing batches over, and of that with views made on this core."""
    settings = DatasetSettings(source=str(folder), cache=cache, num_workers=0)
    opening, images = timed(
        lambda: open_for_training(open_manifest(settings), settings, SIDE, None)
    )
    augment = ResolvedAugment(view_scale=1, crop_scale=(0.08, 1), blur_probability=0.5)
    views = PairedViews.from_settings(augment, 1, images.preprocessing)
    batches = in_batches(np.random.default_rng(0).permutation(COUNT), BATCH)
    handing = timed(lambda: sum(1 for _ in images.load(batches)))[0]
    loaded = zip(batches, images.load(batches), strict=True)
    viewing = timed(lambda: [views.make(p, r.tolist()).shape for r, p in loaded])[0]
    return COUNT / opening, COUNT / handing, COUNT / viewing


@reusing_freed_memory()  # as in a run, and for both sides
def main() -> None:
    torch.set_num_threads(1)
    with scratch() as root:
        folder = write_photos(root / "photos", COUNT, *PHOTO)
        size = (folder / "0/0.jpg").stat().st_size
        print(f"{COUNT} JPEGs of {PHOTO[0]} x {PHOTO[1]}, {size / 1e6:.1f} MB each\n")
        theirs, cached, streamed = (
            lightly_rate(folder),
            our_rates(folder, True),
            our_rates(folder, False),
        )
    rates = {
        "lightly's loader, with its views": theirs,
        "from the cache, handed to the device": cached[1],
        "from the cache, with views made on this core": cached[2],
        "streaming, handed to the device": streamed[1],
        "streaming, with views made on this core": streamed[2],
        "building the cache, once": cached[0],
    }
    rows = [[name, f"{rate:,.0f}", f"{rate / theirs:,.1f}"] for name, rate in rates.items()]
    show(["", "images/s", "ratio"], rows)


if __name__ == "__main__":
    main()
