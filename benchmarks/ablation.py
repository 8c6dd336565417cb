"""`fast`, or the fair peer, with one part changed at a time, on held-out training images."""

import argparse
import sys
from pathlib import Path

from torchvision.datasets import ImageFolder

from benchmarks.contestants import Ours, cells, contest
from benchmarks.judge import Judge
from benchmarks.measuring import default_device, scratch, show
from benchmarks.peer import Peer

CHANGES = {
    "fast": "",
    "two-views": "augment.views=2",
    "weaker-views": "dataset.s=0.5 augment.crop_scale=0.3,1",
    "adam": "optimizer=adam",
    "full-size-views": "augment.view_scale=1",
    "no-roots": "model.readout=mirrored",
    "last-layer-only": "model.readout=last",
    "no-learning": "learning_rate=1e-9",  # BatchNorm still gathers its statistics
}
PARTS = {"train": (1, 2, 3, 4), "labelled": (1,), "held": (0,)}
UNWATCHED = "--config fast dataset.labels=none monitor.enabled=false"
ROWS: dict[str, Ours | Peer] = {
    **{name: Ours(f"{UNWATCHED} {change}") for name, change in CHANGES.items()},
    "peer": Peer(),
    **{f"peer-width-{width}": Peer(width=width) for width in (32, 48)},
    **{f"peer-rate-{rate:g}": Peer(rate=rate) for rate in (3e-4, 3e-3)},
    **{f"peer-views-{scale:g}": Peer(view_scale=scale) for scale in (0.5, 0.75)},
}


def link_split(data: Path, folder: Path) -> None:
    """By each training image's place among ten. The test split is not read."""
    for number, (name, label) in enumerate(ImageFolder(data / "train").samples):
        for part in (part for part, places in PARTS.items() if number % 10 in places):
            link = folder / part / str(label) / Path(name).name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(Path(name).resolve())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="with class folders in train/")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(CHANGES))
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--side", type=int, default=32)
    given, rows = parser.parse_args(), []
    with scratch() as data:
        link_split(given.data, data)
        judge = Judge(data / "labelled", data / "held", given.side, default_device())
        for name in given.rows:
            seeds = range(given.seeds)
            outcomes = [contest(ROWS[name], data, given.minutes, seed, judge) for seed in seeds]
            rows.append([name, *cells(outcomes)[1:]])
            print(rows[-1], file=sys.stderr)
    show(["", "views/s", "validation top-1"], rows)


if __name__ == "__main__":
    main()
