"""Checks the settings and data of a resume against those of its checkpoint."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from simclr.config.fields import Section
from simclr.config.layers import flatten, from_config, from_python, load_settings
from simclr.config.schema import LENGTH_KEYS
from simclr.io.console import notice
from simclr.io.errors import UserError
from simclr.io.migrations import stored_settings
from simclr.io.run_folder import RunFolder

S = TypeVar("S", bound=Section)
Fingerprints = Mapping[str, tuple[int, str]]  # the count and the digest of each part of the inputs
# These follow the machine that the run goes on with.
_OF_THE_MACHINE = ("device", "n_gpu", "gpu_ids", "deterministic")
# These may be changed, and `auto` is decided afresh.
_FREE = (
    *("micro_batch_size", "precision", "compile", "log_every_n_steps"),
    *("checkpoint_every_n_steps", "checkpoint_every_n_minutes"),
    *("dataset.cache", "dataset.cache_gb", "dataset.num_workers"),
)
# So may these, since the data is compared by its content.
SOURCE_KEYS = tuple(
    f"dataset.{key}"
    for key in (
        *("source", "more_sources", "unlabeled", "root"),
        *("labels", "layout", "encoding", "max_unreadable"),
    )
)


def resumed_settings(given: S, named: Collection[str], saved: Mapping[str, Any]) -> S:
    """The saved settings. Of those `named` now, the free ones win and the rest must agree."""
    # A key that is newer than the checkpoint had its default, in effect.
    now, defaults = flatten(given), flatten(type(given)())
    asked, used = defaults | saved["requested"], defaults | stored_settings(saved["settings"])
    free = {key: now[key] if key in named else asked[key] for key in _FREE}
    free |= {key: now[key] if key in named else used[key] for key in SOURCE_KEYS}
    free |= {key: now[key] for key in _OF_THE_MACHINE}
    conflicts = [
        f"{key} is {now[key]}, but was {used[key]}"
        for key in now
        if key in named
        and key not in free
        and now[key] not in (asked[key], used[key], "auto")
        and not (key in LENGTH_KEYS and now[key] is None)
    ]
    if conflicts:
        raise UserError(
            f"cannot resume with other settings: {'; '.join(conflicts)}. Leave them out, or "
            "start a new run from these weights (fine_tune_from, or --ckpt) with another --out."
        )
    return load_settings(type(given), [from_python({**used, **free})])


def check_same_kind(given: Section, folder: RunFolder) -> None:
    """Refuses to resume a fine-tune as pretraining, or the reverse. Their keys differ."""
    if folder.config.is_file() and not from_config(folder.config).keys() <= flatten(given).keys():
        raise UserError(
            f"{folder.path} holds another kind of run, which this command cannot continue. "
            "Choose another --out."
        )


def check_same_inputs(now: Fingerprints, saved: Fingerprints, folder: Path) -> None:
    if not saved:
        notice(f"{folder} has no checkpoint left to tell whether these are the same inputs")
    for part in (part for part in now if part in saved):
        (count, fingerprint), (was, saved_fingerprint) = now[part], saved[part]
        if fingerprint != saved_fingerprint:
            change = f"there are {count:,}, and there were {was:,}"
            raise UserError(
                f"cannot resume {folder}, since the data has changed. Of the {part}, "
                f"{change if count != was else 'some have another content or name'}. Restore the "
                "data, or start a new run from these weights with another --out."
            )
