"""Assigns each class name an index that is the same in all splits."""

from pathlib import Path

import numpy as np

from simclr.io.console import some
from simclr.io.errors import UserError
from simclr.io.notes import Notes
from simclr.labels import LabelSets, identity, in_class_order, read_class_list
from simclr.manifest import Manifest


def number_classes(
    manifest: Manifest,
    readable: np.ndarray,
    notes: Notes,
    class_file: str | None,
    encoding: str | None = None,
) -> tuple[list[str], np.ndarray]:
    """Returns the class names, and each row's class index, which is -1 without a label."""
    labels = manifest.labels or [""] * len(manifest.names)
    present = {labels[row] for row in readable.tolist()} - {""}
    others = present - {"-1"}
    if "-1" in present and others != {"1"} and all(name.isdecimal() for name in others):
        notes.add(f"{labels.count('-1'):,} images have the label -1, which counts as none")
        present = others
    if not present:
        return [], np.full(len(labels), -1)
    classes = manifest.class_order or in_class_order(present)
    positions = {name: position for position, name in enumerate(classes)}
    if class_file:
        classes, positions = _listed(present, class_file, encoding, notes)
    return classes, np.fromiter((positions.get(label, -1) for label in labels), np.int64)


def in_listed_order(
    sets: LabelSets, class_file: str, encoding: str | None, notes: Notes
) -> LabelSets:
    """Reorders label sets by the class list in `class_file`."""
    return sets.as_classes(*_listed(set(sets.classes), class_file, encoding, notes))


def _listed(
    present: set[str], class_file: str, encoding: str | None, notes: Notes
) -> tuple[list[str], dict[str, int]]:
    classes = read_class_list(Path(class_file), encoding, notes)
    positions = _positions_in(classes, present)
    if not positions and all(name.isdecimal() for name in present):  # labels are line indices
        positions = {name: int(name) for name in present if int(name) < len(classes)}
    if missing := sorted(present - positions.keys()):
        raise UserError(f"{class_file} lacks the classes {some(missing)}. Add a line for each.")
    return classes, positions


def _positions_in(classes: list[str], names: set[str]) -> dict[str, int]:
    """Matches names to classes exactly, or else by a spelling that no other name has taken."""
    exact = {name: position for position, name in enumerate(classes)}
    spelt = {identity(name): position for name, position in exact.items() if name not in names}
    positions = {name: exact[name] for name in names & exact.keys()}
    for name in sorted(names - exact.keys()):
        if identity(name) in spelt:
            positions[name] = spelt.pop(identity(name))
    return positions
