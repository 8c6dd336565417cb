"""task=multilabel."""

import csv
from itertools import compress
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import call, refusal, results, save_image, saved

from feature_eval import extract_features, fine_tune, knn_probe, linear_probe
from feature_eval.core.tasks.kinds import Multilabel
from simclr.io.errors import UserError

CLASSES = ["blue", "green", "red"]
TASK = Multilabel(CLASSES)
QUICK = {"task": "multilabel", "baselines": False, "weight_decays": 0.01}


def honest(count, seed=0):
    """Logits of a common, a middling and a rare class, and targets drawn with those chances."""
    generator = np.random.default_rng(seed)
    logits = 2 * generator.normal(size=(count, 3)) + [1, -1, -3]
    return torch.tensor(logits).float(), (generator.logistic(logits) > 0).astype(np.int8)


def test_metrics_match_scikit_learn():
    logits, targets = honest(300)
    logits = logits.round()  # with ties
    found, said = TASK.metrics(logits, targets), (logits > 0).numpy()
    each = 100 * sk.average_precision_score(targets, logits, average=None)
    assert [found["per_class"][name]["average_precision"] for name in CLASSES] == pytest.approx(
        each
    )
    assert found["map"] == pytest.approx(each.mean())
    for key, average in {"f1": "macro", "micro_f1": "micro"}.items():
        assert found[key] == pytest.approx(100 * sk.f1_score(targets, said, average=average))
    assert found["loss"] == pytest.approx(sk.log_loss(targets.ravel(), logits.sigmoid().ravel()))
    targets[:, 2] = 0
    assert TASK.metrics(logits, targets)["map"] == pytest.approx(each[:2].mean())


def test_marks_are_the_jackknife_of_the_mean_average_precision():
    logits, targets = honest(30, seed=3)
    logits, targets[:2, 2] = logits.round(), 1
    arrays = targets, logits.numpy()
    without = np.array(
        [
            100 * sk.average_precision_score(*(np.delete(x, row, 0) for x in arrays))
            for row in range(30)
        ]
    )
    expected = TASK.metrics(logits, targets)["map"] + 29 * (without.mean() - without)
    np.testing.assert_allclose(TASK.per_sample_scores(logits, targets), expected, atol=1e-8)


def test_calibration_undoes_a_scale_and_shifts_and_stays_modest():
    logits, targets = honest(5000)
    distorted = logits / 20 + torch.tensor([0.5, -1, -2])
    assert (TASK.calibration(distorted, targets)(distorted) - logits).abs().mean() < 0.1
    few = np.eye(3, dtype=np.int8)
    sure = torch.tensor(60.0 * few - 30)
    np.testing.assert_allclose(
        TASK.activate(TASK.calibration(sure, few)(sure)), np.where(few, 4 / 5, 1 / 8), atol=0.01
    )


@pytest.mark.slow
def test_the_probes_on_feature_files():
    (train, known), (test, truth) = honest(600, 1), honest(2000, 2)
    np.savez("train.npz", features=train, targets=known, classes=CLASSES)
    np.savez("test.npz", features=test, targets=truth[:, ::-1], classes=CLASSES[::-1])
    given = {"train_features": "train.npz", "test_features": "test.npz"}
    peer = make_pipeline(StandardScaler(), OneVsRestClassifier(LogisticRegression(C=1 / 6)))
    best = 100 * sk.average_precision_score(truth, peer.fit(train, known).predict_proba(test))
    for found, slack in (
        (linear_probe(**given, **QUICK), 0.05),
        (linear_probe(**given, **QUICK, solver="sgd", learning_rates=0.1, epochs=30), 0.5),
        (knn_probe(**given, task="multilabel", k=50), 20),
    ):
        assert found["map"] == pytest.approx(best, abs=slack) and found["calibration_error"] < 5
    few = linear_probe(**given, **QUICK, label_fraction=0.1, repeats=2)
    assert few["n_train"] == pytest.approx(60, abs=2) and few["map_std"] > 0
    with pytest.raises(UserError, match=r"3 targets for each image.*task=multilabel"):
        linear_probe(**given)


