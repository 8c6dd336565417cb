"""Infers what label cells mean: placeholders for no label, and several labels in one cell."""

import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.io.console import Note, Notes, some
from simclr.io.errors import UserError
from simclr.labels import (
    SEPARATOR,
    WHOLE_NUMBER,
    WITH_THOUSANDS,
    LabelSets,
    cell_of,
    clean_names,
    identity,
    is_no_number,
    read_class_list,
)
from simclr.manifest import Manifest

# Names such as `untagged`, `no_label` and `to be sorted`, reduced to their letters.
_PLACEHOLDER = re.compile(
    r"(?:no|not(?:yet)?|non|un|without|to(?:be)?|needs?)"
    r"(label|tag|annotat|sort|classif|categor|assign|review)(?:s|l?ed|ged|l?ing|e|ions?|y|ied|i[sz]ed?)?"
    r"(?:images|data|yet)?"
)
_NUMBERED_TAGS = re.compile(r"\d+(?:(?:( )\d+)+|(?:(,)\d+){2,})")  # `16 0` or `1,5,7`
_PLAIN_NUMBER = re.compile(r"[+-]?\d+|\d+[.,]\d{3}")
_SEPARATORS = {"semicolon": ";", "comma": ",", "space": " "}


def with_label_cells(
    manifest: Manifest, cells: Sequence[str], table: str, settings: DatasetSettings
) -> Manifest:
    """Sets the labels from a table's cells. Several labels in a cell are rewritten as `a|b`."""
    distinct, how, notes = set(cells), settings.label_separator, Notes()
    lists = _lists_in(distinct) if settings.infer and how != "none" else {}
    if mark := known_separator(distinct, settings):
        lists = {cell: _parts(cell, mark) for cell in distinct if not is_no_number(cell)} | lists
    written = {cell: cell_of(names) for cell, names in lists.items()}
    cells = [written.get(cell, cell) for cell in cells]
    labels = clean_names(cells, f"the labels of {table}", notes, _listed_classes(settings))
    classes = set(labels) - {""}
    if all(WHOLE_NUMBER.fullmatch(identity(name)) for name in classes):  # plain digits sort well
        digits = {name: identity(name) for name in classes if not _PLAIN_NUMBER.fullmatch(name)}
        labels = [digits.get(label, label) for label in labels]
    manifest = manifest.with_columns(labels=labels).with_notes(notes)
    return replace(manifest, may_hold_tags=settings.infer and how == "auto" and not lists)


def labels_or_targets(values: list[Any]) -> tuple[list[str] | None, np.ndarray | None]:
    """Reads typed values as class labels or, if any has a fraction, as regression targets."""
    values = [None if value != value else value for value in values]
    if any(isinstance(value, float) and not value.is_integer() for value in values):
        return None, np.array(values, dtype=np.float64)
    whole = (int(value) if isinstance(value, float) else value for value in values)
    return ["" if value is None else str(value) for value in whole], None


def with_class_names(manifest: Manifest, classes: Sequence[Any]) -> Manifest:
    """Replaces labels that are indices into `classes` with the class names."""
    names = {str(index): str(name) for index, name in enumerate(classes)}
    if not (names and manifest.labels and set(manifest.labels) <= {"", "-1", *names}):
        return manifest
    manifest = manifest.with_columns(labels=[names.get(label, "") for label in manifest.labels])
    return replace(manifest, class_order=list(names.values()))


def known_separator(cells: Collection[str], settings: DatasetSettings) -> str | None:
    """Returns the separator that the settings state, or the one in numeric tags like `16 0`."""
    if settings.label_separator != "auto" or not settings.infer:
        return _SEPARATORS.get(settings.label_separator)
    found = (_NUMBERED_TAGS.fullmatch(x) for x in set(cells) if not WITH_THOUSANDS.fullmatch(x))
    return next((match[1] or match[2] for match in found if match), None)


