"""Measures how quickly a classifier labels images."""

import numpy as np
import torch

from feature_eval.core.classifier import Classifier
from simclr.data import ImageSet, in_batches
from simclr.io.clock import now
from simclr.models import Encoder, embed_rows


def images_per_second(
    classifier: Classifier, images: ImageSet, rows: np.ndarray, device: torch.device
) -> float:
    """Decodes and embeds these rows as `predict` does, once the network is warm."""
    encoder = Encoder(classifier.weights, classifier.precision_on(device)).to(device)
    batches = in_batches(rows, encoder.batch_size)
    list(embed_rows(encoder, images.manifest.reader, batches[:1]))
    began = now()
    list(embed_rows(encoder, images.manifest.reader, batches, images.store.workers))
    return len(rows) / max(now() - began, 1e-9)
