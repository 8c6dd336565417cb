"""Exports a classifier to ONNX in int8, if that keeps its predictions on real images."""

import time
from collections.abc import Collection
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.classifier import Classifier
from simclr.config.dataset import DatasetSettings
from simclr.data import sample
from simclr.exporters import import_onnxruntime, quantize
from simclr.io.console import Progress, pluralize, print_notes
from simclr.io.errors import UserError
from simclr.io.files import refuse_existing
from simclr.manifest import Manifest
from simclr.models import whole_image
from simclr.training import DataSource, EncoderSource

_MAX_IMAGES, _CALIBRATION_FRACTION = 360, 1 / 6
_MOST_CHANGED = 2.0  # the percentage of predictions that may change
# Fractions of the weights to quantise. The smallest layers are the most sensitive, so a second
# attempt leaves them in float32, unless the first one is well within the limit.
_FRACTIONS = (0.99, 0.8)


def export_int8(
    classifier: Classifier, path: Path, dataset: DatasetSettings, named: Collection[str]
) -> None:
    """Calibrates and checks on the `named` data, or else on the classifier's training data."""
    refuse_existing(path)
    origin = EncoderSource(classifier.weights.origin, classifier.weights, None)
    try:
        manifest = DataSource.choose(dataset, named, None, origin).manifest()
    except UserError as error:
        raise UserError(
            f"--int8 is checked on real images: {error} Give some as --data."
        ) from error
    print_notes(manifest.notes)
    classifier.export(path, partial(_quantize_checked, classifier, _sample(classifier, manifest)))


def _sample(classifier: Classifier, manifest: Manifest) -> list[np.ndarray]:
    """A shuffled sample of the images, each in the form that the ONNX graph takes."""
    preprocessing, images = classifier.weights.preprocessing, []
    rows = sample(np.arange(len(manifest.names)), _MAX_IMAGES)
    for row in rows.tolist():
        if (image := whole_image(manifest.reader, row, preprocessing)) is None:
            continue
        if bands := preprocessing.bands:  # the graph selects these from all of a file's bands
            every = image.new_zeros(1, max(3, *bands), *image.shape[2:])
            image = every.index_copy(1, torch.tensor(bands) - 1, image)
        images.append(image.numpy())
    if len(images) < 2:
        raise UserError("--int8 is checked on real images, and these are unreadable. Give --data.")
    return [images[at] for at in np.random.default_rng(0).permutation(len(images))]


def _quantize_checked(classifier: Classifier, images: list[np.ndarray], path: Path) -> str:
    """Quantises an ONNX file in place, and returns a comparison with the original."""
    count, task = max(1, int(_CALIBRATION_FRACTION * len(images))), classifier.head.task
    (before, float_time), original = _run(path, images[count:]), path.read_bytes()
    for fraction in _FRACTIONS:
        path.write_bytes(original)
        quantize(path, images[:count], fraction)
        after, int8_time = _run(path, images[count:])
        pair = (x.double().logit(1e-12) if task.classes else x for x in (after, before))
        agreement = 100 * float(task.agree(*pair).float().mean())
        if agreement >= 100 - _MOST_CHANGED / 2:
            break
    checked = pluralize(len(images) - count, "image")
    if agreement < 100 - _MOST_CHANGED:
        raise UserError(
            f"in int8, {100 - agreement:.1f}% of the answers on {checked} change, and the limit is "
            f"{_MOST_CHANGED:g}%. Export without --int8. For a smaller file, distil the classifier "
            "with python -m feature_eval.distill, or try student=resnet18 there."
        )
    return (
        f"With {fraction:.0%} of its weights in int8, it agrees with the float model on "
        f"{agreement:.1f}% of {checked}.\n"
        f"It has {path.stat().st_size / 1e6:.1f} MB instead of {len(original) / 1e6:.1f}, and "
        f"takes {int8_time:.1f} ms per image instead of {float_time:.1f}."
    )


def _run(path: Path, images: list[np.ndarray]) -> tuple[Tensor, float]:
    """Returns an ONNX file's probabilities or values, and its milliseconds per image."""
    session = import_onnxruntime().InferenceSession(str(path), providers=["CPUExecutionProvider"])
    answers, seconds = [], []
    with Progress("checking", len(images)) as progress:
        for image in images:
            began = time.perf_counter()
            answers.append(torch.from_numpy(session.run(None, {"images": image})[1]))
            seconds.append(time.perf_counter() - began)
            progress.advance(1)
    return torch.cat(answers), 1000 * float(np.median(seconds))
