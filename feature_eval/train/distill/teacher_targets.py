"""Chooses the images that a student trains on, and computes the teacher's targets for them."""

import time

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.eval_data import EvalData, Folds
from feature_eval.core.features import EncoderFeatures
from feature_eval.core.head import Head
from feature_eval.core.pca import principal_axes
from feature_eval.core.tasks.task import TargetScale
from simclr.data import in_batches, sample
from simclr.engine import World

_PCA_COMPONENTS, _PCA_ROWS = 128, 1500
_HELD_OUT_FRACTION, _MAX_HELD_OUT = 0.15, 600  # of all the images that could be trained on
_CHUNK = 128  # the images that are embedded before the time is first checked


def held_out_labels(data: EvalData, seed: int) -> Folds:
    """The labels that calibrate the student. It is not trained on their images."""
    if len(data.valid):
        return Folds([(data.train, data.valid)], "the validation split")
    most = min(_MAX_HELD_OUT, _HELD_OUT_FRACTION * (len(data.train) + len(data.unlabeled)))
    held_out = data.train[:0]
    for _, rows in data.cross_validation(seed).pairs:
        if not len(held_out) or len(held_out) + len(rows) <= most:
            held_out = np.union1d(held_out, rows)
    held_out = data.at_most(held_out, _MAX_HELD_OUT, seed)
    return Folds([(data.train, held_out)] if len(held_out) else [], "the set of held-out labels")


def pool_of(data: EvalData, held_out: np.ndarray) -> np.ndarray:
    """The rows to train on: no test or held-out image, nor any of its duplicates or its group."""
    rows = np.union1d(data.train, data.unlabeled)
    everything = np.union1d(rows, np.union1d(held_out, data.test))
    units = data.independent_units(everything)
    is_excluded = np.isin(units, units[np.isin(everything, np.union1d(held_out, data.test))])
    return np.intersect1d(rows, everything[~is_excluded])


def embed_until(end: float, teacher: EncoderFeatures, rows: np.ndarray, world: World) -> int:
    """Embeds rows in order until the time `end`, and returns how many it embedded."""
    done, cost = 0, 0.0

    def next_count() -> int:
        affordable = int(min(len(rows), max(0.0, end - time.monotonic()) / cost))
        return affordable if affordable < _CHUNK else min(affordable // 2, 8 * _CHUNK)

    cost, count = world.on_rank_zero(teacher.seconds_per_image) + 1e-9, _CHUNK
    while done < len(rows) and count >= min(_CHUNK // 8, len(rows) - done):
        teacher.prefetch(np.sort(rows[done : done + count]))
        done, count = min(len(rows), done + count), world.on_rank_zero(next_count)
    return done


def teacher_targets_of(
    teacher: EncoderFeatures, head: Head, data: EvalData, rows: np.ndarray
) -> tuple[Tensor, TargetScale]:
    """Returns a row of targets for each image of the source, and the scale of the outputs in it.

    A row holds the teacher's outputs, and then its features after PCA. Only `rows` are filled in.
    """
    features = data.examples(teacher, sample(rows, _PCA_ROWS)).load()
    mean = features.mean(dim=0)
    axes, variances = principal_axes(features - mean, _PCA_COMPONENTS)
    axes = axes / variances.clamp(min=1e-12) ** 0.25  # partial whitening, so weak axes count too
    chunks = [data.examples(teacher, each) for each in in_batches(rows, _PCA_ROWS)]
    outputs = torch.cat([head.outputs(chunk) for chunk in chunks])
    scale = head.task.target_scale(outputs.numpy())
    targets = torch.zeros(len(data.targets), head.task.width + axes.shape[1])
    features = torch.cat([(chunk.load() - mean) @ axes for chunk in chunks])
    targets[rows] = torch.cat([((outputs - scale.shift) / scale.unit).float(), features], dim=1)
    return targets, scale
