"""The command `simclr.export`: an encoder, or in ONNX the classifier that it is saved with."""

import os
from functools import partial
from pathlib import Path

from feature_eval._classifier import Classifier
from feature_eval._head import head_beside
from feature_eval._int8 import make_int8, real_images
from simclr._config.layers import Layer, load_settings
from simclr._config.schema import CommonSettings
from simclr._console import notice
from simclr._data.sources.catalog import Catalog
from simclr._errors import UserError
from simclr._export.exporter import write_export
from simclr._files import refuse_existing
from simclr._inputs import DataSource, EncoderSource
from simclr._models.encoder import Encoder
from simclr._models.loading import adjusted, joined_names, read_weights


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
            images = real_images(classifier, _catalog(classifier, settings, layer))
            rewrite = partial(make_int8, classifier, images)
        classifier.export(path, rewrite)
        return
    if int8:
        raise UserError("--int8 is for a classifier, with --format onnx. Give those, or drop it.")
    weights = adjusted(weights, settings.dataset)
    write_export(weights, form, path)
    for name in filter(head_beside, joined_names(weights.origin)):
        notice(
            f"the classifier in {name} is left out, and this is its encoder alone. To keep it, "
            "give that path by itself, with --format onnx"
        )


def _catalog(classifier: Classifier, settings: CommonSettings, layer: Layer) -> Catalog:
    """The images that are named, or else those that the classifier was fitted on."""
    origin = EncoderSource(classifier.weights.origin, classifier.weights, None)
    try:
        return DataSource.choose(settings.dataset, layer, None, origin).catalog()
    except UserError as error:
        raise UserError(
            f"--int8 is checked on real images: {error} Give some as --data."
        ) from error
