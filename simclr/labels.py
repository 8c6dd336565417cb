"""Normalises class and group names, and represents the label sets of multilabel data."""

import csv
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from simclr.io.console import Note, Notes, some
from simclr.io.errors import UserError
from simclr.io.workbooks import read_sheets, refuse_uncomputed

SEPARATOR = "|"  # between several labels in one cell
# Spreadsheet errors such as #N/A and #DIV/0! in any language, and other spellings of "no value".
# A bare #3 or #red is a name.
_NO_VALUE = re.compile(r"#\S+[!?]|#\w/\w{1,2}|#NV|#{3,}|Err:\d{3}|(?i:n/a)|<NA>|NaN|nan|NULL|\\N")
WHOLE_NUMBER = re.compile(r"([+-]?\d{1,99})(?:[.,]0+)?")
WITH_THOUSANDS = re.compile(r"([+-]?[1-9]\d{0,2}([., '’])\d{3}(?:\2\d{3}){0,9})(?:(?!\2)[.,]0+)?")


def tidy(cell: str) -> str:
    """Composes accents, removes invisible characters and collapses runs of whitespace."""
    if not cell.isascii():
        cell = re.sub("[\ufeff\u200b\u2060\u00ad]", "", unicodedata.normalize("NFC", cell))
    return " ".join(cell.split())


def is_no_number(cell: str) -> bool:
    """Whether a cell in a numeric column means that the value is missing."""
    return cell.lower() in ("", "na", "nan", "null") or bool(_NO_VALUE.fullmatch(cell))


def identity(name: str) -> str:
    """Returns a key that is equal for all spellings of a name, such as `07` and `7`.

    Case is ignored, except in names of a single letter.
    """
    name = tidy(name)
    number = name.replace("−", "-")
    if match := WITH_THOUSANDS.fullmatch(number):
        return str(int(match[1].replace(match[2], "")))
    if match := WHOLE_NUMBER.fullmatch(number):
        return str(int(match[1]))
    return name.casefold() if len(name) > 1 else name


def clean_names(
    cells: Sequence[str], what: str, notes: Notes, literal: Collection[str] = ()
) -> list[str]:
    """Merges the spellings of each name, and replaces missing values with "".

    `what` describes the cells in the notes. Names in `literal` are never merged or emptied.
    """
    counts = Counter(cells)
    names = {cell: tidy(cell) for cell in counts}
    absent = _missing_values(set(names.values())).difference(literal)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for cell, name in names.items():
        if name not in absent:
            spellings[identity(name)][name] += counts[cell]

    chosen, merged = dict.fromkeys(absent, ""), []
    for key, found in spellings.items():
        commonest = max(sorted(found), key=found.__getitem__)
        is_number = WHOLE_NUMBER.fullmatch(key) and (key in found or " " in commonest)
        usual = key if is_number else commonest
        is_told_apart = len(found.keys() & literal) > 1
        chosen |= {name: name if is_told_apart else usual for name in found}
        if len(found) > 1 and not is_told_apart:
            merged.append(" = ".join(sorted(found)))
    if absent - {""}:
        count = sum(counts[cell] for cell, name in names.items() if name and name in absent)
        notes.add(f"{what}: {count:,} cells that read {some(sorted(absent - {''}))} count as empty")
    if merged:
        notes.warn(f"{what}: these spellings count as one: {some(merged)}")
    if doubtful := sorted(spellings.keys() & {"na", "null"}):
        notes.add(f"{what}: {some(doubtful)} counts as a name. Empty those cells if it means none")
    if len({key.casefold() for key in spellings}) < len(spellings):
        notes.warn(f"{what}: single letters that differ in case count as different names")
    return [chosen[names[cell]] for cell in cells]


def _missing_values(names: set[str]) -> set[str]:
    marks = set(filter(is_no_number, names))
    others = names - marks
    if all(WHOLE_NUMBER.fullmatch(identity(name)) for name in others):
        return marks
    # R writes NA for a missing value, but among codes such as EU and AS it is a real name.
    are_codes = all(re.fullmatch(r"[A-Z]{2}", name) for name in others)
    return {x for x in marks if not x or _NO_VALUE.fullmatch(x) or (x == "NA" and not are_codes)}


def in_class_order(names: set[str]) -> list[str]:
    """Sorts class names: numerically if all are numbers, and otherwise alphabetically."""
    return sorted(names, key=int if all(name.isdecimal() for name in names) else str)


