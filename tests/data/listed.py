"""Sources that are only listed, so that their images may be empty files."""

import csv
from pathlib import Path

from simclr.config.dataset import DatasetSettings
from simclr.ingest.dispatch import open_manifest, with_absolute_paths


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def manifest_of(source, **dataset):
    return open_manifest(with_absolute_paths(DatasetSettings(source=source, **dataset)))


def listing(**columns):
    """Writes l.csv, and an empty image for each row unless the paths are given."""
    if "path" not in columns:
        columns["path"] = [f"{row}.png" for row in range(len(next(iter(columns.values()))))]
        touch(*columns["path"])
    with Path("l.csv").open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return "l.csv"


def said(holder):
    """The notes of a manifest or an image set, as one text."""
    return "\n".join(note.text for note in holder.notes)
