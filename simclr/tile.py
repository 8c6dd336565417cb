"""Cut whole slides and scenes into tiles, and list them in DIR/tiles.csv for other commands."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from simclr.io.command import new_parser, run_command
from simclr.io.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("python -m simclr.tile", __doc__)
    parser.add_argument("--data", required=True, help="a slide or scene, or a folder or list")
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="a folder; an unfinished one is continued"
    )
    return run_command(parser, _tile, argv)


def _tile(arguments: argparse.Namespace) -> None:
    from simclr.config.layers import from_arguments, from_data
    from simclr.slides.settings import load_tile_settings
    from simclr.slides.tiling import Tiling

    given = load_tile_settings([from_arguments(arguments.settings), from_data(arguments.data)[0]])
    if not arguments.out:
        raise UserError("--out is empty. Give it the folder to write.")
    Tiling(given, Path(arguments.out).expanduser()).run()


if __name__ == "__main__":
    sys.exit(main())
