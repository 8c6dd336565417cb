"""Finds the groups that no split may divide, such as patients and slides, in columns and paths."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Sequence

from simclr.config.dataset import DatasetSettings
from simclr.ingest.labels import clean_names, column_marks
from simclr.ingest.split_names import (
    NUMBERED_BATCH,
    NUMBERED_GROUP,
    PATIENT_WORDS,
    is_container,
    parse_name,
)
from simclr.ingest.tables import USUAL_NAMES, plain
from simclr.io.console import notice, some, warn
from simclr.io.errors import UserError
from simclr.manifest import (
    LEFT_OUT,
    TAR_SUFFIXES,
    TEST,
    TRAIN,
    UNLABELED,
    VALID,
    FileReader,
    Manifest,
    is_image_path,
    spread,
)

_SLIDES = ("group", "slide", "wsi", "scene")
_NOUNS = (*PATIENT_WORDS, *_SLIDES, "lesion", "study", "exam", "accession", "specimen", "video")
# Alone, these as often name a class or a kind of image.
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
# A folder may go on in the next shard.
_SHARD = re.compile(rf"^.*?({'|'.join(map(re.escape, TAR_SUFFIXES))})/", re.IGNORECASE)
_FEW = 5  # fewer names than this, without digits, are categories such as indoor and outdoor
_FOLDERS, TOP_FOLDER = "the folders", "their top folder"


def group_noun(title: str) -> str | None:
    """What a column identifies: `patient` for `PatientID`, and None for `patient_age`."""
    match = _TITLE.fullmatch(" ".join(parse_name(title).words))
    noun = match[match.lastindex or 0] if match else None
    return None if noun == "group" and not is_stated(title) else noun  # not `age_group_id`


def is_stated(title: str) -> bool:
    """Whether a column has a documented name for groups, so that nothing is guessed."""
    return plain(title) in USUAL_NAMES["group"]


def set_groups(manifest: Manifest, settings: DatasetSettings) -> None:
    """Sets the groups, patients and slides. Images that any column links are one group."""
    if settings.groups == "none":
        return
    columns = _identifying_columns(manifest, settings)
    chosen = columns.get(settings.group_column or TOP_FOLDER)
    if settings.groups == "folder" and (folders := _folder_groups(manifest, settings)):
        chosen = columns[_FOLDERS] = folders
    if columns:
        _group_by_columns(manifest, columns, chosen, settings)
    named = [group for group in manifest.groups or () if group]
    if settings.infer and not chosen and len(set(named)) == len(named):  # no two images are linked
        _group_by_path(manifest, settings)


def _group_by_columns(
    manifest: Manifest,
    columns: dict[str, list[str]],
    chosen: list[str] | None,
    settings: DatasetSettings,
) -> None:
    linking = list(columns.values())
    if settings.group_column or not settings.infer:
        stated = (
            columns[key] for name in USUAL_NAMES["group"] for key in columns if plain(key) == name
        )
        linking = list(filter(None, [chosen or next(stated, None)]))
    elif len(columns) > 1 or not (chosen or is_stated(*columns)):
        notice(
            f"images that share {' or '.join(columns)} stay in one split. To go by one column, "
            "set dataset.group_column, and by none, dataset.groups=none"
        )
    manifest.groups = _linked(linking) if linking else None
    manifest.chosen_groups = None if chosen is columns.get(TOP_FOLDER) else chosen
    nouns = {title: "slide" if title == _FOLDERS else group_noun(title) for title in columns}
    manifest.patients = next(
        (columns[title] for title in columns if nouns[title] in PATIENT_WORDS), None
    )
    slides = [columns[title] for title in columns if nouns[title] in _SLIDES]
    finest = max(slides, key=lambda cells: len(set(cells)), default=None)
    if finest and manifest.groups and finest != manifest.groups:
        manifest.slides = [own or group for own, group in zip(finest, manifest.groups, strict=True)]


def leave_out_shared_groups(manifest: Manifest, settings: DatasetSettings) -> None:
    """Leaves out the held-out images whose inferred group is in an earlier split too.

    A split that divides a stated group is refused later, as the user's own mistake."""
    groups, splits = manifest.groups, manifest.splits
    if not (groups and splits) or manifest.chosen_groups or settings.is_unlabeled_source:
        return
    if any(map(is_stated, manifest.group_columns)):
        return
    seen = {g for g, split in zip(groups, splits, strict=True) if split in (TRAIN, UNLABELED)}
    for split in (VALID, TEST):
        rows = [row for row, own in enumerate(splits) if own == split]
        if shared := [row for row in rows if groups[row] and groups[row] in seen]:
            cause = (
                f"{len(shared):,} of the {len(rows):,} {split} images share a group with an "
                f"earlier split, by {' or '.join(manifest.group_columns) or 'their paths'} "
                f"({some(sorted({groups[row] for row in shared}))}), which would inflate scores"
            )
            remedy = "If equal names are not one patient or slide, set dataset.groups=none"
            if 2 * len(shared) > len(rows) and settings.test_size:  # it is 0 for predict
                raise UserError(f"{cause}. Move each group into one split. {remedy}.")
            warn(f"{cause}. They are left out of {split}. {remedy}")
        for row in shared:
            splits[row] = LEFT_OUT
        seen.update(groups[row] for row in rows)


