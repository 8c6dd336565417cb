"""Repeated folds and the images of one group are not counted as independent evidence."""

import numpy as np
import pytest
import torch
from scipy.stats import norm

from feature_eval.core.decision import decide
from feature_eval.core.eval_data import EvalData, Folds
from feature_eval.core.head import Head
from feature_eval.core.settings import DecisionSettings, LinearSettings
from feature_eval.core.tasks.kinds import Classification
from feature_eval.estimators.selection import choose_estimator, select_and_fit
from simclr.data import CPU
from simclr.features import FixedFeatures

TASK = Classification(["good", "bad"])


@pytest.mark.parametrize(
    ("sizes", "repeats"),
    [([1] * 36, 2), ([1] * 52, 2), ([6] * 36, 1), ([1] * 60 + [30] * 3, 1)],
    ids=["repeats", "more repeats", "groups", "unequal groups"],
)
def test_a_target_recall_is_missed_at_most_one_time_in_twenty(sizes, repeats):
    generator, groups = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    rows, head = np.arange(len(groups)), Head(TASK, torch.zeros(2, 1), torch.zeros(2))
    data = EvalData(TASK, np.ones_like(rows), rows, rows[:0], rows[:0], groups=groups)
    folds, recalls = Folds([(rows, rows)] * repeats, ""), []
    settings = DecisionSettings(target_class="bad", target_recall=0.9)
    for _ in range(400):  # the margins are standard normal, and nearly equal within a group
        shared = generator.normal(size=len(sizes))[groups[folds.held_out]]
        margins = torch.from_numpy(0.995 * shared + 0.1 * generator.normal(size=len(shared)))
        outputs = torch.stack([0 * margins, margins], dim=1)
        recalls.append(norm.cdf(float(decide(head, settings, data, folds, outputs).bias[1])))
    assert np.mean(np.array(recalls) < 0.9) < 0.07 and np.median(recalls) < 0.999


@pytest.mark.parametrize("solver", ["lbfgs", "lda"])
def test_repeating_the_folds_does_not_raise_the_confidence(solver):
    rows, settings = np.arange(20), LinearSettings(solver=solver, weight_decays=[1])
    values = np.random.default_rng(0).normal(size=(20, 4)) + 9 * (rows % 2)[:, None]
    features = FixedFeatures([(rows, torch.from_numpy(values).float())], (4,))
    data = EvalData(TASK, rows % 2, rows, rows[:0], rows[:0])
    estimator, pairs = choose_estimator(settings, features, data, CPU), data.folds(0).pairs
    once, twice = (select_and_fit(estimator, features, data, Folds(pairs * n, "")) for n in (1, 2))
    torch.testing.assert_close(twice.head.weight, once.head.weight)
