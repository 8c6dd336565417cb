"""Finds the training settings in which the runs of a comparison differ."""

import json
from collections.abc import Sequence
from typing import Any

from simclr.io.console import say, table
from simclr.training import EncoderSource

# Prefixes of the settings that describe the machine or the logging, and not what is trained.
_IGNORED = (
    *("device", "n_gpu", "gpu_ids", "micro_batch_size", "compile", "deterministic"),
    *("fp16_precision", "amp_backend", "apex_opt_level", "dataset.cache", "dataset.num_workers"),
    *("log_every_", "eval_every_", "checkpoint_every_", "monitor.enabled", "monitor.best_by"),
)


def differing_settings(encoders: Sequence[EncoderSource]) -> dict[str, dict[str, Any]]:
    """Returns `{setting: {run: value}}` for the settings that are not equal in all runs.

    An encoder that does not record a setting, such as a public one, has no entry for it.
    """
    by_setting: dict[str, dict[str, Any]] = {}
    for encoder in encoders:
        for key, value in encoder.weights.settings.items():
            if not key.startswith(_IGNORED):
                by_setting.setdefault(key, {})[encoder.name] = value
    return {
        key: by_run
        for key, by_run in by_setting.items()
        if any(value != next(iter(by_run.values())) for value in by_run.values())
    }


def print_differing_settings(differences: dict[str, dict[str, Any]]) -> None:
    """Prints the result of `differing_settings` as a table with a column for each run."""
    if not differences:
        return
    runs = list(dict.fromkeys(run for by_run in differences.values() for run in by_run))
    rows = [
        [key, *(format_setting(by_run.get(run, "")) for run in runs)]
        for key, by_run in differences.items()
    ]
    say("Training settings that differ")
    say(table([["", *runs], *rows]))


def format_setting(value: Any) -> str:
    """Formats a setting's value as a config file would hold it."""
    return value if isinstance(value, str) else json.dumps(value)
