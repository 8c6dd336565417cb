"""Write an encoder in a format that other tools load. The ONNX format includes a classifier."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simclr.io.command import CKPT_HELP, new_parser, run_command
from simclr.io.console import notice, print_notes
from simclr.io.errors import UserError

if TYPE_CHECKING:
    from simclr.config.layers import Layer
    from simclr.models.encoder import Encoder

__all__ = ["export_encoder"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("python -m simclr.export", __doc__)
    parser.add_argument("--ckpt", required=True, help=CKPT_HELP)
    formats = ("torchvision", "detectron2", "safetensors", "onnx", "transformers", "legacy")
    parser.add_argument("--format", required=True, choices=formats)
    parser.add_argument(
        "--out", required=True, metavar="PATH", help="a file; for transformers, a folder"
    )
    parser.add_argument("--int8", action="store_true", help="quantise a classifier's ONNX file")
    parser.add_argument(
        "--data", metavar="SOURCE", help="images to check --int8 on (default: the classifier's)"
    )

    def run(given: argparse.Namespace) -> None:
        from simclr.config.layers import from_arguments, from_data

        layer = from_arguments(given.settings) | from_data(given.data)[0]
        _export(given.ckpt, given.format, Path(given.out).expanduser(), layer, given.int8)

    return run_command(parser, run, argv)


def export_encoder(
    ckpt: "str | os.PathLike[str] | Encoder",
    format: str,
    out: str | os.PathLike[str],
    *,
    int8: bool = False,
    **settings: Any,
) -> None:
    """Writes an encoder in a format that other tools load, as `python -m simclr.export` does.

    The export is loaded again, and kept only if it gives the same features as its source.

    Args:
        ckpt: Anything that `simclr.load_encoder` accepts, or an `Encoder` that it returned.
        format: `safetensors`, `onnx`, `transformers`, `torchvision`, `detectron2` or `legacy`. If
            `ckpt` is a saved classifier, `onnx` includes its head.
        out: The file to write, or the folder for `transformers`. It must not exist yet.
        int8: Quantise a classifier's ONNX file, and check its predictions on real images.
        **settings: `dataset` settings. They override the stored preprocessing, and their `source`
            names the images for the int8 check, which default to the classifier's own.

    Example:
        >>> from simclr.export import export_encoder
        >>> export_encoder("runs/mine", "onnx", "out.onnx", dataset={"input_shape": (96, 96, 3)})
    """
    from simclr.config.layers import from_python

    _export(ckpt, format, Path(out).expanduser(), from_python(settings), int8)


def _export(
    ckpt: "str | os.PathLike[str] | Encoder", format: str, out: Path, layer: "Layer", int8: bool
) -> None:
    from feature_eval.core.claim import claim_output

    has_sidecar = format in ("torchvision", "detectron2", "legacy") and out.suffix != ".json"
    with claim_output(out), claim_output(out.with_suffix(".json") if has_sidecar else None):
        _write(ckpt, format, out, layer, int8)


def _write(
    ckpt: "str | os.PathLike[str] | Encoder", format: str, out: Path, layer: "Layer", int8: bool
) -> None:
    from feature_eval.core.classifier import Classifier
    from feature_eval.core.head import head_beside
    from feature_eval.prediction.int8 import export_int8
    from simclr.config.layers import load_settings
    from simclr.config.schema import CommonSettings
    from simclr.exporters.exporter import write_export
    from simclr.models.loading import adjusted, joined_names, read_weights

    dataset, weights = load_settings(CommonSettings, [layer]).dataset, read_weights(ckpt)
    # A loaded Encoder is exported without a head, since it may have been trained further.
    if format == "onnx" and isinstance(ckpt, str | os.PathLike) and head_beside(weights.origin):
        print_notes(weights.notes)
        classifier = Classifier.load(weights.origin, dataset)
        if int8:
            export_int8(classifier, out, dataset, layer)
        else:
            classifier.export(out)
        return
    if int8:
        raise UserError("--int8 is for a classifier, with --format onnx. Give those, or drop it.")
    weights = adjusted(weights, dataset)
    print_notes(weights.notes)
    write_export(weights, format, out)
    for name in filter(head_beside, joined_names(weights.origin)):
        notice(
            f"the classifier in {name} is left out, so this export is only its encoder. To include "
            "it, give that path by itself, with --format onnx"
        )


if __name__ == "__main__":
    sys.exit(main())
