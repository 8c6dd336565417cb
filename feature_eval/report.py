"""Write one HTML page that shows whether pretraining helped, and what the encoder sees."""

import argparse
import sys
from collections.abc import Sequence

from feature_eval.core.call import Call
from simclr.io.command import DATA_HELP, new_parser, run_command

__all__: list[str] = []


def _main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("python -m feature_eval.report", __doc__)
    parser.add_argument("--ckpt", required=True, metavar="RUN", help="a run folder")
    parser.add_argument("--data", metavar="SOURCE", help=f"{DATA_HELP} (default: the run's own)")
    parser.add_argument("--out", metavar="FILE.html", help="default: eval/report.html in the run")
    return run_command(parser, _run, argv)


def _run(given: argparse.Namespace) -> None:
    from feature_eval.commands.report import report

    report(Call.from_command_line(given))


if __name__ == "__main__":
    sys.exit(_main())
