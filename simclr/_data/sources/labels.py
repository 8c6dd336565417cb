"""Cleans labels and groups, and holds the label sets of multilabel data."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from simclr._config.dataset import DatasetSettings
from simclr._console import notice, some, warn
from simclr._errors import UserError
from simclr._files import read_text

# As in #N/A, #DIV/0! and #NAME?, in any language. A bare #3 or #red is a name.
_NO_VALUE = re.compile(r"#\S+[!?]|#\w/\w{1,2}|#NV|#{3,}|Err:\d{3}|(?i:n/a)|<NA>|NaN|nan|NULL|\\N")
_WHOLE = re.compile(r"([+-]?\d{1,99})(?:[.,]0+)?")
_GROUPED = re.compile(r"([+-]?[1-9]\d{0,2}([., '’])\d{3}(?:\2\d{3}){0,9})(?:(?!\2)[.,]0+)?")


def tidy(cell: str) -> str:
    """With accents composed, and one plain space for each run of spaces of any kind."""
    if not cell.isascii():
        cell = re.sub("[\ufeff\u200b\u2060\u00ad]", "", unicodedata.normalize("NFC", cell))
    return " ".join(cell.split())


def is_no_number(cell: str) -> bool:
    """Whether a cell in a column of numbers stands for none."""
    return cell.lower() in ("", "na", "nan", "null") or bool(_NO_VALUE.fullmatch(cell))


def identity(name: str) -> str:
    """Equal for the spellings of one name. A single letter keeps its case, as in an alphabet."""
    name = tidy(name)
    number = name.replace("−", "-")
    if match := _GROUPED.fullmatch(number):
        return str(int(match[1].replace(match[2], "")))
    if match := _WHOLE.fullmatch(number):
        return str(int(match[1]))
    return name.casefold() if len(name) > 1 else name


def clean_names(cells: Sequence[str], what: str, literal: Collection[str] = ()) -> list[str]:
    """One spelling for each name, and "" for no value. `literal` names stay as they are."""
    counts = Counter(cells)
    names = {cell: tidy(cell) for cell in counts}
    absent = _without_value(set(names.values())).difference(literal)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for cell, name in names.items():
        if name not in absent:
            spellings[identity(name)][name] += counts[cell]

    chosen, merged = dict.fromkeys(absent, ""), []
    for key, found in spellings.items():
        commonest = max(sorted(found), key=found.__getitem__)
        usual = key if _WHOLE.fullmatch(key) and (key in found or " " in commonest) else commonest
        is_told_apart = len(found.keys() & literal) > 1
        chosen |= {name: name if is_told_apart else usual for name in found}
        if len(found) > 1 and not is_told_apart:
            merged.append(" = ".join(sorted(found)))
    if absent - {""}:
        count = sum(counts[cell] for cell, name in names.items() if name and name in absent)
        notice(f"{what}: {count:,} cells that read {some(sorted(absent - {''}))} count as empty")
    if merged:
        warn(f"{what}: these spellings count as one: {some(merged)}")
    if doubtful := sorted(spellings.keys() & {"na", "null", "-", "?"}):
        notice(f"{what}: {some(doubtful)} counts as a name. Empty those cells if it means none")
    if len({key.casefold() for key in spellings}) < len(spellings):
        warn(f"{what}: single letters that differ in case count as different names")
    return [chosen[names[cell]] for cell in cells]


def _without_value(names: set[str]) -> set[str]:
    marks = set(filter(is_no_number, names))
    others = names - marks
    if all(_WHOLE.fullmatch(identity(name)) for name in others):
        return marks
    # R writes NA for no value, but among codes such as EU and AS it is one of them.
    are_codes = all(re.fullmatch(r"[A-Z]{2}", name) for name in others)
    return {
        name
        for name in marks
        if not name or _NO_VALUE.fullmatch(name) or (name == "NA" and not are_codes)
    }


def clean_labels(cells: Sequence[str], table: str, settings: DatasetSettings) -> list[str]:
    listed = read_class_list(Path(settings.classes), settings.encoding) if settings.classes else []
    labels = clean_names(cells, f"the labels of {table}", set(listed))
    distinct = set(labels) - {""}
    if not all(_WHOLE.fullmatch(identity(label)) for label in distinct):
        return labels
    # Classes that are numbers are named in digits alone, so that they sort and convert as such.
    marked = (label for label in distinct if not re.fullmatch(r"[+-]?\d+|\d+[.,]\d{3}", label))
    digits = {label: identity(label) for label in marked}
    return [digits.get(label, label) for label in labels]


def in_class_order(names: set[str]) -> list[str]:
    return sorted(names, key=int if all(name.isdecimal() for name in names) else str)


def read_class_list(path: Path, encoding: str | None) -> list[str]:
    lines = (tidy(line.strip("\x1a")) for line in read_text(path, encoding).splitlines())
    classes = list(filter(None, lines))
    if repeated := [name for name, count in Counter(classes).items() if count > 1]:
        raise UserError(f"{path} lists the class {repeated[0]} twice. Keep one.")
    return classes


if TYPE_CHECKING:
    from simclr._data.sources.catalog import Catalog

SEPARATOR = "|"
_YES = ("true", "t", "yes", "y", "x", "✓", "✔", "✅", "☑", "×", "wahr", "vrai", "verdadero")
_NO = ("false", "f", "no", "n", "-", "–", "☐", "falsch", "faux", "falso")
_NO_CLASSES = ("unlabeled", "unlabelled")
_EMPTY, _MINUS_ONE, _OTHER = -1, -2, -3


@dataclass(frozen=True, eq=False)
class LabelSets:
    classes: list[str]
    marks: np.ndarray  # [N, classes] of 1 and 0. The row of an image that is not labelled is -1
    # Sources may have such columns for other reasons, so these wait until the labels are used.
    remark: str | None = None
    flaw: str | None = None

    @classmethod
    def of_cells(cls, cells: Sequence[str], order: Sequence[str] | None = None) -> "LabelSets":
        """An empty cell is not labelled, and a lone separator has none of the classes."""
        parts = [[name for name in cell.split(SEPARATOR) if name.strip()] for cell in cells]
        names = clean_names([name for part in parts for name in part], "the labels")
        classes = list(order or in_class_order(set(names) - {""}))
        positions = {name: position for position, name in enumerate(classes)}
        rows = np.repeat(np.arange(len(cells)), list(map(len, parts)))
        columns = np.array([positions.get(name, -1) for name in names], np.int64)
        marks = np.zeros((len(cells), len(classes)), np.int8)
        marks[rows[columns >= 0], columns[columns >= 0]] = 1
        marks[[not cell for cell in cells]] = -1
        return cls(classes, marks)

    @classmethod
    def of_lists(cls, values: Sequence[Any], names: Sequence[str] = ()) -> "LabelSets":
        """Each holds names, positions among `names`, or a 0 or 1 for each class. None is none."""
        lists = [value for value in values if value is not None]
        items = {item for value in lists for item in value}
        width = len(lists[0]) if lists else 0
        # A list of positions repeats none, so only [0, 1] and [1, 0] can be read both ways.
        if width > 1 and items <= {0, 1} and all(len(value) == width for value in lists):
            marks = np.array([[-1] * width if row is None else row for row in values], np.int8)
            return cls(list(names) if len(names) == width else list(map(str, range(width))), marks)
        sets = cls.of_cells([cell_of(value) for value in values])
        if not names or not set(sets.classes) <= set(map(str, range(len(names)))):
            return sets
        return sets.as_classes(names, {name: int(name) for name in sets.classes})

    @classmethod
    def of_columns(cls, columns: Mapping[str, Sequence[str]], table: str) -> "LabelSets | None":
        """A row whose cells are all empty is not labelled. In any other, an empty cell is a no."""
        found = {
            name: marks
            for name, cells in columns.items()
            if name.lower() not in _NO_CLASSES and (marks := column_marks(cells)) is not None
        }
        if len(found) < 2:
            return None
        names, marks = list(found), np.stack(list(found.values()), axis=1)
        if not (marks == 0).any():  # as CelebA writes them
            marks[marks == _MINUS_ONE] = 0
        if not (marks == 1).any():
            return None
        flaw = None
        if len(odd := np.argwhere(marks < _EMPTY)):
            row, column = odd[0].tolist()
            flaw = (
                f"the column {names[column]} of {table} holds {columns[names[column]][row]!r}. "
                "Write 1 or 0, yes or no, or x, or leave the cell empty."
            )
        is_blank = (marks == _EMPTY).all(axis=1)
        gaps = int((marks[~is_blank] == _EMPTY).sum())
        is_written_out = gaps < (marks == 0).sum()  # so that a gap may be a slip
        marks = (marks == 1).astype(np.int8)
        marks[is_blank] = -1
        remark = f"the classes are these columns of {table}: {some(names, 20)}"
        if count := int(is_blank.sum()):
            remark += (
                f". All are empty for {count:,} images, which count as not labelled. For an image "
                "with none of the classes, write 0 in one of them"
            )
        if gaps and is_written_out:
            remark += f". In labelled rows, {gaps:,} cells have no value, and count as no"
        return cls(list(map(tidy, names)), marks, remark, flaw)

    @property
    def has_several(self) -> bool:
        return bool(((self.marks == 1).sum(axis=1) > 1).any())

    def strata(self) -> np.ndarray:
        """Each image's rarest class, one more number if it has none, and -1 if not labelled."""
        has = np.c_[self.marks == 1, np.ones(len(self.marks), bool)]
        by_rarity = np.argsort(has.sum(axis=0), kind="stable")
        rarest = by_rarity[has[:, by_rarity].argmax(axis=1)]
        return np.where((self.marks < 0).any(axis=1), -1, rarest)

    def as_classes(self, classes: Sequence[str], positions: Mapping[str, int]) -> "LabelSets":
        """With each of its own at that position among `classes`."""
        marks = np.zeros((len(self.marks), len(classes)), np.int8)
        marks[:, [positions[name] for name in self.classes]] = self.marks
        marks[(self.marks < 0).any(axis=1)] = -1
        return replace(self, classes=list(classes), marks=marks)


