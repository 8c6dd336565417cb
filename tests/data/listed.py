"""Sources that are only listed, so that their images may be empty files."""

from pathlib import Path

from simclr._config.dataset import DatasetSettings
from simclr._data.sources.dispatch import open_catalog, with_absolute_paths


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def catalog_of(source, **dataset):
    return open_catalog(with_absolute_paths(DatasetSettings(source=source, **dataset)))
