"""Label new images with the model that a linear probe or a fine-tune saved."""

import argparse
import sys
from collections.abc import Sequence

from feature_eval._shared.call import Call
from simclr._command import DATA_HELP, new_parser, run_command

__all__: list[str] = []


def _main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("python -m feature_eval.predict", __doc__)
    parser.add_argument(
        "--ckpt", required=True, metavar="DIR", help="the output folder of a probe or a fine-tune"
    )
    parser.add_argument("--data", required=True, metavar="SOURCE", help=DATA_HELP)
    parser.add_argument("--out", required=True, metavar="FILE.csv")
    return run_command(parser, _run, argv)


def _run(given: argparse.Namespace) -> None:
    from feature_eval._predicting import predict

    predict(Call.from_command_line(given))


if __name__ == "__main__":
    sys.exit(_main())
