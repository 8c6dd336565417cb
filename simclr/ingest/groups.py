"""Infers groups, such as patients and slides, whose images must all stay in one split."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.ingest.files import TAR_SUFFIXES, spread
from simclr.ingest.splits import (
    NUMBERED_BATCH,
    NUMBERED_GROUP,
    PATIENT_WORDS,
    is_container,
    parse_name,
)
from simclr.ingest.tables import USUAL_NAMES, column_marks, plain
from simclr.io.console import Notes, some
from simclr.io.errors import UserError
from simclr.labels import clean_names
from simclr.manifest import LEFT_OUT, TEST, TRAIN, UNLABELED, VALID, Manifest

# Readers add each possible source of groups as a column named with this prefix and its title.
ID_PREFIX = "id:"
_SLIDES = ("group", "slide", "wsi", "scene")
_NOUNS = (*PATIENT_WORDS, *_SLIDES, "lesion", "study", "exam", "accession", "specimen", "video")
# These need a word such as `id`, since alone they often name a class or a kind of image.
_NOUNS_WITH_ID = (
    *("person", "individual", "animal", "mouse", "plant", "family", "pat", "subj", "nodule"),
    *("examination", "series", "scan", "volume", "visit", "encounter", "session", "biopsy"),
    *("clip", "sequence", "seq", "recording", "track"),
)
_RANKED = (*_NOUNS, *_NOUNS_WITH_ID)
_ID = (
    "(?: ?(?:instance|submitter))? ?"
    "(?:u{0,2}id|identifier|no|nr|num|number|name|(?:bar)?code|key|idx|index)s?"
)
_TITLE = re.compile(
    rf"({'|'.join(_NOUNS)})|id ({'|'.join(_RANKED)})|(?:.* )?({'|'.join(_RANKED)}){_ID}"
)
# The shard's name at the start of a path. It is removed, since a folder can span shards.
_SHARD = re.compile(rf"^.*?({'|'.join(map(re.escape, TAR_SUFFIXES))})/", re.IGNORECASE)
_FEW = 5  # fewer names than this, without digits, are categories such as indoor and outdoor
_Place = tuple[str, str, str]  # an image's split, class and folder
_FOLDERS, TOP_FOLDER = "the folders", "their top folder"


def group_noun(title: str) -> str | None:
    """Returns what a column identifies: `patient` for `PatientID`, and None for `patient_age`."""
    match = _TITLE.fullmatch(" ".join(parse_name(title).words))
    noun = match[match.lastindex or 0] if match else None
    return None if noun == "group" and not is_stated(title) else noun  # not `age_group_id`


def is_stated(title: str) -> bool:
    """Whether a column has one of the documented names for groups, so that no guess is needed."""
    return plain(title) in USUAL_NAMES["group"]


def with_id_columns(manifest: Manifest, columns: Mapping[str, list[str] | None]) -> Manifest:
    """Adds columns that may identify groups, by their titles in the source."""
    return manifest.with_columns(**{ID_PREFIX + title: cells for title, cells in columns.items()})


def id_columns(manifest: Manifest) -> dict[str, list[str]]:
    columns: Mapping[str, Any] = manifest.columns
    return {x.removeprefix(ID_PREFIX): columns[x] for x in columns if x.startswith(ID_PREFIX)}


def with_groups(manifest: Manifest, settings: DatasetSettings) -> Manifest:
    """Sets the groups, patients and slides. Images that any column links form one group."""
    if settings.groups == "none":
        return manifest.with_columns(groups=None, patients=None, slides=None, chosen_groups=None)
    notes = Notes()
    columns = _identifying_columns(manifest, settings, notes)
    chosen = columns.get(settings.group_column or TOP_FOLDER)
    if settings.groups == "folder" and (folders := _folder_groups(manifest, settings, notes)):
        chosen = columns[_FOLDERS] = folders
    if columns:
        manifest = _group_by_columns(manifest, columns, chosen, settings, notes)
    named = [group for group in manifest.groups or () if group]
    # An anonymised file may tell only its study, and a patient can have several.
    is_open = len(set(named)) == len(named) or list(columns) == ["DICOM patient id"]
    if settings.infer and not chosen and is_open:
        manifest = _group_by_path(manifest, notes)
    # Without a source, the images are the bundled sample.
    if settings.source and settings.infer and not (chosen or any(map(is_stated, columns))):
        sizes = Counter(groups := manifest.groups or [""] * len(manifest))
        is_loose = np.array([not group or sizes[group] == 1 for group in groups])
        manifest = manifest.with_columns(may_be_related=is_loose)  # for data/related.py
    return manifest.with_notes(notes)


def _group_by_columns(
    manifest: Manifest,
    columns: dict[str, list[str]],
    chosen: list[str] | None,
    settings: DatasetSettings,
    notes: Notes,
) -> Manifest:
    linking = list(columns.values())
    if settings.group_column or not settings.infer:
        stated = (columns[x] for name in USUAL_NAMES["group"] for x in columns if plain(x) == name)
        linking = list(filter(None, [chosen or next(stated, None)]))
    elif len(columns) > 1 or not (chosen or is_stated(*columns)):
        notes.add(
            f"images that share {' or '.join(columns)} stay in one split. Set dataset.group_column "
            "to use just one column, or dataset.groups=none to use none"
        )
    groups = _linked(linking) if linking else None
    nouns = {title: "slide" if title == _FOLDERS else group_noun(title) for title in columns}
    slide_columns = [columns[title] for title in columns if nouns[title] in _SLIDES]
    finest, slides = max(slide_columns, key=lambda cells: len(set(cells)), default=None), None
    if finest and groups and finest != groups:
        slides = [slide or group for slide, group in zip(finest, groups, strict=True)]
    return manifest.with_columns(
        groups=groups,
        chosen_groups=None if chosen is columns.get(TOP_FOLDER) else chosen,
        patients=next((columns[title] for title in columns if nouns[title] in PATIENT_WORDS), None),
        slides=slides,
    )


def without_shared_groups(manifest: Manifest, settings: DatasetSettings) -> Manifest:
    """Leaves out validation and test images whose inferred group is also in an earlier split.

    A group that the user stated and that spans splits is refused later, when the data is divided.
    """
    groups, splits, notes = manifest.groups, list(manifest.splits or ()), Notes()
    if not (groups and splits) or manifest.chosen_groups or settings.is_unlabeled_source:
        return manifest
    if any(map(is_stated, id_columns(manifest))):
        return manifest
    seen = {g for g, split in zip(groups, splits, strict=True) if split in (TRAIN, UNLABELED)}
    for split in (VALID, TEST):
        rows = [row for row, own in enumerate(splits) if own == split]
        if shared := [row for row in rows if groups[row] and groups[row] in seen]:
            cause = (
                f"{len(shared):,} of the {len(rows):,} {split} images share a group with an "
                f"earlier split, by {' or '.join(id_columns(manifest)) or 'their paths'} "
                f"({some(sorted({groups[row] for row in shared}))}), which would inflate scores"
            )
            remedy = "If equal names are not one patient or slide, set dataset.groups=none"
            if 2 * len(shared) > len(rows) and settings.test_size:  # predict sets it to 0
                raise UserError(f"{cause}. Move each group into one split. {remedy}.")
            notes.warn(f"{cause}. They are left out of {split}. {remedy}")
        for row in shared:
            splits[row] = LEFT_OUT
        seen.update(groups[row] for row in rows)
    return manifest.with_columns(splits=splits).with_notes(notes)


def _identifying_columns(
    manifest: Manifest, settings: DatasetSettings, notes: Notes
) -> dict[str, list[str]]:
    """Returns the cleaned group columns, patients first, without those that hold attributes."""
    columns: dict[str, list[str]] = {}
    titles = sorted(id_columns(manifest), key=lambda t: _RANKED.index(group_noun(t) or "group"))
    for title in titles:
        cells, is_named = id_columns(manifest)[title], title == settings.group_column
        is_sure = is_named or is_stated(title) or title == TOP_FOLDER
        if not is_sure and _is_attribute(title, cells, manifest.labels):
            continue
        cells = clean_names(cells, f"the column {title}", notes)
        outer = next(iter(columns.values()), None)
        if outer and settings.infer and not is_named and group_noun(title) != "group":
            # Ids may restart in each outer group, like slides 1, 2 and 3 of every patient.
            pairs = {pair for pair in zip(outer, cells, strict=True) if all(pair)}
            widest = max(Counter(cell for _, cell in pairs).values(), default=0)
            if widest > 2 and 2 * widest > len({group for group, _ in pairs}):
                cells = ["/".join(x) if all(x) else "" for x in zip(outer, cells, strict=True)]
        if any(cells) or is_named:
            columns[title] = cells
    return columns


def _is_attribute(title: str, cells: Sequence[str], labels: Sequence[str] | None) -> bool:
    """Whether a column repeats the label or describes the images, like a yes/no `lesion`."""
    names = set(cells) - {""}
    if len(names) < 2 or cells == labels:
        return True
    if labels and not _have_digits(names):
        pairs = {pair for pair in zip(labels, cells, strict=True) if all(pair)}
        if pairs and len(pairs) == len({label for label, _ in pairs}):
            return True
    is_bare, is_person = plain(title) in _NOUNS, group_noun(title) in PATIENT_WORDS
    if len(names) == 2:  # such as `subject` (math or art) or `study_id` (one of two trials)
        return is_bare or not is_person
    if len(names) >= _FEW or not (is_bare or plain(title).endswith("name")):
        return False
    is_person = is_person and plain(title) != "case"
    return column_marks(cells) is not None or not (is_person or _have_digits(names))


def _have_digits(names: Collection[str]) -> bool:
    return any(map(str.isdigit, "".join(names)))


def _linked(columns: Sequence[list[str]]) -> list[str]:
    """Merges rows that share a value in any column, and names each by its smallest value."""
    if len(columns) == 1:
        return columns[0]
    parents: dict[tuple[int, str], tuple[int, str]] = {}

    def root(node: tuple[int, str]) -> tuple[int, str]:
        while (parent := parents.get(node, node)) != node:
            parents[node] = node = parents.get(parent, parent)
        return node

    rows = list(zip(*columns, strict=True))
    nodes = {row: [node for node in enumerate(row) if node[1]] for row in set(rows)}
    for own in nodes.values():
        roots = set(map(root, own))
        parents |= dict.fromkeys(roots, min(roots, default=(0, "")))
    names = {row: root(own[0])[1] if own else "" for row, own in nodes.items()}
    return [names[row] for row in rows]


def _folders(manifest: Manifest) -> list[str] | None:
    """Returns each image's folder, or None if the images are rows of an array or a table."""
    names, are_files = manifest.names, bool(manifest.files(0))
    if not are_files and all(name.rpartition("/")[2].isdecimal() for name in spread(names)):
        return None
    paths = [name.rpartition("/")[0] for name in names]
    own = {path: posixpath.normpath(_SHARD.sub("", path, 1)) for path in set(paths)}
    return [own[path] for path in paths]


