"""Start-up and memory at 50,000 and 500,000 images, and the time to index a million paths."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import simclr
from benchmarks.measuring import in_new_process, memory, scratch, show, timed
from benchmarks.samples import write_photos
from simclr.config.dataset import DatasetSettings
from simclr.engine.run import Run
from simclr.ingest.dispatch import open_manifest

# The smallest network and views, so that the epochs are mostly data.
LIGHT = {"model.width": 8, "augment.view_scale": 0.125, "model.head_layers": 1, "batch_size": 1024}


def start_up(folder: Path) -> float:
    with redirect_stdout(sys.stderr):
        return timed(lambda: simclr.pretrain(LIGHT, data=folder, out=folder.parent, dry_run=True))[
            0
        ]


def memory_by_epoch(folder: Path) -> list[float]:
    peaks, train = [0.0] * 2, Run._take_step

    def watched(run: Run, *arguments: Any) -> dict[str, float]:
        epoch = int(len(peaks) * run.clock.progress)
        peaks[epoch] = max(peaks[epoch], memory("RssAnon"))
        return train(run, *arguments)

    with patch.object(Run, "_take_step", watched), redirect_stdout(sys.stderr):
        simclr.pretrain(LIGHT, data=folder, out=folder.parent / "run", epochs=len(peaks))
    return peaks


def index_a_million(folder: Path, count: int) -> float:
    """The list names real files: each of `folder`'s, through as many links as it takes."""
    for link in range(10**6 // count):
        (folder.parent / f"link{link}").symlink_to(folder)
    rows = (
        f"link{n // count}/{n % count // 1000}/{n % count}.jpg,c{n % 10}\n" for n in range(10**6)
    )
    (listing := folder.parent / "list.csv").write_text("path,label\n" + "".join(rows))
    return timed(lambda: open_manifest(DatasetSettings(source=str(listing))))[0]


def main() -> None:
    rows = []
    for count in (50_000, 500_000):
        with scratch() as root:
            folder = write_photos(root / "images", count, 32, 32)
            seconds = [f"{in_new_process(start_up, folder):.1f} s" for _ in ("first", "later")]
            peaks = ", ".join(f"{peak:.2f}" for peak in in_new_process(memory_by_epoch, folder))
            rows.append([f"{count:,}", *seconds, peaks])
            if count == 500_000:
                print(f"A list of a million paths: {index_a_million(folder, count):.1f} s\n")
    show(["images", "first start", "later starts", "GB outside the cache, by epoch"], rows)


if __name__ == "__main__":
    main()