def read_class_list(path: Path, encoding: str | None, notes: Notes | None = None) -> list[str]:
    """Reads a name from each line of a text file, or each row of a workbook's first sheet."""
    title, text = next(iter(read_sheets(path, encoding, notes).items()))
    refuse_uncomputed(lines := text.splitlines(), path)
    names = map(" ".join, csv.reader(lines)) if title else lines
    classes = list(filter(None, (tidy(name.strip("\x1a")) for name in names)))
    if repeated := [name for name, count in Counter(classes).items() if count > 1]:
        raise UserError(f"{path} lists the class {repeated[0]} twice. Keep one.")
    return classes


def as_cells(values: Iterable[Any]) -> list[str]:
    return ["" if value is None else str(value).strip() for value in values]


def cell_of(names: Sequence[Any] | None) -> str:
    """Joins labels into one cell. None gives "" (unlabelled), and no labels give a lone `|`."""
    return "" if names is None else SEPARATOR.join(map(str, names)) or SEPARATOR


@dataclass(frozen=True, eq=False)
class LabelSets:
    """The classes of each image, where an image may have any number of them."""

    classes: list[str]
    marks: np.ndarray  # [N, classes] of 1 and 0; the row of an unlabelled image is all -1
    # A table may have 0/1 columns for other reasons, so these apply only once the sets are used.
    notes: tuple[Note, ...] = ()
    flaw: str | None = None  # the error message for an invalid cell

    def __len__(self) -> int:
        return len(self.marks)

    def __getitem__(self, rows: np.ndarray) -> "LabelSets":
        return replace(self, marks=self.marks[rows])

    @classmethod
    def of_cells(cls, cells: Sequence[str], order: Sequence[str] | None = None) -> "LabelSets":
        """Parses `a|b` cells. An empty cell is unlabelled, and a lone `|` has no class."""
        parts = [[name for name in cell.split(SEPARATOR) if name.strip()] for cell in cells]
        notes = Notes()
        names = clean_names([name for part in parts for name in part], "the labels", notes)
        classes = list(order or in_class_order(set(names) - {""}))
        positions = {name: position for position, name in enumerate(classes)}
        rows = np.repeat(np.arange(len(cells)), list(map(len, parts)))
        columns = np.array([positions.get(name, -1) for name in names], np.int64)
        marks = np.zeros((len(cells), len(classes)), np.int8)
        marks[rows[columns >= 0], columns[columns >= 0]] = 1
        marks[[not cell for cell in cells]] = -1
        return cls(classes, marks, tuple(notes))

    @classmethod
    def of_lists(cls, values: Sequence[Any], names: Sequence[str] = ()) -> "LabelSets":
        """Parses lists of class names, of indices into `names`, or of a 0 or 1 per class."""
        lists = [value for value in values if value is not None]
        items = {item for value in lists for item in value}
        width = len(lists[0]) if lists else 0
        # A list of class indices has no repeats, so only [0, 1] and [1, 0] are ambiguous.
        if width > 1 and items <= {0, 1} and all(len(value) == width for value in lists):
            marks = np.array([[-1] * width if row is None else row for row in values], np.int8)
            return cls(list(names) if len(names) == width else list(map(str, range(width))), marks)
        sets = cls.of_cells([cell_of(value) for value in values])
        if not names or not set(sets.classes) <= set(map(str, range(len(names)))):
            return sets
        return sets.as_classes(names, {name: int(name) for name in sets.classes})

    @property
    def has_several(self) -> bool:
        return bool(((self.marks == 1).sum(axis=1) > 1).any())

    def cells(self) -> list[str]:
        """Writes each image's classes as an `a|b` cell. It is the inverse of `of_cells`."""
        rows = (row.tolist() for row in self.marks)
        return [cell_of(None if -1 in row else list(compress(self.classes, row))) for row in rows]

    def strata(self) -> np.ndarray:
        """Returns the stratum for splitting: the index of each image's rarest class.

        Images without any class form one more stratum, and unlabelled images get -1.
        """
        has = np.c_[self.marks == 1, np.ones(len(self.marks), bool)]
        by_rarity = np.argsort(has.sum(axis=0), kind="stable")
        rarest = by_rarity[has[:, by_rarity].argmax(axis=1)]
        return np.where((self.marks < 0).any(axis=1), -1, rarest)

    def as_classes(self, classes: Sequence[str], positions: Mapping[str, int]) -> "LabelSets":
        """Reorders the columns, so that each class is at its position in `classes`."""
        marks = np.zeros((len(self.marks), len(classes)), np.int8)
        marks[:, [positions[name] for name in self.classes]] = self.marks
        marks[(self.marks < 0).any(axis=1)] = -1
        return replace(self, classes=list(classes), marks=marks)
