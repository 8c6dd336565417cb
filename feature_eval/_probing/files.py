"""Lines up a training and a test file of features."""

from pathlib import Path

import numpy as np

from feature_eval._probing.examples import Examples
from feature_eval._probing.protocol import Features
from feature_eval._shared.feature_files import read_features
from feature_eval._shared.labels import Labels, group_numbers
from feature_eval._tasks import Task
from simclr._interface.commands import UserError


def open_feature_files(
    train_path: Path | None, test_path: Path, kind: type[Task]
) -> tuple[Features, Labels]:
    """The test file's rows are numbered after the training file's."""
    test = read_features(test_path.expanduser(), kind)
    digests = None if test.digests is None else test.digests[:0]
    none = test._replace(targets=test.targets[:0], groups=None, digests=digests)
    train = read_features(train_path.expanduser(), kind) if train_path else none
    if train.features.shape[1] != test.features.shape[1]:
        raise UserError(
            f"{train_path} has {train.features.shape[1]} features a row, and {test_path} has "
            f"{test.features.shape[1]}. Extract both with one encoder."
        )
    if train.encoder and test.encoder and train.encoder != test.encoder:
        raise UserError(
            f"{train_path} and {test_path} come from different weights or preprocessing. "
            "Extract both with one encoder."
        )
    if (
        train.task.classes
        and test.task.classes
        and not set(train.task.classes) & set(test.task.classes)
    ):
        raise UserError(
            f"{train_path} and {test_path} have no class in common. Give both the same "
            "`classes`, or neither."
        )
    task = kind(list(dict.fromkeys(train.task.classes + test.task.classes)))
    targets = np.concatenate([task.translated(file.targets, file.task) for file in (train, test)])
    rows, count = np.flatnonzero(task.is_labelled(targets)), len(train.targets)
    labels = Labels(task, targets, rows[rows < count], rows[:0], rows[rows >= count])
    if not len(labels.test):
        raise UserError(f"{test_path} has no labels. Extract the features of labelled images.")
    labels.groups = group_numbers(train.groups)
    if train.digests is not None and test.digests is not None:
        labels.digests = np.concatenate([train.digests, test.digests])

    def features(rows: np.ndarray) -> Examples:
        if rows[0] < count:
            return Examples(train.features, rows, targets[rows])
        return Examples(test.features, rows - count, targets[rows])

    return features, labels