def _identifying_columns(manifest: Manifest, settings: DatasetSettings) -> dict[str, list[str]]:
    """The cleaned columns of groups, patients first, without those that only sound like one."""
    columns: dict[str, list[str]] = {}
    titles = sorted(manifest.group_columns, key=lambda t: _RANKED.index(group_noun(t) or "group"))
    for title in titles:
        cells, is_named = manifest.group_columns[title], title == settings.group_column
        is_sure = is_named or is_stated(title) or title == TOP_FOLDER
        if not is_sure and _is_attribute(title, cells, manifest.labels):
            continue
        cells = clean_names(cells, f"the column {title}")
        first = next(iter(columns.values()), None)
        may_count = settings.infer and not is_named and group_noun(title) != "group"
        if first and may_count and _counts_within(cells, first):
            cells = [
                own and outer and f"{outer}/{own}" for outer, own in zip(first, cells, strict=True)
            ]
        if any(cells) or is_named:
            columns[title] = cells
    return columns


def _is_attribute(title: str, cells: Sequence[str], labels: Sequence[str] | None) -> bool:
    """Whether a column describes images, as `lesion` does with yes and no, or repeats the label."""
    names = set(cells) - {""}
    if len(names) < 2 or cells == labels:
        return True
    if labels and not _have_digits(names):
        pairs = {pair for pair in zip(labels, cells, strict=True) if all(pair)}
        if pairs and len(pairs) == len({label for label, _ in pairs}):
            return True
    is_bare, is_person = plain(title) in _NOUNS, group_noun(title) in PATIENT_WORDS
    if len(names) == 2:  # as `subject` is math or art, and `study_id` is one trial or the other
        return is_bare or not is_person
    if len(names) >= _FEW or not (is_bare or plain(title).endswith("name")):
        return False
    is_person = is_person and plain(title) != "case"
    return column_marks(cells) is not None or not (is_person or _have_digits(names))


def _have_digits(names: Collection[str]) -> bool:
    return any(map(str.isdigit, "".join(names)))


def _counts_within(cells: Sequence[str], outer: Sequence[str]) -> bool:
    """Whether a column restarts in each outer group, as slides 1, 2 and 3 of each patient do."""
    pairs = {pair for pair in zip(cells, outer, strict=True) if all(pair)}
    widest = max(Counter(cell for cell, _ in pairs).values(), default=0)
    return widest > 2 and 2 * widest > len({group for _, group in pairs})


def _linked(columns: Sequence[list[str]]) -> list[str]:
    """Each row's connected component, under its least name in the first column that has one."""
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
    """Each image's folder. None for rows of arrays and tables, which are not files."""
    names, are_files = manifest.names, isinstance(manifest.reader, FileReader)
    if not (are_files or any(is_image_path(name.rpartition("/")[2]) for name in spread(names))):
        return None
    paths = [name.rpartition("/")[0] for name in names]
    own = {path: posixpath.normpath(_SHARD.sub("", path, 1)) for path in set(paths)}
    return [own[path] for path in paths]


def _folder_groups(manifest: Manifest, settings: DatasetSettings) -> list[str] | None:
    """The groups of `dataset.groups=folder`."""
    if not (folders := _folders(manifest)):
        if settings.is_unlabeled_source:
            return None
        raise UserError(
            "dataset.groups=folder needs image files, and these images are rows of an array or "
            "a table. Drop it. A table may have a column called group."
        )
    source = str(settings.source)
    top = os.path.basename(source if os.path.isdir(source) else os.path.dirname(source))
    top += "/" * (top in folders or not top)
    pairs = set(zip(manifest.labels or (), folders, strict=False))
    per_class = Counter(label for label, _ in pairs if label)
    if per_class and max(per_class.values()) == 1 and not manifest.splits:
        warn(
            "with dataset.groups=folder each class is a single group, so no split can hold a "
            "share of every class. The setting is for a layout such as class/slide/tile.png"
        )
    return [top if folder == "." else folder for folder in folders]


