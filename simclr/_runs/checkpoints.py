"""last.pt, previous.pt and best.pt. Whenever a save is cut off, one whole file remains."""

import shutil
from pathlib import Path
from typing import Any

from simclr._console import warn
from simclr._errors import UserError
from simclr._files import atomic
from simclr._tensor_files import check_version, is_ours, load_tensors, write_tensors


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.last, self.previous, self.best = (
            folder / f"{name}.pt" for name in ("last", "previous", "best")
        )
        self._last_is_whole = False

    def save(self, content: dict[str, Any]) -> None:
        with atomic(self.last) as draft:
            write_tensors(content, draft)
            if self._last_is_whole:  # a damaged file must not push out the good one
                self.last.replace(self.previous)
        self._last_is_whole = True

    def keep_as_best(self, path: Path) -> None:
        with atomic(self.best) as draft:
            shutil.copyfile(path, draft)

    def newest(self) -> tuple[Path, dict[str, Any]] | None:
        """The latest checkpoint that is whole, or None if none was ever saved."""
        damaged = []
        for path in filter(Path.exists, (self.last, self.previous, self.best)):
            try:
                content = load_tensors(path)
            except UserError:
                content = None
            if not is_ours(content):
                damaged.append(path.name)
                continue
            check_version(content, path)
            if damaged:
                warn(f"{' and '.join(damaged)} in {self.folder}: damaged, so {path.name} is used")
            self._last_is_whole = path == self.last
            return path, content
        if damaged:
            raise UserError(
                f"every checkpoint in {self.folder} is damaged ({', '.join(damaged)}). Restore "
                "one from a backup, or start again with another --out."
            )
        return None
