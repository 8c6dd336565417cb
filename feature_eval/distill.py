"""Teach a small, fast model what a classifier knows, on the unlabelled images."""

import argparse
import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from feature_eval.core.call import Call, Location
from simclr.io.command import DATA_HELP, RESUME_HELP, new_parser, run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("python -m feature_eval.distill", __doc__)
    parser.add_argument(
        "--ckpt", required=True, metavar="DIR", help="the teacher: a fit, a probe or a fine-tune"
    )
    parser.add_argument("--data", metavar="LABELLED", help=f"{DATA_HELP} (default: the teacher's)")
    parser.add_argument("--unlabeled", metavar="SOURCE", help="default: the teacher's")
    parser.add_argument("--out", metavar="DIR", help="default: runs/student")
    parser.add_argument("--resume", action="store_true", help=RESUME_HELP)
    words = (*parser.prog.split(), *(sys.argv[1:] if argv is None else argv))
    return run_command(parser, partial(_run, words=words), argv)


def distill_classifier(
    ckpt: Location,
    data: Any = None,
    unlabeled: Any = None,
    *,
    out: Location | None = None,
    resume: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Teaches a small model what a classifier knows, and returns what results.json holds."""
    started = time.monotonic()
    from feature_eval.commands.distill import distill

    call = Call.from_python(ckpt, data, out, settings).with_unlabeled(unlabeled)
    return distill(call, resume, started)


def _run(given: argparse.Namespace, words: tuple[str, ...]) -> None:
    started = time.monotonic()
    from feature_eval.commands.distill import distill

    call = Call.from_command_line(given).with_unlabeled(given.unlabeled)
    distill(call, given.resume, started, words)


if __name__ == "__main__":
    sys.exit(main())
