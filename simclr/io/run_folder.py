"""The files of a run: its checkpoints, and the lock that keeps a second process out."""

import json
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from simclr.io.console import warn
from simclr.io.errors import UserError
from simclr.io.files import (
    atomic,
    read_text,
    remove_drafts,
    unused_path,
    unwritable,
    write_json,
    write_text,
)
from simclr.io.migrations import stored_splits
from simclr.io.tensor_files import (
    FORMAT,
    check_version,
    is_simclr_file,
    load_tensors,
    write_tensors,
)
from simclr.version import __version__


class Checkpoints:
    """last.pt, previous.pt and best.pt. If a save is interrupted, one intact file remains."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.last, self.previous, self.best = (
            folder / f"{name}.pt" for name in ("last", "previous", "best")
        )
        self._last_is_intact = False

    def save(self, content: dict[str, Any]) -> None:
        with atomic(self.last) as draft:
            write_tensors(content, draft)
            if self._last_is_intact:  # a damaged file must not push out the good one
                self.last.replace(self.previous)
        self._last_is_intact = True

    def keep_as_best(self, path: Path) -> None:
        with atomic(self.best) as draft:
            shutil.copyfile(path, draft)

    def newest(self) -> tuple[Path, dict[str, Any]] | None:
        """The latest intact checkpoint, or None if none was ever saved."""
        damaged = []
        for path in filter(Path.exists, (self.last, self.previous, self.best)):
            try:
                content = load_tensors(path)
            except UserError:
                content = None
            if not is_simclr_file(content):
                damaged.append(path.name)
                continue
            check_version(content, path)
            if damaged:
                warn(f"{' and '.join(damaged)} in {self.folder}: damaged, so {path.name} is used")
            self._last_is_intact = path == self.last
            return path, content
        if damaged:
            raise UserError(
                f"every checkpoint in {self.folder} is damaged ({', '.join(damaged)}). Restore "
                "one from a backup, or start again with another --out."
            )
        return None


RUNS = Path("runs")
ENCODER, MODEL = "encoder.pt", "model.pt"


class RunFolder:
    """The paths in a run's folder, its lock, and its records of the splits and the machine."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.environment = path / "config.yaml", path / "environment.json"
        self.encoder, self.model = path / ENCODER, path / MODEL
        self.metrics, self.log = path / "metrics.jsonl", path / "train.log"
        self.views, self._splits = path / "views.png", path / "splits.json"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self._lock = FileLock(path / ".lock")

    def __reduce__(self) -> tuple[Any, ...]:
        return RunFolder, (self.path,)  # a lock cannot go to another process

    @classmethod
    def around(cls, path: Path) -> "RunFolder | None":
        """The run that `path` belongs to, where that is a run folder or a weights file in one."""
        folder = path if path.is_dir() else path.parent
        run = cls(folder.parent if folder.name == "checkpoints" else folder)
        return run if run.environment.is_file() or run._splits.is_file() else None

    @classmethod
    def reserve(cls, path: Path) -> "RunFolder":
        """A new folder named like `path`, even if another process wants the same name."""
        while True:
            try:
                (candidate := unused_path(path)).mkdir(parents=True)
                return cls(candidate)
            except OSError as error:
                if not (isinstance(error, FileExistsError) and candidate.exists()):
                    raise unwritable(candidate, error) from error

    def lock(self) -> None:
        """Locks the folder. Where the disk has flock, the lock ends whenever its process does."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except Timeout:
            raise UserError(
                f"another process is running in {self.path}. Stop it, or choose another --out. "
                f"If it has died on another machine, delete {self._lock.lock_file}."
            ) from None
        except OSError as error:
            raise unwritable(self.path, error) from error
        remove_drafts(self.path)
        remove_drafts(self.checkpoints.folder)

    def unlock(self) -> None:
        self._lock.release(force=True)

    def refuse_if_taken(self, resume: bool) -> None:
        """Refuses a folder whose files a run would overwrite. Other files may be there."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Give --out a folder.")
        is_run = self.environment.exists()
        if is_run and not resume:
            raise UserError(
                f"{self.path} already holds a run. Add --resume to continue it, or choose "
                "another --out."
            )
        ours = (self.config, self.encoder, self.model, self.metrics, self.log, self._splits)
        found = [path for path in (*ours, self.checkpoints.folder) if path.exists()]
        found += [*self.path.glob("events.out.tfevents.*"), *self.path.glob("results.json")]
        if found and not is_run:
            raise UserError(f"{found[0]} already exists. Choose another --out.")

    def record_environment(self, details: dict[str, Any]) -> None:
        packages = ("torch", "torchvision", "numpy", "pillow")
        environment = {
            **FORMAT,
            "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "command": sys.orig_argv,
            "simclr": __version__,
            "commit": _commit(),
            "python": platform.python_version(),
            "platform": platform.platform(),
            **{name: version(name) for name in packages},
            "cuda": torch.version.cuda,
        }
        write_json(self.environment, environment | details)

    def record_splits(
        self, made_test: list[str], validation: list[str], copies: Sequence[list[str]] = ()
    ) -> None:
        names = {"test": made_test, "validation": validation, "copies": list(copies)}
        write_json(self._splits, FORMAT | names)

    def record_unreadable(self, lines: list[str]) -> None:
        if lines:
            write_text(self.path / "unreadable.txt", "".join(f"{line}\n" for line in lines))

    def recorded(self, split: str) -> list[Any] | None:
        """The image names that the run recorded under `validation`, `test` or `copies`."""
        if not self._splits.is_file():
            return None
        try:
            return list(stored_splits(json.loads(read_text(self._splits)))[split])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{self._splits} is damaged. Restore it, or remove it to have the split made again."
            ) from error


def read_metrics(run: RunFolder) -> list[dict[str, float]]:
    """The rows of metrics.jsonl. A live or killed run may end in part of one, which is skipped."""
    text = run.metrics.read_text() if run.metrics.is_file() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def _commit() -> str | None:
    checkout = Path(__file__).parents[2]
    if not (checkout / ".git").exists():
        return None
    try:
        words = ["git", "-C", str(checkout), "describe", "--always", "--dirty"]
        return subprocess.run(words, capture_output=True, text=True).stdout.strip() or None
    except FileNotFoundError:
        return None