def _listed_classes(settings: DatasetSettings) -> set[str]:
    path = settings.classes
    return set(read_class_list(Path(path), settings.encoding)) if path else set()


def without_placeholders(manifest: Manifest, settings: DatasetSettings) -> Manifest:
    """Empties labels such as `untagged` and `no_label`, which mean that there is no label."""
    labels = manifest.labels
    if not labels or not settings.infer or settings.layout == "classes":
        return manifest
    letters = {name: re.sub(r"[\W_]+", "", name).lower() for name in set(labels) - {""}}
    matches = filter(None, map(_PLACEHOLDER.fullmatch, letters.values()))
    # Beside a class called `label`, `no_label` is a class too.
    empty = {m[0] for m in matches if not any(name.startswith(m[1]) for name in letters.values())}
    if manifest.splits and "unknown" in letters.values():
        # ImageFolder needs a class, so people put unlabelled test images in test/unknown.
        pairs = set(zip(manifest.splits, (letters.get(name, "") for name in labels), strict=True))
        splits = {split for split, name in pairs if name == "unknown"}
        if sum(split in splits for split, _ in pairs) == len(splits):
            empty.add("unknown")
    if {name for name in letters if not letters[name]} <= {"-", "?"}:  # beside +, a - is a class
        empty.add("")
    cleared = {name for name in letters if letters[name] in empty} - set(manifest.class_order or ())
    if not cleared or not (cleared := cleared - _listed_classes(settings)):
        return manifest
    note = Note(
        f"the images of {some(sorted(cleared))} count as unlabelled. If that is a class, list "
        "it in the file that dataset.classes names"
    )
    labels = ["" if label in cleared else label for label in labels]
    return manifest.with_columns(labels=labels).with_notes([note])


def with_label_sets(manifest: Manifest) -> Manifest:
    """Reads the labels as label sets, whatever their form, and marks the data as multilabel."""
    _refuse_records(manifest)
    sets, notes = manifest.label_sets, Notes()
    if sets is None and manifest.labels and any(manifest.labels):
        cells = manifest.labels
        if all(cell.replace(SEPARATOR, "").isdecimal() for cell in set(cells) - {"", "-1"}):
            cells = ["" if cell == "-1" else cell for cell in cells]
        if manifest.may_hold_tags and (how := _likely_separator(cells)):
            if how == "space" and not _combine_like_tags(cells, " "):
                raise UserError(
                    "the labels share words, so a space may separate two labels or be part of "
                    "one. Set dataset.label_separator=space or dataset.label_separator=none."
                )
            notes.add(f"a {how} separates labels. If not, set dataset.label_separator=none")
            cells = [cell and cell_of(_parts(cell, _SEPARATORS[how])) for cell in cells]
        sets = LabelSets.of_cells(cells, manifest.class_order)
    if sets is None:
        return manifest
    if sets.flaw:
        raise UserError(sets.flaw)
    manifest = manifest.with_columns(labels=None, targets=None, label_sets=sets)
    return replace(manifest, is_multilabel=True).with_notes([*notes, *sets.notes])


def refuse_label_sets(
    manifest: Manifest, settings: DatasetSettings, remedy: str = "task=multilabel"
) -> None:
    """Refuses cells with several labels, where one class is needed. `remedy` is a setting."""
    if manifest.label_conflict:
        raise UserError(
            f"{manifest.label_conflict}. If an image may have several labels, set "
            f"{remedy}. Otherwise, keep one row."
        )
    if not manifest.labels or not settings.infer or settings.label_separator == "none":
        return
    _refuse_records(manifest)
    how = _likely_separator(manifest.labels) if manifest.may_hold_tags else None
    mark = _SEPARATORS.get(how or "", SEPARATOR)
    if mark != SEPARATOR and not _combine_like_tags(manifest.labels, mark):
        mark = SEPARATOR
    if several := {cell for cell in manifest.labels if mark in cell} - _listed_classes(settings):
        raise UserError(
            f"labels such as {min(several)!r} name several classes. Set {remedy}, or "
            "dataset.label_separator=none if each is one class."
        )


