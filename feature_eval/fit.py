"""From images and a few labels to the best classifier that a time budget allows."""

import argparse
import sys
import time
from collections.abc import Sequence
from typing import Any

from feature_eval.core.call import Call, Location
from simclr.io.command import CKPT_HELP, DATA_HELP, new_parser, run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("python -m feature_eval.fit", __doc__)
    parser.add_argument(
        "--data", nargs="+", action="extend", metavar="LABELLED", help=f"{DATA_HELP}; or several"
    )
    parser.add_argument("--unlabeled", metavar="SOURCE", help="more images, without labels")
    parser.add_argument(
        "--ckpt",
        nargs="+",
        action="extend",
        help=f"an earlier fit, for a next round; or, in the place of DINOv2, {CKPT_HELP}",
    )
    parser.add_argument("--out", metavar="DIR", help="default: runs/fit")
    parser.add_argument("--resume", action="store_true", help="continue the fit in --out")
    return run_command(parser, _run, argv)


def fit_classifier(
    data: Any,
    unlabeled: Any = None,
    *,
    ckpt: Location | Sequence[Location] | None = None,
    out: Location | None = None,
    resume: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Finds the best classifier that `max_minutes` allow, and returns what results.json holds."""
    started = time.monotonic()
    from feature_eval.commands.fit import fit

    return fit(
        Call.from_python(ckpt, data, out, settings).with_unlabeled(unlabeled), resume, started
    )


def _run(given: argparse.Namespace) -> None:
    started = time.monotonic()
    from feature_eval.commands.fit import fit

    fit(Call.from_command_line(given).with_unlabeled(given.unlabeled), given.resume, started)


if __name__ == "__main__":
    sys.exit(main())
