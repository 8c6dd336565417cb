"""List the images that are most worth labelling, as a CSV to fill in, with a contact sheet."""

import argparse
import sys
from collections.abc import Sequence

from feature_eval.core.call import Call
from simclr.io.command import CKPT_HELP, DATA_HELP, new_parser, run_command

__all__: list[str] = []


def _main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("python -m feature_eval.pick", __doc__)
    parser.add_argument(
        "--ckpt", required=True, help=f"{CKPT_HELP}; or the folder of a probe, fine-tune or fit"
    )
    parser.add_argument("--data", metavar="SOURCE", help=f"{DATA_HELP} (default: the run's own)")
    parser.add_argument("--out", required=True, metavar="FILE.csv")
    return run_command(parser, _run, argv)


def _run(given: argparse.Namespace) -> None:
    from feature_eval.commands.pick import pick

    pick(Call.from_command_line(given))


if __name__ == "__main__":
    sys.exit(_main())
