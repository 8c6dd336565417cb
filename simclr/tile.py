"""Cut whole slides and scenes into tiles, and list them in DIR/tiles.csv for other commands."""

import argparse
import sys
from collections.abc import Sequence

from simclr.io.command import new_parser, run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("python -m simclr.tile", __doc__)
    parser.add_argument("--data", required=True, help="a slide or scene, or a folder or list")
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="a folder; an unfinished one is continued"
    )
    return run_command(parser, _tile, argv)


def _tile(given: argparse.Namespace) -> None:
    from simclr.config.layers import from_arguments, from_data
    from simclr.slides.tile_command import tile

    tile(given.out, [from_arguments(given.settings), from_data(given.data)[0]])


if __name__ == "__main__":
    sys.exit(main())
