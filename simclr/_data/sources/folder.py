"""Image files in a tree of folders."""

import os
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from simclr._console import warn
from simclr._data.sources.catalog import Catalog, file_stamps, is_clutter
from simclr._errors import UserError
from simclr._files import read_bytes


@dataclass
class FileReader:
    root: str
    names: list[str]

    def path(self, row: int) -> str:
        return os.path.join(self.root, self.names[row])

    def __getitem__(self, row: int) -> bytes:
        return read_bytes(self.path(row))


def list_files(root: Path) -> list[str]:
    """Sorted relative paths. Links are followed, and no folder is entered twice."""
    names, seen = [], set()
    queue, links = deque([""]), deque[str]()
    while queue or links:
        prefix = (queue or links).popleft()  # real folders first, so they keep their names
        folder = root / prefix
        try:
            real = folder.resolve()
            if real in seen or real in root.resolve().parents:
                warn(f"passed over {folder}, a link to a folder that is already included")
                continue
            seen.add(real)
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            raise UserError(f"cannot list {folder}: {error.strerror}. Check its access.") from error
        for entry in entries:
            if is_clutter(entry.name):
                continue
            linked = entry.is_symlink()
            if os.path.isdir(entry) if linked else entry.is_dir():
                (links if linked else queue).append(f"{prefix}{entry.name}/")
            # A broken link is kept, to be named as unreadable.
            elif (linked and not os.path.exists(entry)) or entry.is_file():
                names.append(prefix + entry.name)
            else:
                warn(f"passed over {entry.path}, which is not a regular file")
    return sorted(names)


def catalog_of_files(root: Path, names: list[str]) -> Catalog:
    reader = FileReader(str(root), names)
    return Catalog(reader, names, file_stamps(map(reader.path, range(len(names)))))
