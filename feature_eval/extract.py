"""Write an encoder's features of each split as files."""

import argparse
import sys
from collections.abc import Sequence

from feature_eval.core.call import Call, encoder_parser
from simclr.io.command import run_command

__all__: list[str] = []


def _main(argv: Sequence[str] | None = None) -> int:
    return run_command(encoder_parser("extract", __doc__), _run, argv)


def _run(given: argparse.Namespace) -> None:
    from feature_eval.commands.extract import extract

    extract(Call.from_command_line(given))


if __name__ == "__main__":
    sys.exit(_main())
