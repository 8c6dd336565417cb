"""Lessons: the images that a student trains on, and what its teacher makes of each."""

import time
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.eval_data import EvalData, Folds
from feature_eval.core.features import EncoderFeatures
from feature_eval.core.head import Head
from feature_eval.core.pca import principal_axes
from feature_eval.core.tasks.task import TargetScale
from simclr.data.image_set import in_batches, sample
from simclr.engine.distributed import World

_AXES, _ROWS_FOR_AXES = 128, 1500
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.15, 600  # of all the images that could be trained on
_FIRST_PIECE = 128


class TeacherTargets(NamedTuple):
    """What a student is to match."""

    rows: np.ndarray
    targets: Tensor  # for each row of the source: the outputs, then the features' main directions
    scale: TargetScale  # of those outputs


def held_out_labels(data: EvalData, seed: int) -> Folds:
    """Labels to calibrate the student on. It trains on none of their images."""
    if len(data.valid):
        return Folds([(data.train, data.valid)], "the validation split")
    most = min(_MOST_HELD_OUT, _HELD_OUT_SHARE * (len(data.train) + len(data.unlabeled)))
    held_out = data.train[:0]
    for _, rows in data.cross_validation(seed).pairs:
        if not len(held_out) or len(held_out) + len(rows) <= most:
            held_out = np.union1d(held_out, rows)
    held_out = data.at_most(held_out, _MOST_HELD_OUT, seed)
    return Folds([(data.train, held_out)] if len(held_out) else [], "the set of held-out labels")


def pool_of(data: EvalData, held_out: np.ndarray) -> np.ndarray:
    """The rows to train on: no test or held-out image, and none that is linked to one."""
    rows = np.union1d(data.train, data.unlabeled)
    everything = np.union1d(rows, np.union1d(held_out, data.test))
    units = data.independent_units(everything)
    is_barred = np.isin(units, units[np.isin(everything, np.union1d(held_out, data.test))])
    return np.intersect1d(rows, everything[~is_barred])


def embed_until(end: float, teacher: EncoderFeatures, rows: np.ndarray, world: World) -> int:
    """Embeds the first rows until that time, and gives their number. Cached ones take none."""
    done, cost = 0, 0.0

    def next_count() -> int:
        affordable = int(min(len(rows), max(0.0, end - time.monotonic()) / cost))
        return affordable if affordable < _FIRST_PIECE else min(affordable // 2, 8 * _FIRST_PIECE)

    cost, count = world.on_rank_zero(teacher.seconds_an_image) + 1e-9, _FIRST_PIECE
    while done < len(rows) and count >= min(_FIRST_PIECE // 8, len(rows) - done):
        teacher.prefetch(np.sort(rows[done : done + count]))
        done, count = min(len(rows), done + count), world.on_rank_zero(next_count)
    return done


def teacher_targets_of(
    teacher: EncoderFeatures, head: Head, data: EvalData, rows: np.ndarray
) -> TeacherTargets:
    some = data.examples(teacher, sample(rows, _ROWS_FOR_AXES)).load()
    mean = some.mean(dim=0)
    axes, variances = principal_axes(some - mean, _AXES)
    axes = axes / variances.clamp(min=1e-12) ** 0.25  # half whitened, so that faint ones count too
    pieces = [data.examples(teacher, each) for each in in_batches(rows, _ROWS_FOR_AXES)]
    outputs = torch.cat([head.outputs(piece) for piece in pieces])
    scale = head.task.target_scale(outputs.numpy())
    targets = torch.zeros(len(data.targets), head.task.width + axes.shape[1])
    features = torch.cat([(piece.load() - mean) @ axes for piece in pieces])
    targets[rows] = torch.cat([((outputs - scale.shift) / scale.unit).float(), features], dim=1)
    return TeacherTargets(rows, targets, scale)