def _folder_groups(manifest: Manifest, settings: DatasetSettings, notes: Notes) -> list[str] | None:
    """Returns the groups for `dataset.groups=folder`."""
    if not (folders := _folders(manifest)):
        if settings.is_unlabeled_source:
            return None
        raise UserError(
            "dataset.groups=folder needs image files, and these images are rows of an array or "
            "a table. Drop it. A table may have a column called group."
        )
    source = str(settings.source)
    top = os.path.basename(source if os.path.isdir(source) else os.path.dirname(source))
    if top in folders or not top:  # the top folder's name must differ from every other group's
        top += "/"
    pairs = set(zip(manifest.labels or (), folders, strict=False))
    per_class = Counter(label for label, _ in pairs if label)
    if per_class and max(per_class.values()) == 1 and not manifest.splits:
        notes.warn(
            "with dataset.groups=folder each class is a single group, so no split can hold a "
            "share of every class. The setting is for a layout such as class/slide/tile.png"
        )
    return [top if folder == "." else folder for folder in folders]


def _group_by_path(manifest: Manifest, notes: Notes) -> Manifest:
    """Groups labelled images by the folders inside their classes, or by a `patient12` in paths."""
    if not manifest.has_labels or not (folders := _folders(manifest)):
        return manifest
    labels = manifest.labels or ["one class"] * len(folders)
    splits = manifest.splits or [TRAIN] * len(folders)
    places = Counter(zip(splits, labels, folders, strict=True))
    is_split_made = not any(split == TEST and label for split, label, _ in places)
    groups = None
    if manifest.labels and (names := _subfolder_names(places)):
        groups = [names[folder] for folder in folders]
    # Publishers restart file numbers in each split, so names are not comparable across splits.
    elif any(map(NUMBERED_GROUP.search, spread(manifest.names))):
        found = (NUMBERED_GROUP.findall(name) for name in manifest.names)
        groups = _first_that_varies(list(found), labels, splits)
        if groups and not is_split_made:  # the pixels decide, once they are decoded
            pairs, groups = set(zip(splits, groups, strict=True)), None
            if both := sorted(x for at, x in pairs if x and at == TEST and (TRAIN, x) in pairs):
                notes.warn(
                    f"{some(both)} occur in both the training and the test split. Unless they look "
                    "alike, the numbering is taken to restart. If it does not, scores are too high"
                )
    if not groups:
        return manifest
    notes.add(
        f"{some(sorted(set(groups) - {''}))} in the paths count as patients or slides, so each "
        "stays in one split. If they are not, set dataset.groups=none"
    )
    slides = manifest.slides
    if not slides and len(set(folders)) >= len(set(groups)):
        slides = [group and folder for group, folder in zip(groups, folders, strict=True)]
    groups = _linked([groups, manifest.groups]) if manifest.groups else groups
    return manifest.with_columns(groups=groups, slides=slides)


