"""Finds the columns of a table by their usual names, or by the settings."""

import re
from collections.abc import Sequence

from simclr._config.dataset import DatasetSettings
from simclr._data.sources.catalog import TRAIN
from simclr._data.sources.words import splits_of_names
from simclr._errors import UserError

USUAL_NAMES = {
    "path": ("path", "filepath", "imagepath", "imgpath", "file", "filename", "image", "img"),
    "label": ("label", "class", "category", "labels", "classname", "finelabel"),
    "target": ("target", "value"),
    "split": ("split", "subset", "partition", "set"),
    "group": ("group", "groupid", "patient", "patientid", "slide", "slideid"),
}


class MissingColumnError(UserError):
    key: str  # the setting that names it


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def chosen_name(settings: DatasetSettings, role: str) -> str | None:
    name: str | None = getattr(settings, f"{role}_column")
    return name


def find_columns(header: Sequence[str], settings: DatasetSettings, table: str) -> dict[str, int]:
    """The position of each role's column. Columns named in the settings are taken first."""
    names, found = [plain(name) for name in header], {}
    for role in USUAL_NAMES:
        if (name := chosen_name(settings, role)) is None:
            continue
        if plain(name) in names:
            found[role] = names.index(plain(name))
        elif name.isdecimal() and len(name) < 9 and 1 <= int(name) <= len(names):
            found[role] = int(name) - 1
        else:
            choices = ", ".join(filter(None, header)) or f"1 to {len(names)}"
            error = MissingColumnError(
                f"{table} has no column {name}. Set dataset.{role}_column to: {choices}."
            )
            error.key = f"{role}_column"
            raise error
    for role, usual in USUAL_NAMES.items():
        name = next((name for name in usual if name in names), None)
        if role in found or name is None or names.index(name) in found.values():
            continue
        if names.count(name) > 1:
            raise UserError(
                f"{table} has two columns called {name}. Set dataset.{role}_column to the "
                "number of the right one."
            )
        found[role] = names.index(name)
    return found


def split_column(cells: Sequence[str], table: str, lines: Sequence[int]) -> list[str]:
    """A blank cell means training. Any other unknown word is refused."""
    known = splits_of_names(set(cells)) | {"": TRAIN}
    splits = [known.get(cell, "") for cell in cells]
    if "" in splits:
        row = splits.index("")
        raise UserError(
            f"{table}, line {lines[row]}: {cells[row]!r} is not a split. "
            "Use train, val, test or unlabeled."
        )
    return splits
