"""Makes a classifier's ONNX file int8, and keeps it only if real images get the same answers."""

import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.classifier import Classifier
from simclr.data.image_set import sample
from simclr.exporters.int8 import quantize
from simclr.exporters.onnx_graph import import_onnxruntime
from simclr.io.console import Progress, pluralize
from simclr.io.errors import UserError
from simclr.manifest import Manifest
from simclr.models.encoder import whole_image

_MOST_IMAGES, _CALIBRATING_SHARE = 360, 1 / 6
_MOST_CHANGED = 2.0  # percent
# Shares of the weights to round. The smallest layers are the most sensitive, so a second try
# spares them, unless the first is well within the limit.
_SHARES = (0.99, 0.8)


class _Pass(NamedTuple):
    answers: Tensor  # probabilities or values
    megabytes: float
    milliseconds: float  # an image


def real_images(classifier: Classifier, manifest: Manifest) -> list[np.ndarray]:
    """A sample of a source, each image as the ONNX file takes it."""
    preprocessing, images = classifier.weights.preprocessing, []
    rows = sample(np.arange(len(manifest.names)), _MOST_IMAGES)
    for row in rows.tolist():
        if (image := whole_image(manifest.reader, row, preprocessing)) is None:
            continue
        if bands := preprocessing.bands:  # the file picks them from all
            every = image.new_zeros(1, max(3, *bands), *image.shape[2:])
            image = every.index_copy(1, torch.tensor(bands) - 1, image)
        images.append(image.numpy())
    if len(images) < 2:
        raise UserError("--int8 is checked on real images, and these are unreadable. Give --data.")
    return [images[at] for at in np.random.default_rng(0).permutation(len(images))]


def make_int8(classifier: Classifier, images: list[np.ndarray], path: Path) -> str:
    """Rewrites a float file, and gives a sentence on how the two compare."""
    count, task = max(1, int(_CALIBRATING_SHARE * len(images))), classifier.head.task
    before, original = _run(path, images[count:]), path.read_bytes()
    for share in _SHARES:
        path.write_bytes(original)
        quantize(path, images[:count], share)
        after = _run(path, images[count:])
        pair = (
            x.answers.double().logit(1e-12) if task.classes else x.answers for x in (after, before)
        )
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
        f"With {share:.0%} of its weights in int8, it agrees with the float model on "
        f"{agreement:.1f}% of {checked}.\n"
        f"It has {after.megabytes:.1f} MB in place of {before.megabytes:.1f}, and takes "
        f"{after.milliseconds:.1f} ms an image in place of {before.milliseconds:.1f}."
    )


def _run(path: Path, images: list[np.ndarray]) -> _Pass:
    session = import_onnxruntime().InferenceSession(str(path), providers=["CPUExecutionProvider"])
    answers, seconds = [], []
    with Progress("checking", len(images)) as progress:
        for image in images:
            began = time.perf_counter()
            answers.append(torch.from_numpy(session.run(None, {"images": image})[1]))
            seconds.append(time.perf_counter() - began)
            progress.advance(1)
    return _Pass(torch.cat(answers), path.stat().st_size / 1e6, 1000 * float(np.median(seconds)))
