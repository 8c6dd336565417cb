"""Confidences and intervals mean what they say."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import saved

from feature_eval import knn_probe, linear_probe
from feature_eval.core.tasks.kinds import Classification, Regression
from feature_eval.core.tasks.metrics import PerSampleScores, accuracy_interval, paired_gap

TASK = Classification(list("abcd"))


def honest(count, seed=0):
    """Logits, and classes drawn with just those chances."""
    generator = np.random.default_rng(seed)
    logits = 2 * generator.normal(size=(count, 4))
    return torch.tensor(logits).float(), (logits + generator.gumbel(size=logits.shape)).argmax(1)


@pytest.mark.parametrize("distortion", [0.01, 1, 30])
def test_the_temperature_is_recovered(distortion):
    logits, targets = honest(5000)
    found = TASK.calibration(distortion * logits + 7, targets)
    assert found.scale * distortion == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("count", [1, 8, 98])
def test_with_none_wrong_it_follows_laplaces_rule(count):
    targets = np.arange(count) % 4
    logits = 50 * torch.eye(4)[targets]
    confidence = TASK.activate(TASK.calibration(logits, targets)(logits)).max()
    assert confidence == pytest.approx((count + 1) / (count + 2), abs=1e-3)


def test_with_all_wrong_it_is_unsure_and_changes_no_answer():
    logits = honest(20)[0]
    outputs = TASK.calibration(logits, logits.argmin(1).numpy())(logits)
    assert TASK.activate(outputs).max() < 0.26 and outputs.argmax(1).equal(logits.argmax(1))


def test_with_nothing_to_go_by_nothing_changes():
    logits, targets = honest(9)
    for found in (
        TASK.calibration(logits[:0], targets[:0]),
        TASK.calibration(0 * logits, targets),
        TASK.calibration(logits * np.inf, targets),
        Regression().calibration(logits[:, :1], targets),
    ):
        assert found(logits).equal(logits)


def test_the_error_is_the_weighted_gap_in_each_bin():
    logits = torch.tensor([[0.9, 0.1]] * 10 + [[0.45, 0.55]] * 30).log()
    targets = np.array([0] * 5 + [1] * 35)
    found = Classification(["a", "b"]).metrics(logits, targets)["calibration_error"]
    assert found == pytest.approx((10 * 40 + 30 * 45) / 40)


def feature_files():
    for seed, (name, count) in enumerate({"train": 1000, "test": 3000}.items()):
        features, targets = honest(count, seed)
        torch.save({"features": features, "targets": torch.tensor(targets)}, f"{name}.pt")
    return {"train_features": "train.pt", "test_features": "test.pt"}


@pytest.mark.slow
def test_the_probes_are_calibrated_and_so_is_the_saved_head(capsys):
    given = feature_files()
    assert knn_probe(**given, k=1)["calibration_error"] < 5
    results = linear_probe(**given, weight_decays=1)  # which leaves it far too unsure
    assert results["calibration_error"] < 5 and "calibration error" in capsys.readouterr().out
    head, test = saved(Path(results["out"], "model.pt"))["predictor"], saved("test.pt")
    confidences = (test["features"] @ head["weight"].T + head["bias"]).softmax(1).amax(1)
    assert 100 * confidences.mean() == pytest.approx(results["top1"], abs=5)


def clustered(generator, sizes, likeness):
    """Marks that are right 80% of the time, with this correlation within a group."""
    groups, weight = np.repeat(np.arange(len(sizes)), sizes), 1 / likeness - 1
    chances = generator.beta(0.8 * weight, 0.2 * weight, len(sizes))
    return 100.0 * (generator.random(len(groups)) < chances[groups]), groups


@pytest.mark.parametrize("sizes", [[40] * 6, [30] * 30, [5, 10, 20, 150] * 4])
def test_intervals_cover_the_truth_when_images_come_in_groups(sizes):
    generator, covered = np.random.default_rng(0), []
    for _ in range(300):
        (ours, groups), (theirs, _) = (clustered(generator, sizes, 0.3) for _ in range(2))
        row = []
        for told in (groups, None):
            low, high = accuracy_interval(ours, told)
            pair = (
                PerSampleScores(np.arange(len(ours)), marks[None], told) for marks in (ours, theirs)
            )
            row.append([low < 80 < high, paired_gap(*pair).sign == 0])
        covered.append(row)
    with_groups, without = np.mean(covered, axis=0)
    assert with_groups.min() > 0.92 and without.max() < 0.6


def test_groups_cost_little_if_they_do_not_matter_and_all_if_they_are_copies():
    marks, groups = clustered(np.random.default_rng(0), [20] * 100, 1e-9)
    grouped, plain = (np.ptp(accuracy_interval(marks, told)) for told in (groups, None))
    assert plain < grouped < 1.2 * plain
    for one_each in (marks[:100], np.full(100, 100.0)):
        assert accuracy_interval(one_each[groups], groups) == pytest.approx(
            accuracy_interval(one_each, None), abs=0.2
        )
    assert np.ptp(accuracy_interval(marks, 0 * groups)) > 95


def test_a_gap_stays_within_what_is_possible():
    rows = np.arange(6)
    ours, theirs = (PerSampleScores(rows, np.full((1, 6), x), 0 * rows) for x in (100.0, 0.0))
    assert paired_gap(ours, theirs) == (100, -100, 100)
