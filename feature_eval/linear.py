"""Fit a linear head on frozen features, and score it beside baselines."""

import argparse
import sys
from collections.abc import Sequence

from feature_eval.core.call import Call, probe_parser
from simclr.io.command import run_command

__all__: list[str] = []


def _main(argv: Sequence[str] | None = None) -> int:
    return run_command(probe_parser("linear", __doc__), _run, argv)


def _run(given: argparse.Namespace) -> None:
    from feature_eval.commands.probe import linear

    linear(Call.from_command_line(given), given.train_features, given.test_features)


if __name__ == "__main__":
    sys.exit(_main())
