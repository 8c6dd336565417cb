"""List each image's nearest images, with near-copies at the top and strays at the bottom."""

import argparse
import sys
from collections.abc import Sequence

from feature_eval.core.call import Call
from simclr.io.command import CKPT_HELP, DATA_HELP, new_parser, run_command

__all__: list[str] = []


def _main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("python -m feature_eval.similar", __doc__)
    parser.add_argument("--ckpt", required=True, help=CKPT_HELP)
    parser.add_argument("--data", metavar="SOURCE", help=f"{DATA_HELP} (default: the run's own)")
    parser.add_argument(
        "--query", metavar="SOURCE", help="images to look up in the data (default: all of the data)"
    )
    parser.add_argument("--out", required=True, metavar="FILE.csv")
    return run_command(parser, _run, argv)


def _run(given: argparse.Namespace) -> None:
    from feature_eval.commands.similar import similar

    similar(Call.from_command_line(given), given.query)


if __name__ == "__main__":
    sys.exit(_main())
