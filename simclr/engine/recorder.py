"""Claims a run's folder before any work is done, and writes to it from the lead process."""

import errno
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from simclr.config.layers import flatten, to_yaml
from simclr.config.schema import TrainingSettings
from simclr.engine.devices import describe_device
from simclr.engine.distributed import World
from simclr.engine.logs import Logs
from simclr.engine.resume import (
    SOURCE_KEYS,
    Fingerprints,
    check_same_inputs,
    check_same_kind,
    resumed_settings,
)
from simclr.io.console import command, notice, transcript
from simclr.io.errors import UserError
from simclr.io.files import unwritable, write_text
from simclr.io.migrations import with_training_record
from simclr.io.run_folder import RunFolder
from simclr.io.tensor_files import load_tensors

S = TypeVar("S", bound=TrainingSettings, covariant=True)


@dataclass(frozen=True)
class Request(Generic[S]):
    """What the user asked for."""

    settings: S
    named: Collection[str]  # the keys that the user set
    out: Path | None
    default_out: Path
    resume: bool
    words: tuple[str, ...] = ()  # the command line; empty from Python
    made_test: Collection[str] | None = None  # a test split that the caller has made already

    @property
    def names_data(self) -> bool:
        return any(key in self.named for key in SOURCE_KEYS)

    def how_to_resume(self, folder: Path) -> str:
        if not self.words:
            return f"the same call with out={str(folder)!r}, resume=True"
        out = () if self.out else ("--out", folder)
        return command(*self.words, *out, *(() if self.resume else ("--resume",)))


@dataclass(frozen=True)
class LockedRunDir(Generic[S]):
    """A run's folder, with any checkpoint that an earlier start left in it."""

    request: Request[S]
    folder: RunFolder
    settings: S  # as asked for, or on a resume, as saved
    saved: dict[str, Any] | None  # the checkpoint that is being resumed, or the final weights
    is_finished: bool
    said: list[str]  # what has been printed and is not yet in train.log

    @property
    def requested(self) -> dict[str, Any]:
        """The settings of the run's first start, as they were given."""
        return self.saved["requested"] if self.saved else flatten(self.request.settings)

    def check_inputs(self, fingerprints: Fingerprints) -> None:
        if self.saved:
            check_same_inputs(fingerprints, self.saved["training"]["data"], self.folder.path)


@contextmanager
def locked_run_dir(request: Request[S], final_name: str, world: World) -> Iterator[LockedRunDir[S]]:
    """Takes a run's folder, and finds what there is to resume.

    Refuses a folder that is taken. A run is finished once it has the file `final_name`.
    """
    if request.resume and not request.out:
        raise UserError("--resume needs --out, the folder of the run to continue.")
    folder = RunFolder(request.out or request.default_out)
    with transcript() as said:
        try:
            is_finished, saved = world.on_rank_zero(
                lambda: _find_saved(request, folder, final_name)
            )
            settings = request.settings
            if saved:
                settings = resumed_settings(settings, request.named, saved)
            elif request.resume:
                notice(f"{folder.path} has no checkpoint, so the run starts from the beginning")
            yield LockedRunDir(request, folder, settings, saved, is_finished, said)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise unwritable(folder.path, error) from error
        finally:
            folder.unlock()


def _find_saved(
    request: Request[S], folder: RunFolder, final_name: str
) -> tuple[bool, dict[str, Any] | None]:
    if not request.out:
        return False, None
    if folder.environment.exists():
        folder.lock()
    folder.refuse_if_taken(request.resume)
    check_same_kind(request.settings, folder)
    if (final := folder.path / final_name).exists():
        return True, with_training_record(load_tensors(final), folder.checkpoints)
    found = folder.checkpoints.newest()
    if found and found[1]["step"] == found[1]["training"]["best"]["step"]:
        folder.checkpoints.keep_as_best(found[0])  # a kill may have come between the two
    return False, found and found[1]


class HeldOut(NamedTuple):
    """The images that a run does not train on, by name."""

    made_test: list[str]
    validation: list[str]
    unreadable: list[str]
    copies: list[list[str]]  # the families that those splits keep whole


class Recorder:
    """Writes a run's config, logs and checkpoints."""

    def __init__(
        self,
        run_dir: LockedRunDir[TrainingSettings],
        settings: TrainingSettings,
        left_out: HeldOut,
        world: World,
    ) -> None:
        request, saved, self._said = run_dir.request, run_dir.saved, run_dir.said
        self.folder = folder = (
            run_dir.folder if request.out else RunFolder.reserve(run_dir.folder.path)
        )
        folder.lock()
        if not saved:
            folder.refuse_if_taken(request.resume)  # another run may have come meanwhile
            device = describe_device(world.device)
            folder.record_environment({"device": device, "processes": world.size})
            write_text(folder.config, to_yaml(settings))
            folder.record_splits(left_out.made_test, left_out.validation, left_out.copies)
            folder.record_unreadable(left_out.unreadable)
        step, sizes = (saved["step"], saved["training"]["log_sizes"]) if saved else (0, {})
        self._logs = Logs(folder, step, sizes)
        self.board = self._logs.board
        self.board.add_text("settings", f"```\n{to_yaml(settings)}```", step)

    def log(self, step: int, values: dict[str, float]) -> None:
        self._logs.write(step, values)
        self._write_what_was_said()

    def save_checkpoint(self, content: dict[str, Any], is_best: bool) -> None:
        training = content["training"] | {"log_sizes": self._logs.sizes()}
        self.folder.checkpoints.save(content | {"training": training})
        if is_best:
            self.folder.checkpoints.keep_as_best(self.folder.checkpoints.last)

    def close(self) -> None:
        with suppress(OSError):  # a full disk has been reported already
            self._write_what_was_said()
        with suppress(OSError):
            self.board.close()
        self.folder.unlock()

    def _write_what_was_said(self) -> None:
        if self._said:
            with self.folder.log.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(f"{line}\n" for line in self._said)
            self._said.clear()
