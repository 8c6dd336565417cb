"""Turns the columns of a user's table into labels, targets, splits, group ids and positions."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.ingest.class_columns import with_class_columns
from simclr.ingest.given_splits import split_column, splits_among
from simclr.ingest.groups import group_noun, is_stated, with_id_columns
from simclr.ingest.labels import known_separator, with_label_cells
from simclr.ingest.rows import LISTS, Rows
from simclr.ingest.tables import parse_numbers, plain
from simclr.io.errors import UserError
from simclr.io.files import unescape_formula
from simclr.io.notes import Notes
from simclr.labels import LabelSets, is_no_number
from simclr.manifest import Manifest

_NUMBER = re.compile(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?")
_ZERO_DECIMALS = re.compile(r"[+-]?\d+[.,]0+")


def annotate(manifest: Manifest, rows: Rows, settings: DatasetSettings) -> Manifest:
    """Adds what a table says about the images. The table must have the manifest's rows."""
    manifest, spare = with_splits_and_places(manifest, rows, settings)
    if settings.labels == "none":
        return manifest
    labels, targets = rows.by_role.get("label"), rows.by_role.get("target")
    if (
        labels is None
        and targets
        and not settings.target_column
        and (not _mostly_numbers(targets) or known_separator(targets, settings))
    ):
        labels, targets = targets, None
    elif labels and not known_separator(labels, settings):
        may_be_targets = targets is None and not settings.label_column
        labels, fractions = _classes_or_fractions(labels, rows, may_be_targets)
        targets = targets or fractions
    if labels:
        manifest = with_label_cells(manifest, labels, rows.table, settings)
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
