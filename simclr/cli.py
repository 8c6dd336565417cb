"""The command line of pretraining: `python run.py`, or `python -m simclr`."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from simclr.io.command import DATA_HELP, RESUME_HELP, new_parser, run_command


def main(argv: Sequence[str] | None = None, default_config: Path | None = None) -> int:
    """Runs the command, and gives its exit status. `default_config` is read without --config."""
    program = ("python", sys.argv[0]) if default_config else ("python", "-m", "simclr")
    parser = new_parser(" ".join(program), "Pretrain an image encoder with SimCLR, without labels.")
    recipes = sorted(path.stem for path in Path(__file__).parent.glob("recipes/*.yaml"))
    parser.add_argument(
        "--config",
        action="append",
        metavar="FILE|RECIPE",
        help=f"a YAML file, or one of {', '.join(recipes)}; later ones override earlier ones",
    )
    parser.add_argument("--data", metavar="SOURCE", help=DATA_HELP)
    parser.add_argument("--out", metavar="DIR", help="the run folder (default: runs/DATE-TIME)")
    parser.add_argument("--resume", action="store_true", help=RESUME_HELP)
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="print the plan, write example views and dataset.csv, and stop",
    )
    command_line = (*program, *(sys.argv[1:] if argv is None else argv))
    return run_command(parser, partial(_pretrain, default_config, command_line), argv)


def _pretrain(
    default_config: Path | None, command_line: tuple[str, ...], given: argparse.Namespace
) -> None:
    from simclr.config.layers import from_arguments, from_config, from_data, load_settings
    from simclr.config.schema import PretrainSettings

    defaults = from_config(default_config) if default_config and not given.config else {}
    layers = [*map(from_config, given.config or []), from_arguments(given.settings)]
    layers.append(from_data(given.data)[0])
    settings = load_settings(PretrainSettings, [defaults, *layers])

    # Imported only now, so that a mistake in the settings is reported without waiting for torch.
    from simclr.training.loop import make_request, start_pretraining

    request = make_request(settings, layers, given.out, given.resume, command_line)
    start_pretraining(request, dry_run=given.dry_run)
