"""Turns the columns of a user's table into labels, targets, splits, group ids and positions."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.ingest.groups import group_noun, is_stated, with_id_columns
from simclr.ingest.labels import known_separator, with_label_cells
from simclr.ingest.rows import LISTS, Rows
from simclr.ingest.splits import split_column, splits_among
from simclr.ingest.tables import EMPTY, MINUS_ONE, column_marks, mark_of, parse_numbers, plain
from simclr.io.console import Note, Notes, some
from simclr.io.errors import UserError
from simclr.io.files import unescape_formula
from simclr.labels import LabelSets, is_no_number, tidy
from simclr.manifest import Manifest

_NUMBER = re.compile(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?")
_ZERO_DECIMALS = re.compile(r"[+-]?\d+[.,]0+")
_NO_CLASSES = ("unlabeled", "unlabelled")  # columns that mark images without a label


def annotate(manifest: Manifest, rows: Rows, settings: DatasetSettings) -> Manifest:
    """Adds what a table says about the images. The table must have the manifest's rows."""
    manifest, spare = with_splits_and_places(manifest, rows, settings)
    if settings.labels == "none":
        return manifest
    labels, targets = rows.by_role.get("label"), rows.by_role.get("target")
    if labels is None and targets and not settings.target_column:
        if not _mostly_numbers(targets) or known_separator(targets, settings):
            labels, targets = targets, None
    elif labels and not known_separator(labels, settings):
        may_be_targets = targets is None and not settings.label_column
        labels, fractions = _classes_or_fractions(labels, rows, may_be_targets)
        targets = targets or fractions
    if labels:
        manifest = with_label_cells(manifest, labels, rows.table, settings)
        manifest = replace(manifest, label_conflict=rows.conflict)
    if targets:
        numbers = parse_numbers(targets, rows.delimiter, rows.table, rows.lines)
        manifest = manifest.with_columns(targets=numbers)
    if not labels and not targets:
        manifest = with_class_columns(manifest, spare, rows.table)
    if LISTS in rows.spare:
        manifest = with_label_lists(manifest, LabelSets.of_cells(rows.spare[LISTS]), rows.table)
    return manifest


def with_splits_and_places(
    manifest: Manifest, rows: Rows, settings: DatasetSettings
) -> tuple[Manifest, dict[str, list[str]]]:
    """Sets the splits, group ids and positions. Also returns the columns that remain unused."""
    cells, spare, splits, notes = rows.by_role, rows.spare, manifest.splits, Notes()
    if "split" in cells:
        splits = split_column(cells["split"], rows.table, rows.lines, notes, settings.split_column)
    elif settings.infer and settings.layout != "classes":
        has_labels = bool({"label", "target"} & cells.keys())
        splits, used = splits_among(spare, rows.table, has_labels, splits, notes)
        spare = {title: column for title, column in spare.items() if title not in used}
    ids = {title: list(map(unescape_formula, spare[title])) for title in spare if group_noun(title)}
    if settings.group_column and "group" in cells:
        ids[settings.group_column] = cells["group"]
    if manifest.positions is None:
        manifest = manifest.with_columns(positions=_positions_among(spare, rows, notes))
    manifest = with_id_columns(manifest, ids).with_columns(splits=splits).with_notes(notes)
    return manifest, {title: column for title, column in spare.items() if not is_stated(title)}


def _positions_among(columns: dict[str, list[str]], rows: Rows, notes: Notes) -> np.ndarray | None:
    """Reads the columns x and y. They may mean something else, so they never cause an error."""
    by_name = {plain(name): cells for name, cells in columns.items()}
    pair = [by_name[name] for name in "xy" if name in by_name]
    if len(pair) < 2 or not all(map(_mostly_numbers, pair)):
        return None
    try:
        numbers = [parse_numbers(cells, rows.delimiter, rows.table, rows.lines) for cells in pair]
    except UserError:
        notes.warn(f"the columns x and y of {rows.table} are not all numbers, so they are ignored")
        return None
    positions = np.stack(numbers, axis=1)
    positions[np.isnan(positions).any(axis=1)] = np.nan
    return positions


def with_label_lists(manifest: Manifest, sets: LabelSets, table: str) -> Manifest:
    """Sets label sets that came from a column of lists, with a hint for single-label tasks."""
    hint = (
        f"{table} has a list of labels for each image. Set task=multilabel, or set "
        "dataset.label_column to another column."
    )
    return replace(manifest.with_columns(label_sets=sets), label_hint=hint)


def _mostly_numbers(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells if not is_no_number(cell)]
    return 2 * sum(bool(re.search(r"^\W*\d", cell)) for cell in filled) > len(filled)


def _classes_or_fractions(
    cells: list[str], rows: Rows, may_be_targets: bool
) -> tuple[list[str] | None, list[str] | None]:
    """Returns (labels, targets): the cells are targets if they are numbers with fractions."""
    filled = {cell for cell in set(cells) if not is_no_number(cell)}
    marked = {cell for cell in filled if not cell.lstrip("+-").isdecimal()}
    if not marked or not all(map(_NUMBER.fullmatch, filled)):
        return cells, None
    if all(map(_ZERO_DECIMALS.fullmatch, marked)):
        doubtful = {cell for cell in marked if re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]000", cell)}
        if not doubtful:
            return [re.sub(r"[.,]0+$", "", cell) for cell in cells], None
        if doubtful == marked != filled:
            row = next(row for row, cell in enumerate(cells) if cell in doubtful)
            raise UserError(
                f"{rows.table}, line {rows.lines[row]}: the label {cells[row]} may be a fraction "
                "or thousands. Save the column without thousands separators and decimals."
            )
    elif not may_be_targets:
        return cells, None
    numbers = parse_numbers(cells, rows.delimiter, rows.table, rows.lines)
    if np.nan_to_num(numbers % 1).any():
        return None, cells
    whole = zip(cells, numbers.tolist(), strict=True)
    return [str(int(number)) if cell in marked else cell for cell, number in whole], None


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
    if sets and not labels and "task=multilabel" not in (hint or ""):
        hint = f"{hint or ''} If the columns {some(sets.classes)} are classes, set task=multilabel."
    manifest = manifest.with_columns(labels=labels, label_sets=sets).with_notes(notes)
    return replace(manifest, label_hint=hint and hint.lstrip())


def _zeros_and_ones(cells: Sequence[str], counts: Counter[str]) -> np.ndarray:
    """Parses cells as 0, 1, or -1 for anything else. It is empty unless most cells are 0 or 1."""
    filled = {cell: max(-1, mark_of(cell, ["true"], ["false"])) for cell in counts}
    filled = {cell: flag for cell, flag in filled.items() if not is_no_number(cell)}
    if sum(counts[cell] if flag >= 0 else -counts[cell] for cell, flag in filled.items()) <= 0:
        return np.empty(0, np.int8)
    return np.array([filled.get(cell, 0) for cell in cells], np.int8)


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
            f"task=multilabel, or set dataset.label_column to one of those columns."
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
        marks[marks == MINUS_ONE] = 0
    if not (marks == 1).any():
        return None
    flaw = None
    if len(odd := np.argwhere(marks < EMPTY)):
        row, column = odd[0].tolist()
        flaw = (
            f"the column {names[column]} of {table} holds {columns[names[column]][row]!r}. "
            "Write 1 or 0, yes or no, or x, or leave the cell empty."
        )
    is_blank = (marks == EMPTY).all(axis=1)
    gaps = int((marks[~is_blank] == EMPTY).sum())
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
