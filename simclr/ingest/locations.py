"""Opens images by their locations, which may lie in any mix of files, archives and arrays."""

import os
from collections import defaultdict
from functools import cache

import numpy as np

from simclr.ingest.archives import open_tar_members, open_zip_members
from simclr.ingest.arrays import NAMED, open_arrays, read_named
from simclr.ingest.files import SHARD_SUFFIXES, TAR_SUFFIXES, FileReader
from simclr.ingest.parquet import open_columns
from simclr.io.errors import UserError
from simclr.manifest import CombinedReader, Location, SourceReader


def open_locations(locations: list[Location], encoding: str | None, table: str) -> SourceReader:
    """Returns a reader of the given images. `table` names their list in error messages."""
    # All tar files share one reader, and so do Parquet files, so that only one is open at a time.
    kind_of = cache(lambda path: next(filter(path.lower().endswith, SHARD_SUFFIXES), path))
    rows_by_kind = defaultdict(list)
    for row, location in enumerate(locations):
        rows_by_kind[kind_of(location.container)].append(row)
    try:
        readers = [
            _open_kind(kind, [locations[row] for row in rows], encoding)
            for kind, rows in rows_by_kind.items()
        ]
    except KeyError as error:
        raise UserError(
            f"{table} lists {error.args[0]}, which does not exist. Correct the path and member "
            "columns, or remove the row."
        ) from error
    order = [row for rows in rows_by_kind.values() for row in rows]
    return CombinedReader(readers, np.argsort(order))


def _open_kind(kind: str, locations: list[Location], encoding: str | None) -> SourceReader:
    """Opens images in one kind of container. Raises KeyError for a missing one."""
    if not kind:
        bands = {at.members[0]: list(at.members) for at in locations if len(at.members) > 1}
        return FileReader("", [at.members[0] for at in locations], bands)
    # In arrays and tables, a member is `name/row`.
    origins = list(dict.fromkeys((x.container, x.members[0].rpartition("/")[0]) for x in locations))
    if os.path.basename(kind) in NAMED:
        whole = read_named(os.path.basename(kind), os.path.dirname(kind)).reader
    elif missing := [file for file in dict(origins) if not os.path.isfile(file)]:
        raise KeyError(missing[0])
    elif kind in TAR_SUFFIXES:
        return open_tar_members(locations)
    elif kind.lower().endswith(".zip"):
        return open_zip_members(locations, encoding)
    elif kind == ".parquet":
        whole = open_columns(origins)
    else:
        whole = open_arrays(kind, {name for _, name in origins})

    def key(at: Location) -> str:
        return f"{at.container}/{at.members[0]}" if kind == ".parquet" else at.members[0]

    row_of = {key(whole.locate(row)): row for row in range(len(whole))}
    return CombinedReader([whole], np.array([row_of[key(at)] for at in locations]))
