"""The command `simclr.export`: an encoder, or in ONNX the classifier that it is saved with."""

import os
from pathlib import Path

from feature_eval._classifier import Classifier
from feature_eval._head import head_beside
from simclr._config.layers import Layer, load_settings
from simclr._config.schema import CommonSettings
from simclr._console import notice
from simclr._export.exporter import write_export
from simclr._models.encoder import Encoder
from simclr._models.loading import adjusted, joined_names, read_weights


def export(
    ckpt: str | os.PathLike[str] | Encoder, form: str, out: str | os.PathLike[str], layer: Layer
) -> None:
    """Writes what `ckpt` names. A loaded encoder may have been trained since its head was."""
    settings, path = load_settings(CommonSettings, [layer]), Path(out).expanduser()
    weights = adjusted(read_weights(ckpt), settings.dataset)
    if form == "onnx" and not isinstance(ckpt, Encoder) and head_beside(weights.origin):
        Classifier.load(weights.origin, settings.dataset).export(path)
        return
    write_export(weights, form, path)
    for name in filter(head_beside, joined_names(weights.origin)):
        notice(
            f"the classifier in {name} is left out, and this is its encoder alone. To keep it, "
            "give that path by itself, with --format onnx"
        )
