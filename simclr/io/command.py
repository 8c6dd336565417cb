"""What all commands share: `key=value` arguments and exit statuses. It imports no torch."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

from simclr.io.console import is_rank_zero
from simclr.io.errors import ReportedError
from simclr.io.processes import prepare_process

CKPT_HELP = "a run folder, a weights file, a transformers folder, hf:NAME or timm:NAME"
DATA_HELP = "a folder, list, array, archive or Parquet table of images, or a data set's name"
RESUME_HELP = "continue the run in --out, or start it if it has no checkpoint"


def new_parser(program: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=program, description=description, allow_abbrev=False)
    parser.add_argument(
        "settings", nargs="*", metavar="key=value", help="settings; see docs/settings.md"
    )
    return parser


def run_command(
    parser: argparse.ArgumentParser,
    action: Callable[[argparse.Namespace], object],
    argv: Sequence[str] | None = None,
) -> int:
    arguments = parser.parse_intermixed_args(argv)
    for option in ("ckpt", "data"):
        # argparse gives an option with several values the settings that follow it too.
        if isinstance(words := getattr(arguments, option, None), list):
            swallowed = [word for word in words if "=" in word and not os.path.exists(word)]
            setattr(arguments, option, [word for word in words if word not in swallowed] or None)
            arguments.settings = swallowed + arguments.settings
    prepare_process()
    # With this module present, TensorBoard does not import all of an installed TensorFlow.
    sys.modules["tensorboard.compat.notf"] = ModuleType("notf")
    try:
        action(arguments)
    except ReportedError as error:
        label = "stopped" if error.exit_status > 128 else "error"
        if is_rank_zero() or not error.on_every_rank:
            print(f"{label}: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print("stopped: interrupted", file=sys.stderr)
        return 130
    return 0
