"""Shows how a source was read, so that a misreading is seen before any work is done."""

import numpy as np

from simclr._console import notice, table
from simclr._data.images import ImageSet
from simclr._data.sources.catalog import TEST

_MOST_CLASSES = 12


def show_overview(images: ImageSet, source: str) -> None:
    splits, classes = images.splits.named(), images.classes
    # The first row counts the images without a class.
    counts = np.array(
        [
            np.bincount(images.labels[rows] + 1, minlength=len(classes) + 1)
            for rows in splits.values()
        ]
    ).T
    if images.catalog.is_multilabel and (sets := images.catalog.label_sets):
        has = np.c_[images.strata < 0, sets.marks == 1, (sets.marks == 0).all(axis=1)]
        has = has[:, : None if has[:, -1].any() else -1]
        classes = [*sets.classes, "none of these"][: has.shape[1] - 1]
        counts = np.array([has[rows].sum(axis=0) for rows in splits.values()]).T
    lines = list(zip(classes[:_MOST_CLASSES], counts[1:], strict=False))
    if rest := len(classes[_MOST_CLASSES:]):
        lines.append((f"{rest:,} more classes", counts[-rest:].sum(axis=0)))
    numbered = np.array([np.isfinite(images.targets[rows]).sum() for rows in splits.values()])
    if not classes and numbered.any():
        lines.append(("with a number", numbered))
        counts[0] -= numbered
    if counts[0].any():
        lines.append(("no label", counts[0]))
    is_made = bool(len(images.splits.made_test))
    header = ["", *(name + " (made)" * (name == TEST and is_made) for name in splits)]
    cells = ([name, *(f"{count:,}" for count in row)] for name, row in lines)
    notice(f"read {source} as\n{table([header, *cells])}")
