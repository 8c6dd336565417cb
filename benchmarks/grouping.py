"""Shows the groups that names and pixels give each data set, and the splits that follow.

    python -m benchmarks.grouping SOURCE... [--truth REGEX]

`--truth` matches the part of a training image's path that tells its real group. `divided` then
counts the real groups that lie on both sides of the validation split.
"""

import argparse
import re
from pathlib import Path

import numpy as np

from benchmarks.measuring import timed
from benchmarks.near_copies import CROPPED, WHOLE
from simclr.config.dataset import DatasetSettings
from simclr.data.image_set import open_images
from simclr.data.related import related_names
from simclr.data.splits import training_and_validation
from simclr.ingest.dispatch import open_manifest


def measure(source: Path, groups: str, truth: str | None) -> dict[str, object]:
    settings = DatasetSettings(source=str(source.resolve()), valid_size=0.2, cache=False)
    settings = settings.updated(groups=groups)
    images, other = (open_images(open_manifest(settings), x, settings) for x in (WHOLE, CROPPED))
    splits, strata = images.splits, images.strata
    parts = training_and_validation(
        images.manifest, splits, splits.train, strata, settings, images.copies
    )
    found: dict[str, object] = {
        "groups": len(images.related),
        "grouped images": sum(map(len, images.related)),
        "train, validation, test": [*map(len, parts), len(splits.test)],
        "their classes": [len(np.unique(strata[rows])) for rows in (*parts, splits.test)],
        "same for two encoders": images.related == other.related,
        "seconds": round(timed(lambda: related_names(images.store, strata, settings))[0], 2),
    }
    if truth:
        matches = ((re.search(truth, name) for name in images.names(rows)) for rows in parts)
        train, valid = ({match[0] for match in side if match} for side in matches)
        found["divided"] = f"{len(train & valid)} of {len(train | valid)}"
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", type=Path)
    parser.add_argument("--truth")
    given = parser.parse_args()
    for source in given.sources:
        for groups in ("none", "auto"):
            print(source.name, f"dataset.groups={groups}", measure(source, groups, given.truth))


if __name__ == "__main__":
    main()