def _group_by_path(manifest: Manifest, settings: DatasetSettings) -> None:
    """Groups labelled images by the folders inside their classes, or by a `patient12` in paths."""
    has_labels = manifest.labels or manifest.label_sets or manifest.targets is not None
    if not has_labels or not (folders := _folders(manifest)):
        return
    labels = manifest.labels or ["one class"] * len(folders)
    splits = manifest.splits or [TRAIN] * len(folders)
    places = Counter(zip(splits, labels, folders, strict=True))
    is_split_made = not any(split == TEST and label for split, label, _ in places)
    groups = None
    if manifest.labels and (names := _subfolder_names(places, is_split_made, settings)):
        groups = [names[folder] for folder in folders]
    # Publishers number the files of each split afresh, so names say nothing across splits.
    elif is_split_made and any(map(NUMBERED_GROUP.search, spread(manifest.names))):
        found = (NUMBERED_GROUP.findall(name) for name in manifest.names)
        groups = _first_that_varies(list(found), labels, splits)
    if groups:
        notice(
            f"{some(sorted(set(groups) - {''}))} in the paths count as patients or slides, so each "
            "stays in one split. If they are not, set dataset.groups=none"
        )
        manifest.groups = groups
        if not manifest.slides and len(set(folders)) >= len(set(groups)):
            manifest.slides = [group and own for group, own in zip(groups, folders, strict=True)]


def _first_that_varies(
    found: list[list[str]], labels: Sequence[str], splits: Sequence[str]
) -> list[str] | None:
    """Each path's first name that not all share, if those divide the classes and recur."""
    common = set.intersection(*map(set, filter(None, found)))
    names = [next((name.lower() for name in own if name not in common), "") for own in found]
    groups = [
        name if split != VALID else name and f"{split}/{name}"
        for name, split in zip(names, splits, strict=True)
    ]
    pairs = {pair for pair in zip(labels, groups, strict=True) if all(pair)}
    recur = len(set(groups) - {""}) < sum(map(bool, groups))
    return groups if recur and _most_classes_have_several(pairs, labels) else None


def _subfolder_names(
    places: Counter[tuple[str, str, str]], is_split_made: bool, settings: DatasetSettings
) -> dict[str, str] | None:
    """Each folder's group: its name at the first depth where ids divide the classes."""
    parts = {folder: folder.split("/") for _, _, folder in places}
    sizes = {key[1:]: size for key, size in places.items() if key[0] == TRAIN and key[1]}
    passed = set[str]()
    for depth in range(max(map(len, parts.values()))):
        names = {folder: "".join(own[depth : depth + 1]) for folder, own in parts.items()}
        names = {f: "" if is_container(name) or name == "." else name for f, name in names.items()}
        pairs = {(label, names[folder]) for label, folder in sizes if names[folder]}
        homes = {(label, *parts[folder][: depth + 1]) for label, folder in sizes}
        is_pure = len({home[1:] for home in homes}) == len(homes)
        if not is_pure or sum(sizes.values()) == len(homes):
            continue
        if not _most_classes_have_several(pairs, [label for label, _ in sizes]):
            continue
        distinct = {name for _, name in pairs}
        passed = passed or distinct
        is_few = len(pairs) < _FEW * len({label for label, _ in pairs})
        are_batches = all(map(NUMBERED_BATCH.fullmatch, distinct))
        if len(distinct) < 3 or (are_batches and len(distinct) < _FEW):
            continue
        held = {names[folder] for split, _, folder in places if split in (VALID, TEST)} - {""}
        are_ids = _have_digits(distinct) and not are_batches
        if are_ids or 2 * len(held & distinct) < len(held):  # the given splits keep them whole
            return names
        if held or is_few:
            continue  # subclasses, such as animal/cat, or settings, such as cat/night
        if is_split_made and settings.test_size:
            raise UserError(
                f"the images of a class lie in the folders {some(sorted(distinct), 4)}. If each is "
                "a patient, a slide or a scene, set dataset.groups=folder, so that it stays in one "
                "split. If they are subclasses, set dataset.groups=none."
            )
    if passed and is_split_made:
        notice(
            f"the folders {some(sorted(passed))} count as parts of their classes. If they are "
            "patients, set dataset.groups=folder. If they are the classes, dataset.layout=groups"
        )
    return None


def _most_classes_have_several(pairs: Collection[tuple[str, str]], labels: Sequence[str]) -> bool:
    """Whether half of the classes have more than one group. `pairs` are (class, group)."""
    counts = Counter(label for label, _ in pairs)
    several = sum(count > 1 for count in counts.values())
    return several > 0 and 2 * several >= len(set(labels) - {""})
