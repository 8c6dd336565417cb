"""Reads labels from a table that has a yes/no column for each class."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from simclr.ingest.tables import plain
from simclr.io.console import Note, some
from simclr.io.notes import Notes
from simclr.labels import LabelSets, is_no_number, tidy
from simclr.manifest import Manifest

_YES = ("true", "t", "yes", "y", "x", "✓", "✔", "✅", "☑", "×", "wahr", "vrai", "verdadero")
_NO = ("false", "f", "no", "n", "-", "–", "☐", "falsch", "faux", "falso")
_NO_CLASSES = ("unlabeled", "unlabelled")  # columns that mark images without a label
_EMPTY, _MINUS_ONE, _OTHER = -1, -2, -3  # the marks of cells that say neither yes (1) nor no (0)
_MULTILABEL = "task=multilabel"


def with_class_columns(
    manifest: Manifest, columns: Mapping[str, Sequence[str]], table: str, unread: Sequence[str] = ()
) -> Manifest:
    """Sets the labels from one-hot columns, and the label sets from any yes/no columns.

    If neither is found, the hint suggests label columns, including those that were left `unread`.
    """
    notes = Notes()
    counts = {name: Counter(cells) for name, cells in columns.items() if any(cells)}
    flags = {name: _zeros_and_ones(columns[name], counts[name]) for name in counts}
    labels, hint = _one_hot({name: x for name, x in flags.items() if x.size}, table, notes)
    likely = sorted(counts, key=lambda name: (len(counts[name]) < 2, len(counts[name])))
    likely += [name for name in unread if name not in counts]
    if likely and not (labels or hint):
        hint = f"If {table} has them in a column ({some(likely, 8)}), set dataset.label_column."

    if manifest.positions is not None and np.nanmax(manifest.positions, initial=0) > 1:
        columns = {name: cells for name, cells in columns.items() if plain(name) not in ("x", "y")}
    sets = _label_sets(columns, table)
    if sets and not labels and _MULTILABEL not in (hint or ""):
        hint = f"{hint or ''} If the columns {some(sets.classes)} are classes, set {_MULTILABEL}."
    manifest = manifest.with_columns(labels=labels, label_sets=sets).with_notes(notes)
    return replace(manifest, label_hint=hint and hint.lstrip())


def _zeros_and_ones(cells: Sequence[str], counts: Counter[str]) -> np.ndarray:
    """Parses cells as 0, 1, or -1 for anything else. It is empty unless most cells are 0 or 1."""

    def flag(cell: str) -> int:
        if is_no_number(cell) or cell.lower() in ("true", "false"):
            return int(cell.lower() == "true")
        try:
            return {0.0: 0, 1.0: 1}.get(float(cell.replace(",", ".")), -1)
        except ValueError:
            return -1

    known = {cell: flag(cell) for cell in counts}
    filled = [(known[cell], count) for cell, count in counts.items() if not is_no_number(cell)]
    if sum(count if value >= 0 else -count for value, count in filled) <= 0:
        return np.empty(0, np.int8)
    return np.array([known[cell] for cell in cells], np.int8)


def _one_hot(
    flags: dict[str, np.ndarray], table: str, notes: Notes
) -> tuple[list[str] | None, str | None]:
    """Returns the labels of one-hot columns, or else a sentence on what is wrong with them."""
    names = [name for name, column in flags.items() if column.min() >= 0]
    if not names or len(flags) < 2:
        return None, None
    marked = np.stack([flags[name] for name in names])
    ones = marked.sum(axis=0)
    if several := int((ones > 1).sum()):
        return None, (
            f"{table} has several ones among {some(names)} in {several:,} rows. Set "
            f"{_MULTILABEL}, or set dataset.label_column to one of those columns."
        )
    for name in flags.keys() - names:
        if not ones[flags[name] == 1].any():  # so it is one of the classes
            problem = f"The column {name} of {table} has cells other than 0 and 1; correct them."
            notes.warn(f"no labels are used: {problem}")
            return None, problem
    if len(names) < 2 or 2 * ones.sum() <= len(ones):  # a rare flag, such as `blurred`
        return None, None
    notes.add(f"{table} has a column for each class: {some(names)}")
    names = ["" if name.lower() in _NO_CLASSES else tidy(name) for name in names]
    firsts = zip(marked.argmax(axis=0).tolist(), ones.tolist(), strict=True)
    return [names[first] if count else "" for first, count in firsts], None


def _label_sets(columns: Mapping[str, Sequence[str]], table: str) -> LabelSets | None:
    """Reads yes/no columns. An empty row is unlabelled; any other empty cell means no."""
    found = {
        name: marks
        for name, cells in columns.items()
        if name.lower() not in _NO_CLASSES and (marks := column_marks(cells)) is not None
    }
    if len(found) < 2:
        return None
    names, marks = list(found), np.stack(list(found.values()), axis=1)
    if not (marks == 0).any():  # CelebA writes -1 for no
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
    is_written_out = gaps < (marks == 0).sum()  # if so, an empty cell may be a mistake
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
    return LabelSets(list(map(tidy, names)), marks, (Note(remark),), flaw)


def column_marks(cells: Sequence[str]) -> np.ndarray | None:
    """Parses cells as 1 for yes and 0 for no. Returns None unless most filled cells are either."""
    counts = Counter(cells)
    known = {cell: _mark(cell) for cell in counts}
    weights = {_EMPTY: 0, _OTHER: -1}
    if sum(count * weights.get(known[cell], 1) for cell, count in counts.items()) <= 0:
        return None
    if {"f", "m"} <= {cell.lower() for cell in counts}:  # F means female here, not false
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
