"""Score frozen features by a weighted vote of each test image's nearest training images."""

import argparse
import sys
from collections.abc import Sequence

from feature_eval.core.call import Call, probe_parser
from simclr.io.command import run_command

__all__: list[str] = []


def _main(argv: Sequence[str] | None = None) -> int:
    return run_command(probe_parser("knn", __doc__), _run, argv)


def _run(given: argparse.Namespace) -> None:
    from feature_eval.commands.probe import knn

    knn(Call.from_command_line(given), given.train_features, given.test_features)


if __name__ == "__main__":
    sys.exit(_main())
