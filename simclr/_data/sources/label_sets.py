"""Several labels an image: from a column for each class, from lists, or from `a|b` cells."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from simclr._console import notice, some
from simclr._data.sources.cells import clean_names, in_class_order, is_no_number, tidy
from simclr._errors import UserError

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
