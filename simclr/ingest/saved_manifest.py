"""Saves a run's manifest, and restores it on a resume so that nothing is inferred again.

Beside dataset.csv lies dataset.json. It records where the sources were, and digests that show
whether the table or the sources have changed since.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from simclr.config.dataset import DatasetSettings
from simclr.config.layers import FROM_PYTHON
from simclr.ingest.arrays import BUNDLED, NAMED
from simclr.ingest.dataset_csv import read_unedited, write_dataset_csv
from simclr.ingest.files import SHARD_SUFFIXES, list_files, matching_shards
from simclr.io.console import Notes
from simclr.io.files import open_regular, read_bytes, write_json
from simclr.manifest import Manifest

_TABLE, _RECORD = "dataset.csv", "dataset.json"
_FORMAT, _RULES = 1, 2
_DESCRIBING_SUFFIXES = (".csv", ".tsv", ".jsonl", ".xlsx", *SHARD_SUFFIXES)  # these hold labels


def save_manifest(manifest: Manifest, settings: DatasetSettings, run: Path) -> None:
    """Writes dataset.csv into a run's folder, with the record that a resume needs to trust it."""
    table = run / _TABLE
    if os.path.realpath(table) in map(os.path.realpath, _sources(settings)):
        # The table is this run's own source, and rewriting it would drop the user's columns.
        (run / _RECORD).unlink(missing_ok=True)
        return
    write_dataset_csv(manifest, table)
    record = {"format": _FORMAT, "table": _digest(table), "listing": _listing(settings)}
    write_json(run / _RECORD, record | {"places": _places(settings), "rules": _RULES})


def has_earlier_rules(run: Path) -> bool:
    """Whether a run began before files were recognised by their content."""
    try:
        return "rules" not in json.loads(read_bytes(run / _RECORD))
    except (OSError, ValueError):
        return not (run / _TABLE).exists()


def recorded_manifest(run: Path, settings: DatasetSettings, notes: Notes) -> Manifest | None:
    """Reads the table that a run saved, with its paths moved to where the settings now point.

    Returns None if the sources have to be read again. The reason is then added to `notes`.
    """
    table = run / _TABLE
    if not (run / _RECORD).is_file() or FROM_PYTHON in _sources(settings):
        return None
    try:
        record = json.loads(read_bytes(run / _RECORD))
        is_intact = record["format"] == _FORMAT and record["table"] == _digest(table)
    except (OSError, ValueError, KeyError):
        is_intact = False
    if not is_intact or record["listing"] != _listing(settings):
        changed = "the source" if is_intact else table
        notes.add(f"{changed} has changed since the run began, so the source is read again")
        return None

    places = zip(record["places"], _places(settings), strict=True)
    moves = {old: new for old, new in places if old and new}
    moves = {old: moves[old] for old in sorted(moves, key=len, reverse=True)}
    if all(old == new for old, new in moves.items()):
        return read_unedited(table, str, settings.encoding)

    def moved(path: str) -> str:
        old = next((old for old in moves if f"{path}{os.sep}".startswith(old + os.sep)), "")
        path = moves[old] + path.removeprefix(old) if old else path
        if not (os.path.exists(path) or os.path.basename(path) in NAMED):
            raise FileNotFoundError(path)
        return path

    try:
        return read_unedited(table, moved, settings.encoding)
    except FileNotFoundError as error:
        notes.add(f"{error} does not exist, so the moved source is read again")
        return None


def _sources(settings: DatasetSettings) -> list[str]:
    sources = [settings.source or str(BUNDLED), *settings.more_sources, settings.unlabeled]
    return list(filter(None, sources))


def _places(settings: DatasetSettings) -> list[str | None]:
    """Returns the paths that an image's path can start with. A later one takes precedence."""
    sources = _sources(settings)
    return [*map(os.path.dirname, sources), *sources, settings.root]


def _listing(settings: DatasetSettings) -> str:
    """Returns a digest of what the sources contain, without applying any inference rule.

    It detects added images and edited label files, which the saved table alone would hide.
    """
    found: list[Any] = [settings.labels, settings.layout, settings.encoding]
    for source in _sources(settings):
        if os.path.isdir(source):
            names = list_files(Path(source), with_outputs=True)
            files = [Path(source, x) for x in names if x.lower().endswith(_DESCRIBING_SUFFIXES)]
            found.append([names, *map(_digest, files)])
        else:
            files = [Path(source)] if os.path.exists(source) else matching_shards(source)
            found.append(list(map(_digest, files)))
    return hashlib.blake2b(json.dumps(found).encode(), digest_size=16).hexdigest()


def _digest(path: Path) -> str:
    """Hashes a table. Of a large archive, it hashes the size and the end, which holds any index."""
    try:
        with open_regular(path) as file:
            size = os.fstat(file.fileno()).st_size
            if path.name.lower().endswith((*SHARD_SUFFIXES, ".zip", ".npy", ".npz")):
                file.seek(max(0, size - 2**16))
            return f"{size}:{hashlib.file_digest(file, 'blake2b').hexdigest()[:32]}"
    except OSError:
        return "unreadable"
