"""Write an encoder in a form that other tools load, and check it against the source."""

import argparse
import sys
from collections.abc import Sequence

from simclr._command import CKPT_HELP, new_parser, run_command

__all__: list[str] = []


def _main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("python -m simclr.export", __doc__)
    parser.add_argument("--ckpt", required=True, help=CKPT_HELP)
    formats = ("torchvision", "safetensors", "onnx", "legacy")
    parser.add_argument("--format", required=True, choices=formats)
    parser.add_argument("--out", required=True, metavar="FILE")
    return run_command(parser, _export, argv)


def _export(given: argparse.Namespace) -> None:
    from simclr._export.writing import export

    export(given.ckpt, given.format, given.out, given.settings)


if __name__ == "__main__":
    sys.exit(_main())
