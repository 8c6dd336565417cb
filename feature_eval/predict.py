"""Label new images with the classifier that a probe, a fine-tune or a fit saved."""

import argparse
import sys
from collections.abc import Sequence

from feature_eval.core.call import Call
from simclr.io.command import DATA_HELP, new_parser, run_command

__all__: list[str] = []


def _main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("python -m feature_eval.predict", __doc__)
    parser.add_argument(
        "--ckpt",
        required=True,
        metavar="DIR",
        help="the output folder of a probe, fine-tune or fit",
    )
    parser.add_argument("--data", required=True, metavar="SOURCE", help=DATA_HELP)
    parser.add_argument("--out", required=True, metavar="FILE.csv")
    return run_command(parser, _run, argv)


def _run(given: argparse.Namespace) -> None:
    from feature_eval.commands.predict import predict

    predict(Call.from_command_line(given))


if __name__ == "__main__":
    sys.exit(_main())
