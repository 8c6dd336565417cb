"""Write an encoder in a form that other tools load, and check it. ONNX keeps a classifier too."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from simclr.io.command import CKPT_HELP, new_parser, run_command

if TYPE_CHECKING:
    from simclr.models.encoder import Encoder

__all__ = ["export_encoder"]


def export_encoder(
    ckpt: "str | os.PathLike[str] | Encoder",
    format: str,
    out: str | os.PathLike[str],
    *,
    int8: bool = False,
    **settings: Any,
) -> None:
    """What the command does. `ckpt` may also be what `simclr.load_encoder` gave."""
    from feature_eval.commands.export import export
    from simclr.config.layers import from_python

    export(ckpt, format, out, from_python(settings), int8)


def _main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("python -m simclr.export", __doc__)
    parser.add_argument("--ckpt", required=True, help=CKPT_HELP)
    formats = ("torchvision", "safetensors", "onnx", "transformers", "legacy")
    parser.add_argument("--format", required=True, choices=formats)
    parser.add_argument(
        "--out", required=True, metavar="PATH", help="a file; for transformers, a folder"
    )
    parser.add_argument("--int8", action="store_true", help="quantise a classifier's ONNX file")
    parser.add_argument(
        "--data", metavar="SOURCE", help="images to check --int8 on (default: the classifier's)"
    )
    return run_command(parser, _export, argv)


def _export(given: argparse.Namespace) -> None:
    from feature_eval.commands.export import export
    from simclr.config.layers import from_arguments, from_data

    layer = from_arguments(given.settings) | from_data(given.data)[0]
    export(given.ckpt, given.format, given.out, layer, given.int8)


if __name__ == "__main__":
    sys.exit(_main())