@pytest.fixture(scope="module")
def lit(tmp_path_factory):
    """Images whose bands are lit or dark, listed in both ways, and which bands are lit."""
    folder, generator = tmp_path_factory.mktemp("lit"), np.random.default_rng(0)
    marks = generator.integers(2, size=(90, 3))
    cells, columns = ["path,label,split"], ["path,blue,green,red,split"]
    for row, lit in enumerate(marks):
        pixels = generator.integers(60, size=(16, 16, 3)) + 150 * lit[::-1]
        save_image(folder / f"{row}.png", pixels.astype(np.uint8))
        split = "train" if row < 60 else "test"
        cells.append(f"{row}.png,{'|'.join(compress(CLASSES, lit)) or '|'},{split}")
        columns.append(f"{row}.png,{','.join(map(str, lit))},{split}")
    for name, lines in {"cells.csv": cells, "columns.csv": columns}.items():
        (folder / name).write_text("\n".join(lines))
    return folder, marks


def predicted(ckpt, data):
    words = ("--ckpt", ckpt, "--data", data, "--out", "said.csv", "all_scores=true")
    assert call("feature_eval.predict", *words) == 0
    rows = list(csv.DictReader(Path("said.csv").read_text().splitlines()))
    return rows, np.array([[float(row[f"score_{name}"]) for name in CLASSES] for row in rows])


@pytest.mark.slow
def test_from_a_list_to_predictions(run, lit, capsys):
    folder, marks = lit
    found = linear_probe(run, folder / "cells.csv", out="probe", **QUICK)
    assert found["classes"] == CLASSES and found["map"] > 95 and "mAP" in capsys.readouterr().out
    assert (
        linear_probe(run, folder / "columns.csv", out="columns", **QUICK)["loss"] == found["loss"]
    )
    assert linear_probe("probe", score_only=True)["loss"] == pytest.approx(found["loss"], abs=1e-5)
    for form in ("pt", "npy"):
        extract_features(run, folder / "columns.csv", out=form, task="multilabel", format=form)
        files = {f"{split}_features": f"{form}/{split}.{form}" for split in ("train", "test")}
        assert linear_probe(**files, **QUICK)["loss"] == pytest.approx(found["loss"], abs=1e-5)

    rows, chances = predicted("probe", folder / "columns.csv")
    assert [row["class"] for row in rows] == ["|".join(compress(CLASSES, row)) for row in marks]
    assert sk.log_loss(marks[60:].ravel(), chances[60:].ravel()) == pytest.approx(
        found["loss"], abs=1e-4
    )
    assert float(rows[0]["confidence"]) == pytest.approx(
        np.maximum(chances[0], 1 - chances[0]).prod(), abs=1e-5
    )

    words = ("feature_eval.linear", "--ckpt", run, "--out", "other", "--data")
    assert "task=multilabel" in refusal(capsys, *words, folder / "columns.csv")
    assert "task=multilabel" in refusal(capsys, *words, folder / "cells.csv")
    whole = ("baselines=false", "weight_decays=1", "dataset.label_separator=none")
    assert call(*words, folder / "cells.csv", *whole) == 0 and "top1" in results("other")


@pytest.mark.slow
def test_fine_tuning(run, lit):
    folder, marks = lit
    settings = {"batch_size": 16, "precision": "fp32", "device": "cpu", "max_steps": 4}
    found = fine_tune(run, folder / "cells.csv", out="tuned", task="multilabel", **settings)
    assert saved("tuned/model.pt")["predictor"]["task"] == "multilabel"
    chances = predicted("tuned", folder / "cells.csv")[1][60:]
    assert sk.log_loss(marks[60:].ravel(), chances.ravel()) == pytest.approx(
        found["loss"], abs=1e-3
    )


@pytest.mark.slow
def test_the_report(run, lit):
    words = ("--data", lit[0] / "cells.csv", "--out", "page.html", "public=none", "task=multilabel")
    assert call("feature_eval.report", "--ckpt", run, *words) == 0
    page = Path("page.html").read_text(encoding="utf-8")
    assert "mean average precision of 100.0%" in page and "<td>green</td>" in page
    assert "calibration error" in page
