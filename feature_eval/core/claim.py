"""Locks a command's output before any data is read, and removes it if it is left unfinished."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from simclr.data import CPU
from simclr.engine import World
from simclr.io.errors import UserError
from simclr.io.files import OUTPUT_MARKER, refuse_existing, unused_path, unwritable
from simclr.io.run_folder import RunFolder

_ONE_PROCESS = World(CPU)


@contextmanager
def claim_output(
    path: Path | None, world: World = _ONE_PROCESS, *, files: Sequence[str] | None = None
) -> Iterator["Output"]:
    """Holds an output file that must not exist yet, or a folder that must not have these `files`.

    Every process calls it. Without a path, nothing is held until `Output.or_default` is called.
    """
    with ExitStack() as stack:
        output = Output(world, files, stack)
        if path:
            world.on_rank_zero(lambda: output.lock(path))
            output.path = path
        yield output


class Output:
    """The output of a running command.

    A command passes each file through `add` before writing it, and calls `finish` after the last.
    Until then the files are listed in a journal, from which they are deleted if the command fails.
    If it is killed, the next command with this output deletes them.
    """

    path: Path

    def __init__(self, world: World, files: Sequence[str] | None, stack: ExitStack) -> None:
        self._world, self._files, self._stack = world, files, stack

    def or_default(self, default: Path) -> Path:
        """The claimed path. If none was given, this claims `default`, or `default-2` and so on."""
        if not hasattr(self, "path"):
            self.path = self._world.on_rank_zero(lambda: self.lock(unused_path(default)))
        return self.path

    def lock(self, path: Path) -> Path:
        is_folder = self._files is not None
        folder, prefix = (path, "") if is_folder else (path.parent, f".{path.name}")
        if RunFolder(path).environment.exists():
            raise UserError(f"{path} holds a training run. Choose another folder, or one in it.")
        if os.path.isfile(folder):
            raise UserError(f"{folder} is a file. Choose a folder for the output.")
        lock = FileLock(folder / f"{prefix}.lock")
        self._journal = folder / f"{prefix}.simclr-journal"
        try:
            self._stack.callback(_remove, _missing_folders(folder))
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
            self._stack.callback(lock.release)
            self._stack.callback(_remove, [Path(lock.lock_file)])
            self._remove_unfinished()
            if is_folder and set(os.listdir(folder)) <= {".lock", OUTPUT_MARKER}:
                (folder / OUTPUT_MARKER).touch()
                self._stack.callback(_unmark_if_unused, folder)
        except Timeout:
            raise UserError(
                f"another process is writing {path}. Stop it, or choose another output. If it has "
                f"died on another machine, delete {lock.lock_file}."
            ) from None
        except OSError as error:
            raise unwritable(path, error) from error
        self._stack.callback(self._remove_unfinished)
        for each in [path] if self._files is None else [path / name for name in self._files]:
            refuse_existing(each)
        return path

    def add(self, path: Path) -> Path:
        """Records a file that is about to be written, and refuses one that exists."""
        if path.exists():
            refuse_existing(path)
        base, entries = self._journal.parent, _missing_folders(path.parent)
        is_marked = not entries or any((x / OUTPUT_MARKER).exists() for x in entries[0].parents)
        markers = [] if is_marked else [entries[0] / OUTPUT_MARKER]
        entries += [*markers, path.with_name(f".{path.name}.{os.getpid()}.partial"), path]
        try:
            with self._journal.open("ab") as journal:
                journal.writelines(os.fsencode(x.relative_to(base)) + b"\0" for x in entries)
            path.parent.mkdir(parents=True, exist_ok=True)
            for marker in markers:
                marker.touch()
        except OSError as error:
            raise unwritable(path, error) from error
        return path

    def finish(self) -> None:
        """Keeps the files that were added, whatever happens later."""
        self._journal.unlink(missing_ok=True)

    def _remove_unfinished(self) -> None:
        if self._journal.is_file():
            names = map(Path, os.fsdecode(self._journal.read_bytes()).split("\0")[:-1])
            inside = (name for name in names if not name.anchor and ".." not in name.parts)
            _remove([self._journal, *(self._journal.parent / name for name in inside)])


def _missing_folders(folder: Path) -> list[Path]:
    """The folders that making this one would create, the outermost first."""
    return [each for each in (*reversed(folder.parents), folder) if not os.path.exists(each)]


def _unmark_if_unused(folder: Path) -> None:
    if all(each.name in (".lock", OUTPUT_MARKER) for each in folder.glob("*")):
        _remove([folder / OUTPUT_MARKER])


def _remove(paths: list[Path]) -> None:
    """Deletes files and empty folders, the last first."""
    for path in reversed(paths):
        with suppress(OSError):
            path.rmdir() if path.is_dir() else path.unlink()