def with_label_sets(catalog: "Catalog") -> "Catalog":
    """The catalog with its labels, of whatever form, read as sets, and to be split by those."""
    sets = catalog.label_sets
    if sets is None and catalog.labels and any(catalog.labels):
        cells = catalog.labels
        if all(cell.replace(SEPARATOR, "").isdecimal() for cell in set(cells) - {"", "-1"}):
            cells = ["" if cell == "-1" else cell for cell in cells]
        sets = LabelSets.of_cells(cells, catalog.class_order)
    if sets is None:
        return catalog
    if sets.flaw:
        raise UserError(sets.flaw)
    if sets.remark:
        notice(sets.remark)
    return replace(catalog, labels=None, targets=None, label_sets=sets, is_multilabel=True)


def cell_of(names: Sequence[Any] | None) -> str:
    return "" if names is None else SEPARATOR.join(map(str, names)) or SEPARATOR


def column_marks(cells: Sequence[str]) -> np.ndarray | None:
    """None unless most of the filled cells say yes or no."""
    counts = Counter(cells)
    known = {cell: _mark(cell) for cell in counts}
    weights = {_EMPTY: 0, _OTHER: -1}
    if sum(count * weights.get(known[cell], 1) for cell, count in counts.items()) <= 0:
        return None
    if {"f", "m"} <= {cell.lower() for cell in counts}:  # a column of sexes
        return None
    return np.array([known[cell] for cell in cells], np.int8)


def _mark(cell: str) -> int:
    word = tidy(cell).lower().removesuffix("\ufe0f")
    if is_no_number(cell) or not word:
        return _EMPTY
    if word in _YES + _NO:
        return int(word in _YES)
    try:
        return {0.0: 0, 1.0: 1, -1.0: _MINUS_ONE}.get(float(word.replace(",", ".")), _OTHER)
    except ValueError:
        return _OTHER