def _first_that_varies(
    found: list[list[str]], labels: Sequence[str], splits: Sequence[str]
) -> list[str] | None:
    """Returns each path's first id that not all paths share, if such ids look like groups."""
    common = set.intersection(*map(set, filter(None, found)))
    names = [next((name.lower() for name in own if name not in common), "") for own in found]
    groups = [f"{VALID}/{x}" if x and s == VALID else x for x, s in zip(names, splits, strict=True)]
    pairs = {pair for pair in zip(labels, groups, strict=True) if all(pair)}
    recur = len(set(groups) - {""}) < sum(map(bool, groups))
    return groups if recur and _most_classes_have_several(pairs, labels) else None


def _subfolder_names(places: Counter[_Place]) -> dict[str, str] | None:
    """Maps each folder to its group: its name at the first depth where ids subdivide classes."""
    parts = {folder: folder.split("/") for _, _, folder in places}
    sizes = {key[1:]: size for key, size in places.items() if key[0] == TRAIN and key[1]}
    by_words = None
    for depth in range(max(map(len, parts.values()))):
        names = {folder: "".join(own[depth : depth + 1]) for folder, own in parts.items()}
        names = {f: "" if is_container(name) or name == "." else name for f, name in names.items()}
        pairs = {(label, names[folder]) for label, folder in sizes if names[folder]}
        class_folders = {(label, *parts[folder][: depth + 1]) for label, folder in sizes}
        is_pure = len({home[1:] for home in class_folders}) == len(class_folders)
        if not is_pure or sum(sizes.values()) == len(class_folders):
            continue
        if not _most_classes_have_several(pairs, [label for label, _ in sizes]):
            continue
        distinct = {name for _, name in pairs}
        are_batches = all(map(NUMBERED_BATCH.fullmatch, distinct))
        if len(distinct) < 3 or (are_batches and len(distinct) < _FEW):
            continue
        held = {names[folder] for split, _, folder in places if split in (VALID, TEST)} - {""}
        are_ids = _have_digits(distinct) and not are_batches
        if are_ids or 2 * len(held & distinct) < len(held):  # the given splits keep them whole
            return names
        # Fewer names are settings, such as cat/night, or too few to split a class by.
        are_many = len(distinct) >= _FEW and len(pairs) >= 3 * len({label for label, _ in sizes})
        if are_many and not held and all(names[folder] for _, folder in sizes):
            by_words = by_words or names  # unless ids follow, as in animal/cat/p17
    return by_words


def _most_classes_have_several(pairs: Collection[tuple[str, str]], labels: Sequence[str]) -> bool:
    """Whether half of the classes have more than one group. `pairs` are (class, group)."""
    counts = Counter(label for label, _ in pairs)
    several = sum(count > 1 for count in counts.values())
    return several > 0 and 2 * several >= len(set(labels) - {""})
