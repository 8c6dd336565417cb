"""Train the whole network, with a new head, on labelled images."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial

from feature_eval.core.call import Call, encoder_parser
from simclr.io.command import RESUME_HELP, run_command

__all__: list[str] = []


def _main(argv: Sequence[str] | None = None) -> int:
    parser = encoder_parser("finetune", __doc__)
    parser.add_argument("--resume", action="store_true", help=RESUME_HELP)
    words = (*parser.prog.split(), *(sys.argv[1:] if argv is None else argv))
    return run_command(parser, partial(_run, words=words), argv)


def _run(given: argparse.Namespace, words: tuple[str, ...]) -> None:
    from feature_eval.commands.finetune import finetune
    from feature_eval.train.finetune.plan import CustomParts

    finetune(Call.from_command_line(given), given.resume, CustomParts(), words)


if __name__ == "__main__":
    sys.exit(_main())
