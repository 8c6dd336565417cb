"""Groups from folders, as where each slide's tiles lie in a folder of their own."""

import os
import posixpath
import re
from collections import Counter, defaultdict

from simclr._config.dataset import DatasetSettings
from simclr._console import notice, some, warn
from simclr._data.sources.archives import TAR_SUFFIXES
from simclr._data.sources.catalog import TRAIN, Catalog, FileReader, is_image_path
from simclr._errors import UserError

# A folder may go on in the next shard.
_SHARD = re.compile(rf"^.*?({'|'.join(map(re.escape, TAR_SUFFIXES))})/", re.IGNORECASE)


def set_groups(catalog: Catalog, settings: DatasetSettings) -> None:
    if settings.groups == "none":
        catalog.groups = None
    elif settings.groups == "folder":
        _group_by_folder(catalog, settings)
    elif catalog.labels and not catalog.groups and (folders := _folders(catalog)):
        _warn_of_subfolders(catalog, folders)


def _folders(catalog: Catalog) -> list[str] | None:
    """None for rows of arrays and tables, which are not files."""
    names, are_files = catalog.names, isinstance(catalog.reader, FileReader)
    if not (are_files or any(map(is_image_path, map(posixpath.basename, names)))):
        return None
    paths = [posixpath.dirname(name) for name in names]
    own = {path: posixpath.normpath(_SHARD.sub("", path, 1)) for path in set(paths)}
    return [own[path] for path in paths]


def _group_by_folder(catalog: Catalog, settings: DatasetSettings) -> None:
    if not (folders := _folders(catalog)):
        if settings.is_unlabeled_source:
            return
        raise UserError(
            "dataset.groups=folder needs image files, and these images are rows of an array or "
            "a table. Drop it. A table may have a column called group."
        )
    if catalog.groups:
        notice("the groups are the folders, as dataset.groups says, and not those of the column")
    source = str(settings.source)
    top = os.path.basename(source if os.path.isdir(source) else os.path.dirname(source))
    top += "/" * (top in folders or not top)
    catalog.groups = [top if folder == "." else folder for folder in folders]
    pairs = set(zip(catalog.labels or (), folders, strict=False))
    per_class = Counter(label for label, _ in pairs if label)
    if per_class and max(per_class.values()) == 1 and not catalog.splits:
        warn(
            "with dataset.groups=folder each class is a single group, so no split can hold a "
            "share of every class. The setting is for a layout such as class/slide/tile.png"
        )


def _warn_of_subfolders(catalog: Catalog, folders: list[str]) -> None:
    """Where each folder has several images of one class, and most classes have several folders."""
    splits = catalog.splits or [TRAIN] * len(folders)
    rows = zip(splits, catalog.labels or (), folders, strict=True)
    sizes = Counter((label, folder) for split, label, folder in rows if label and split == TRAIN)
    by_class = defaultdict(list)
    for label, folder in sizes:
        by_class[label].append(folder)
    divided = [own for own in by_class.values() if len(own) > 1]
    is_pure = len({folder for _, folder in sizes}) == len(sizes)
    if divided and is_pure and 2 * len(divided) >= len(by_class) and sizes.total() > len(sizes):
        warn(
            f"the images of a class lie in several folders, such as {some(divided[0], 2)}. If each "
            "is a slide, a scene or a patient, set dataset.groups=folder: otherwise its images "
            "land on both sides of a split, which inflates scores. If not, set dataset.groups=none"
        )