def _refuse_records(manifest: Manifest) -> None:
    if records := [cell for cell in manifest.labels or () if cell.startswith(('{"', "[{", "[["))]:
        raise UserError(
            f"the label {records[0][:60]} is a JSON record, not a list of classes. Set "
            "dataset.label_column to another column."
        )


def _lists_in(cells: Collection[str]) -> dict[str, list[str]]:
    """Parses the cells that are lists. Lists of 0 and 1 become the indices of their ones."""
    lists = {cell: names for cell in cells if (names := _list_in(cell)) is not None}
    widths = set(map(len, lists.values()))
    items = {identity(name) for names in lists.values() for name in names}
    if len(widths) == 1 and min(widths) > 1 and items <= {"0", "1"}:
        ones = ([str(at) for at, n in enumerate(v) if identity(n) == "1"] for v in lists.values())
        return dict(zip(lists, ones, strict=True))
    return lists


def _list_in(cell: str) -> list[str] | None:
    """Parses a list as JSON, Python or NumPy prints it. Returns None for any other cell."""
    if cell[:1] + cell[-1:] not in ("[]", "{}") and not re.fullmatch(r"""\(['"].*\)""", cell):
        return None
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError):
        inner = re.sub(r"""^\{\s*(['"]).*?\1\s*:\s*(\[.*\])\s*\}$""", r"\2", cell)[1:-1]
        if re.search(r"""[\[{]|['"]\s*:""", inner):
            return None
        quoted = [name for _, name in re.findall(r"""(['"])(.*?)\1""", inner)]
        return quoted or _parts(inner, "," if "," in inner else " ")
    while isinstance(value, list | dict) and len(value) == 1:  # as in {"choices": [...]}
        (inner,) = value.values() if isinstance(value, dict) else value
        if not isinstance(inner, list | dict):
            break
        value = inner
    if isinstance(value, dict):
        if all(flag in (True, False) for flag in value.values()):
            return [name for name, flag in value.items() if flag]
        value = list(value.values()) if len(value) == 1 else [value]
    return None if any(isinstance(v, list | dict) for v in value) else list(map(str, value))


def _parts(cell: str, mark: str) -> list[str]:
    return [part.strip() for part in cell.split(mark) if part.strip()]


def _likely_separator(cells: Sequence[str]) -> str | None:
    """Names the first separator found in the cells, if the parts that it gives recur."""
    distinct = set(cells)
    if any(SEPARATOR in cell for cell in distinct):
        return None
    for how, mark in _SEPARATORS.items():
        if any(mark in cell for cell in distinct):
            counts = Counter(part for cell in distinct for part in set(_parts(cell, mark)))
            return how if max(counts.values(), default=0) > 1 else None
    return None


def _combine_like_tags(cells: Sequence[str], mark: str) -> bool:
    """Whether the parts of cells combine freely, unlike the words of `red oak` and `red fox`."""
    lists = [_parts(cell, mark) for cell, _ in Counter(cells).most_common(300) if cell]
    sets = set(map(frozenset, lists))
    firsts, lasts = ({parts[end] for parts in lists if len(parts) > 1} for end in (0, -1))
    if firsts & lasts and len(sets) > len(frozenset().union(*sets)):
        return True
    singles = {part for parts in sets if len(parts) == 1 for part in parts}
    longer = [parts for parts in sets if len(parts) > 1]
    if 2 * sum(parts <= singles for parts in longer) >= len(longer):
        return True
    # A name is extended at its front (`terrier`, `bull terrier`), but tags are added anywhere.
    pairs = ((one, two) for one in lists for two in lists if two[-len(one) :] != one)
    nested = {frozenset(parts) for pair in pairs if {*pair[0]} < {*pair[1]} for parts in pair}
    return len(sets) > 3 and len(set(map(len, sets))) > 2 and 2 * len(nested) >= len(sets)
