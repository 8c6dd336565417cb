"""A CSV file that is written incrementally, and can be resumed after the process is killed."""

import glob
import os
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from feature_eval.core.tasks.task import Columns
from simclr.io.errors import UserError
from simclr.io.files import open_csv, refuse_existing, unwritable, write_rows


class GrowingCsv:
    """Writes to `NAME.csv.KEY.partial`, and renames it at the end. KEY identifies the inputs."""

    def __init__(self, path: Path, key: str) -> None:
        self._path, self._draft = path, path.with_name(f"{path.name}.{key[:12]}.partial")
        self._lock = FileLock(path.with_name(f".{path.name}.lock"))
        self.was_begun, self.rows_done = self._draft.exists(), 0  # by an earlier command

    def __enter__(self) -> Self:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
            self.rows_done = max(0, _keep_whole_lines(self._draft) - 1)
            self._file = open_csv(self._draft, "a" if self.rows_done else "w")
        except Timeout:
            raise UserError(
                f"another process is writing {self._path}. Stop it, or choose another --out."
            ) from None
        except OSError as error:
            raise unwritable(self._path, error) from error
        return self

    def add(self, table: Columns) -> None:
        try:
            header = None if self._file.tell() else list(table)
            write_rows(self._file, header, zip(*table.values(), strict=True))
            self._file.flush()
        except OSError as error:
            raise unwritable(self._path, error) from error

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            with self._file:
                os.fsync(self._file.fileno())
            if not error:
                refuse_existing(self._path)
                self._draft.replace(self._path)
                for stale in self._path.parent.glob(
                    f"{glob.escape(self._path.name)}.{'?' * 12}.partial"
                ):
                    stale.unlink()
            elif isinstance(error, UserError) and not isinstance(error.__cause__, OSError):
                self._draft.unlink()  # the images were refused, so its rows may be wrong
        except OSError as failure:
            raise unwritable(self._path, failure) from failure
        finally:
            self._lock.release()
            Path(self._lock.lock_file).unlink(missing_ok=True)


def _keep_whole_lines(path: Path) -> int:
    """Truncates an unfinished last row, and returns the number of complete rows."""
    lines = end = position = quotes = 0
    with path.open("ab+") as file:
        file.seek(0)
        for text in file:
            position, quotes = position + len(text), quotes + text.count(b'"')
            if text.endswith(b"\r\n") and not quotes % 2:  # not inside a quoted cell
                lines, end = lines + 1, position
        file.truncate(end)
    return lines
