"""The command `simclr.export`: an encoder, or in ONNX the classifier that it is saved with."""

import os
from functools import partial
from pathlib import Path

from feature_eval.core.classifier import Classifier
from feature_eval.core.head import head_beside
from feature_eval.prediction.int8 import make_int8, real_images
from simclr.config.layers import Layer, load_settings
from simclr.config.schema import CommonSettings
from simclr.exporters.exporter import write_export
from simclr.io.console import notice, print_notes
from simclr.io.errors import UserError
from simclr.io.files import refuse_existing
from simclr.manifest import Manifest
from simclr.models.encoder import Encoder
from simclr.models.loading import adjusted, joined_names, read_weights
from simclr.training.inputs import DataSource, EncoderSource


def export(
    ckpt: str | os.PathLike[str] | Encoder,
    form: str,
    out: str | os.PathLike[str],
    layer: Layer,
    int8: bool = False,
) -> None:
    """Writes what `ckpt` names. A loaded encoder may have been trained since its head was."""
    settings, path = load_settings(CommonSettings, [layer]), Path(out).expanduser()
    weights = read_weights(ckpt)
    if form == "onnx" and not isinstance(ckpt, Encoder) and head_beside(weights.origin):
        classifier, rewrite = Classifier.load(weights.origin, settings.dataset), None
        if int8:
            refuse_existing(path)
            images = real_images(classifier, _manifest(classifier, settings, layer))
            rewrite = partial(make_int8, classifier, images)
        classifier.export(path, rewrite)
        return
    if int8:
        raise UserError("--int8 is for a classifier, with --format onnx. Give those, or drop it.")
    weights = adjusted(weights, settings.dataset)
    print_notes(weights.notes)
    write_export(weights, form, path)
    for name in filter(head_beside, joined_names(weights.origin)):
        notice(
            f"the classifier in {name} is left out, and this is its encoder alone. To keep it, "
            "give that path by itself, with --format onnx"
        )


def _manifest(classifier: Classifier, settings: CommonSettings, layer: Layer) -> Manifest:
    """The images that are named, or else those that the classifier was fitted on."""
    origin = EncoderSource(classifier.weights.origin, classifier.weights, None)
    try:
        return DataSource.choose(settings.dataset, layer, None, origin).manifest()
    except UserError as error:
        raise UserError(
            f"--int8 is checked on real images: {error} Give some as --data."
        ) from error
