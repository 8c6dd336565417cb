"""Lines up a training and a test file of features."""

from pathlib import Path

import numpy as np

from feature_eval._probing.examples import Examples
from feature_eval._probing.protocol import Features
from feature_eval._shared.fairness import without_fitted
from feature_eval._shared.feature_files import FeatureFile, read_features
from feature_eval._shared.heads import Head
from feature_eval._shared.labels import Labels, group_numbers
from feature_eval._tasks import Task
from simclr._console import some, warn
from simclr._errors import UserError


def open_feature_files(
    train_path: Path | None, test_path: Path, kind: type[Task], head: Head | None
) -> tuple[Features, Labels]:
    """The test file's rows are numbered after the training file's."""
    test = read_features(test_path.expanduser(), kind)
    train = read_features(train_path.expanduser(), kind) if train_path else _without_rows(test)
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
    labels.spare = np.setdiff1d(np.arange(count), labels.train)
    if not len(labels.test):
        raise UserError(f"{test_path} has no labels. Extract the features of labelled images.")
    if train.groups or test.groups:
        names = [name for file in (train, test) for name in file.groups or [""] * len(file.targets)]
        labels.groups, labels.group_names = group_numbers(names), names
    if test.is_pretrained_on is not None:
        labels.is_pretrained_on = np.pad(test.is_pretrained_on, (count, 0))
    if test.contents is not None:
        # Rows without digests get numbers that match nothing else.
        theirs = np.arange(2 * count).reshape(-1, 2) if train.contents is None else train.contents
        labels.contents = np.concatenate([theirs, test.contents])
        fitted_on = np.append(
            test.contents[test.is_fitted_on], head.fitted_on if head else theirs[:0]
        )
        labels = without_fitted(labels, fitted_on, is_fitting=bool(train_path))

    def features(rows: np.ndarray) -> Examples:
        if rows[0] < count:
            return Examples(train.features, rows, targets[rows], train.widths)
        return Examples(test.features, rows - count, targets[rows], train.widths)

    return features, labels


def warn_of_divided_groups(labels: Labels) -> None:
    if names := labels.group_names:
        train, test = ({names[row] for row in rows} for rows in (labels.train, labels.test))
        if divided := sorted(train & test - {""}):
            warn(f"these groups lie in both files, which inflates the score: {some(divided)}")


def _without_rows(file: FeatureFile) -> FeatureFile:
    return file._replace(targets=file.targets[:0], groups=None, contents=None)
