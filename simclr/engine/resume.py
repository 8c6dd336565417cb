"""Locks a run's folder before any work is done, and finds the checkpoint to resume from."""

import errno
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from simclr.config.layers import flatten, from_config, from_python, load_settings
from simclr.config.schema import LENGTH_KEYS, TrainingSettings
from simclr.engine.distributed import World
from simclr.io.console import command, notice, transcript
from simclr.io.errors import UserError
from simclr.io.files import unwritable
from simclr.io.migrations import RETIRED_SETTINGS, stored_settings, with_training_record
from simclr.io.run_folder import RunFolder
from simclr.io.tensor_files import load_tensors
from simclr.models.weights import UNLISTED_LABELS

S = TypeVar("S", bound=TrainingSettings, covariant=True)
Fingerprints = Mapping[str, tuple[int, str]]  # the size and the digest of each part of the inputs
OnLog = Callable[[int, dict[str, Any]], object]

# On a resume, these settings follow the new machine.
_MACHINE_KEYS = ("device", "n_gpu", "gpu_ids", "deterministic")
# These may be changed on a resume, and an `auto` among them is resolved again.
_CHANGEABLE_KEYS = (
    *("micro_batch_size", "precision", "compile", "log_every_n_steps"),
    *("checkpoint_every_n_steps", "checkpoint_every_n_minutes"),
    *("dataset.cache", "dataset.cache_gb", "dataset.num_workers"),
)
# These may be changed too, since the data is compared by its content.
SOURCE_KEYS = (
    *("dataset.source", "dataset.more_sources", "dataset.unlabeled", "dataset.root"),
    *("dataset.labels", "dataset.layout", "dataset.encoding", "dataset.max_unreadable"),
)


@dataclass(frozen=True)
class Request(Generic[S]):
    """The run that the user asked for."""

    settings: S
    named: Collection[str]  # the keys that the user set
    out: Path | None
    default_out: Path
    resume: bool
    command_line: tuple[str, ...] = ()  # empty for a call from Python
    on_log: OnLog | None = None

    @property
    def names_data(self) -> bool:
        return any(key in self.named for key in SOURCE_KEYS)

    def how_to_resume(self, folder: Path) -> str:
        if not self.command_line:
            return f"the same call with out={str(folder)!r}, resume=True"
        out = () if self.out else ("--out", folder)
        return command(*self.command_line, *out, *(() if self.resume else ("--resume",)))


@dataclass(frozen=True)
class LockedRunDir(Generic[S]):
    """A run's folder, with any checkpoint that an earlier start left in it."""

    request: Request[S]
    folder: RunFolder
    settings: S  # those of the request, or on a resume those of the checkpoint
    saved: dict[str, Any] | None  # the checkpoint, or the final weights of a finished run
    is_finished: bool
    printed: list[str]  # the lines of output that are not yet in train.log

    @property
    def requested(self) -> dict[str, Any]:
        """The settings of the run's first start, before any `auto` was resolved."""
        return self.saved["requested"] if self.saved else flatten(self.request.settings)

    def check_inputs(self, fingerprints: Fingerprints) -> None:
        """Refuses to resume on other inputs than the run began with."""
        if not self.saved:
            return
        saved, folder = self.saved["training"]["data"], self.folder.path
        if not saved:
            notice(f"{folder} has no checkpoint left to tell whether these are the same inputs")
        for part, (count, digest) in fingerprints.items():
            saved_count, saved_digest = saved.get(part, (count, digest))
            if digest != saved_digest:
                change = f"there are {count:,}, and there were {saved_count:,}"
                raise UserError(
                    f"cannot resume {folder}, since the data has changed. Of the {part}, "
                    f"{change if count != saved_count else 'some have another content or name'}. "
                    "Restore the data, or start a new run from these weights with another --out."
                )


@contextmanager
def locked_run_dir(request: Request[S], final_name: str, world: World) -> Iterator[LockedRunDir[S]]:
    """Opens a run's folder, and refuses one that is in use or would be overwritten.

    A run counts as finished once its folder has the file `final_name`.
    """
    if request.resume and not request.out:
        raise UserError("--resume needs --out, the folder of the run to continue.")
    folder = RunFolder(request.out or request.default_out)
    with transcript() as printed:
        try:
            is_finished, saved = world.on_rank_zero(
                lambda: _find_saved(request, folder, final_name)
            )
            settings = _resumed_settings(request, saved) if saved else request.settings
            if request.resume and not saved:
                notice(f"{folder.path} has no checkpoint, so the run starts from the beginning")
            yield LockedRunDir(request, folder, settings, saved, is_finished, printed)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise unwritable(folder.path, error) from error
        finally:
            folder.unlock()


def _find_saved(
    request: Request[S], folder: RunFolder, final_name: str
) -> tuple[bool, dict[str, Any] | None]:
    """Whether the run is finished, and its final weights or else its newest checkpoint."""
    if not request.out:
        return False, None
    if folder.environment.exists():
        folder.lock()
    folder.refuse_if_taken(request.resume)
    # Pretraining, fine-tuning and distillation each have settings that the others lack.
    keys = flatten(request.settings).keys() | RETIRED_SETTINGS
    if folder.config.is_file() and not from_config(folder.config).keys() <= keys:
        raise UserError(
            f"{folder.path} holds another kind of run, which this command cannot continue. "
            "Choose another --out."
        )
    if (final := folder.path / final_name).exists():
        return True, with_training_record(load_tensors(final), folder.checkpoints.newest)
    found = folder.checkpoints.newest()
    if found and found[1]["step"] == found[1]["training"]["best"]["step"]:
        folder.checkpoints.keep_as_best(found[0])  # the run may have been killed before this copy
    return False, found and found[1]


def _resumed_settings(request: Request[S], saved: Mapping[str, Any]) -> S:
    """The checkpoint's settings, with the changes that a resume allows. Others are refused."""
    schema, named = type(request.settings), request.named
    # A key that is newer than the checkpoint had its default, in effect.
    now, defaults = flatten(request.settings), flatten(schema())
    asked, used = defaults | saved["requested"], defaults | stored_settings(saved["settings"])
    changed = {key: now[key] if key in named else asked[key] for key in _CHANGEABLE_KEYS}
    changed |= {key: now[key] if key in named else used[key] for key in SOURCE_KEYS}
    changed |= {key: now[key] for key in _MACHINE_KEYS}
    conflicts = [
        f"{key} is {now[key]}, but was {used[key]}"
        for key in now
        if key in named
        and key not in changed
        and now[key] not in (asked[key], used[key], "auto")
        and not (key in LENGTH_KEYS and now[key] is None)
    ]
    if conflicts:
        raise UserError(
            f"cannot resume with other settings: {'; '.join(conflicts)}. Leave them out, or "
            "start a new run from these weights (fine_tune_from, or --ckpt) with another --out."
        )
    used.pop(UNLISTED_LABELS, None)
    return load_settings(schema, [from_python(used | changed)])
