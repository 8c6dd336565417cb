"""What makes a classifier fit to act on: novelty, thresholds, review, suspects and heat maps."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest, norm
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from support import CLASSES, call, patterns, refusal, rows_in, save_image, write_classes

from feature_eval import linear_probe, load_classifier
from feature_eval.analysis.heat_maps import Explainer
from feature_eval.analysis.suspects import find_suspects
from feature_eval.core.decision import _lower_limit
from feature_eval.core.eval_data import EvalData
from feature_eval.core.novelty import Novelty
from feature_eval.core.tasks.kinds import Classification
from feature_eval.prediction import predictor
from feature_eval.reporting.sections import cutoff_for
from simclr.export import export_encoder
from simclr.features import FixedFeatures
from simclr.io.errors import UserError

BARE = {"baselines": False, "weight_decays": 0.1}


def gaussians(counts, width, distance, seed):
    """Feature files of classes that each lie along an axis of their own."""
    generator, files = np.random.default_rng(seed), {}
    for split, sizes in counts.items():
        targets = np.repeat(np.arange(len(sizes)), sizes)
        features = generator.normal(size=(len(targets), width)) + distance * np.eye(width)[targets]
        np.savez(f"{split}.npz", features=features.astype(np.float32), targets=targets)
        files[f"{split}_features"] = f"{split}.npz"
    return files


def test_lda_without_shrinkage_is_that_of_scikit_learn():
    files = gaussians({"train": [300] * 3, "test": [200] * 3}, 8, 1.5, seed=0)
    found = linear_probe(**files, solver="lda", weight_decays=0, out="out")
    train, test = np.load("train.npz"), np.load("test.npz")
    peer = LinearDiscriminantAnalysis().fit(train["features"], train["targets"])
    assert found["top1"] == pytest.approx(
        100 * peer.score(test["features"], test["targets"]), abs=0.2
    )
    assert found["calibration_error"] < 5


@pytest.mark.parametrize("solver", ["lbfgs", "lda"])
def test_balanced_weights_find_a_rare_class_in_wide_features(solver):
    files = gaussians({"train": [200, 12], "test": [1000, 1000]}, 300, 2.5, seed=0)
    plain, balanced = (
        linear_probe(**files, solver=solver, class_weights=weights, out=weights)["per_class"]
        for weights in ("none", "balanced")
    )
    assert (
        balanced["1"]["recall"] > max(60, plain["1"]["recall"] + 15)
        and balanced["0"]["recall"] > 60
    )


@pytest.mark.parametrize(("count", "recall"), [(8, 0.9), (30, 0.9), (200, 0.95), (500, 0.8)])
def test_a_threshold_reaches_its_recall_nineteen_times_in_twenty(count, recall):
    generator = np.random.default_rng(count)
    reached = norm.sf(
        [_lower_limit(generator.normal(size=count), count, recall) for _ in range(400)]
    )
    assert 0.92 < np.mean(reached >= recall) < 0.995


def test_too_few_labels_for_a_recall_are_named(capsys):
    files = gaussians({"train": [100, 20], "test": [300, 300]}, 4, 1.5, seed=1)
    found = linear_probe(**files, target_class=1, target_recall=0.95, out="few")
    assert "at least 59 labelled images of 1" in " ".join(found["caveats"])
    assert found["per_class"]["1"]["recall"] >= 95 and "Recall, " in capsys.readouterr().out
    rare = gaussians({"train": [900, 100], "test": [900, 100]}, 4, 1.5, seed=1)
    keen = linear_probe(**rare, target_class=1, target_recall=0.9, out="many")
    assert keen["top1"] < keen["baselines"]["majority"]["top1"] and not keen["caveats"]
    again = linear_probe(test_features="test.npz", head="many", score_only=True, out="again")
    assert (again["decision"], again["caveats"]) == (keen["decision"], [])
    with pytest.raises(UserError, match="the classes are 0, 1"):
        linear_probe(**files, target_class="crack", target_recall=0.9)
    with pytest.raises(UserError, match="target_recall=0.95"):
        linear_probe(**files, target_class=1)


@pytest.mark.slow
def test_predict_python_and_onnx_decide_alike_and_flag_alike(run):
    runtime = pytest.importorskip("onnxruntime")
    labels = np.arange(300) % 3
    data = patterns(labels, noise=0.5), labels
    linear_probe(run, data, out="plain", **BARE)
    found = linear_probe(run, data, out="keen", target_class="1", target_recall=0.9, **BARE)
    assert found["decision"]["threshold"] < 0.5
    new = np.concatenate(
        [patterns(range(60), seed=3, noise=0.5), np.full((3, 16, 16, 3), 128, np.uint8)]
    )
    np.save("new.npy", new)
    assert (
        call("feature_eval.predict", "--ckpt", "keen", "--data", "new.npy", "--out", "p.csv") == 0
    )
    export_encoder("keen", "onnx", "keen.onnx")
    images = {"images": new.transpose(0, 3, 1, 2) / np.float32(255)}
    scores, novelty = runtime.InferenceSession("keen.onnx").run(
        ["probabilities", "novelty"], images
    )
    plain, keen = (
        [x["class"] for x in load_classifier(name).predict(new)] for name in ("plain", "keen")
    )
    written = rows_in("p.csv")
    assert keen == [row["class"] for row in written] == list(map(str, scores.argmax(axis=1)))
    assert keen.count("1") > plain.count("1")
    assert novelty == pytest.approx([float(row["novelty"]) for row in written], abs=2e-3)
    statuses = [row["status"] for row in written]
    assert statuses[60:] == ["unfamiliar"] * 3 and statuses[:60].count("ok") >= 57 and all(keen)


@pytest.mark.parametrize("count", [20, 100, 1500])
def test_novelty_flags_few_ordinary_rows_and_is_bounded_in_size(count):
    generator = torch.Generator().manual_seed(count)
    centres = torch.randn(6, 100, generator=generator)
    points = centres[torch.arange(count + 2000) % 5] + 0.4 * torch.randn(
        count + 2000, 100, generator=generator
    )
    novelty = Novelty.fit(points[:count], np.arange(count), np.ones(count, bool))
    foreign = centres[5] + 0.4 * torch.randn(2000, 100, generator=generator)
    ordinary, other = (novelty(x, torch.ones(2000)) > 1 for x in (points[count:], foreign))
    assert ordinary.float().mean() < 0.05 and other.float().mean() > 0.95
    assert len(novelty.centres) <= min(64, count / 2) and len(novelty.axes) <= 64


def test_a_cutoff_is_named_only_where_the_images_show_it():
    confidences, is_right = np.linspace(1, 0.5, 1000), np.arange(1000) < 600
    cutoff = cutoff_for(confidences, is_right, 0.95)
    kept = int((confidences >= cutoff.confidence).sum())
    assert cutoff.reviewed == pytest.approx(1 - kept / 1000)
    enough, one_more = (binomtest(600, n, 0.95, "greater").pvalue for n in (kept, kept + 1))
    assert enough <= 0.1 < one_more
    assert cutoff_for(confidences[:40], is_right[:40], 0.95) is None


def test_swapped_labels_come_first_among_the_suspects(run):
    write_classes("data/test", 2, seed=1)
    for at, image in enumerate(patterns(range(150)) // 2):
        image[..., at % 3] += 100
        save_image(f"data/train/{CLASSES[at % 3]}/{at // 3:03}.png", image)
    for name, other in zip(CLASSES, CLASSES[1:] + CLASSES[:1], strict=True):
        for number in range(5):
            shutil.move(
                f"data/train/{name}/{number:03}.png", f"data/train/{other}/{name}{number}.png"
            )
    linear_probe(run, "data", out="probe", **BARE)
    rows = rows_in("probe/suspects.csv")
    assert list(rows[0]) == ["path", "label", "suggested", "confidence"]
    assert sum(Path(row["path"]).name.startswith(row["suggested"]) for row in rows[:15]) >= 13
    assert all(Path(row["path"]).parent.name == row["label"] for row in rows)
    confidences = [float(row["confidence"]) for row in rows]
    assert confidences == sorted(confidences, reverse=True)


def test_a_hard_task_with_correct_labels_has_few_suspects():
    flagged = errors = 0
    for seed in range(5):
        generator, labels = np.random.default_rng(seed), np.arange(70) % 7
        values = generator.normal(size=(70, 20)) + 0.45 * generator.normal(size=(7, 20))[labels]
        rows = np.arange(70)
        data = EvalData(Classification([*"abcdefg"]), labels, rows, rows[:0], rows[:0])
        features = FixedFeatures([(rows, torch.from_numpy(values).float())], (20,))
        flagged += len(find_suspects(features, data, seed))
        errors += (cross_val_predict(LogisticRegression(), values, labels) != labels).sum()
    assert errors > 100 and flagged < errors / 20


def marked(count, seed):
    """Images of 32 x 40 with red marks at these corners in every other one, and blue in any."""
    generator = np.random.default_rng(seed)
    images = generator.integers(90, 150, (count, 32, 40, 3), np.uint8)
    corners = generator.integers((4, 8), (23, 27), (count, 2))
    for image, (y, x) in zip(images, (corners - (4, 8) + 9) % 19 + (4, 8), strict=True):
        if generator.random() < 0.5:
            image[y : y + 5, x : x + 5] = 0, 0, 255
    for image, (y, x) in zip(images[1::2], corners[1::2], strict=True):
        image[y : y + 5, x : x + 5] = 255, 0, 0
    return images, corners


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["resnet", "vit", "joined"])
def test_the_peak_of_a_heat_map_lies_on_the_mark_that_decides(kind, run, public):
    ckpt = {"resnet": run, "vit": public, "joined": f"{run}+{public}"}[kind]
    size = {"dataset": {"input_shape": (32, 32, 3)}, "weight_decays": 1e-3}
    linear_probe(ckpt, (marked(500, 0)[0], np.arange(500) % 2), out="probe", **BARE | size)
    classifier, (images, corners) = load_classifier("probe"), (x[1::2] for x in marked(80, 1))
    explainer, is_found, hits = (
        Explainer(classifier),
        classifier.probabilities(images)[:, 1] > 0.5,
        [],
    )
    for image, corner in zip(images[is_found], corners[is_found], strict=True):
        heat = explainer.heat(torch.from_numpy(image).permute(2, 0, 1)[None] / 255)
        peak = np.unravel_index(int(heat.argmax()), heat.shape)
        hits.append(np.abs(peak - corner - 2).max() <= 3)
    assert len(hits) > 25 and np.mean(hits) >= 0.9


def test_heat_maps_stay_in_their_folder_and_replace_nothing(run, shapes, capsys):
    linear_probe(run, out="probe", **BARE)
    inside, outside = save_image("list/a/b.jpg", marked(1, 0)[0][0]), next(shapes.glob("test/*/*"))
    save_image("up.png", patterns([0])[0]), Path("list/broken.png").write_text("x")
    Path("list/l.csv").write_text(f"path\na/b.jpg\n../up.png\n{outside}\nbroken.png\n")
    words = ("feature_eval.predict", "--ckpt", "probe", "--data", "list/l.csv", "explain=why")
    assert call(*words, "--out", "p.csv") == 0
    expected = {"why/a/b.jpg.png", "why/__/up.png.png", f"why{outside}.png"}
    assert set(map(str, Path("why").rglob("*.png.png"))) | {"why/a/b.jpg.png"} == expected
    drawn, original = Image.open("why/a/b.jpg.png"), Image.open(inside)
    assert drawn.width / drawn.height == pytest.approx(original.width / original.height, abs=0.01)
    assert "already exists" in refusal(capsys, *words, "--out", "q.csv")


@pytest.mark.slow
def test_a_killed_predict_goes_on_where_it_stopped(run, monkeypatch, capsys):
    linear_probe(run, out="probe", **BARE)
    np.save("new.npy", patterns(range(700)))
    words = ("feature_eval.predict", "--ckpt", "probe", "--data", "new.npy", "--out")
    add = predictor.GrowingCsv.add

    def dying(self, table):
        if self._file.tell():
            self._file.write('"256","ba\r\n')
            raise KeyboardInterrupt
        add(self, table)

    assert call(*words, "whole.csv") == 0
    for settings, goes_on in (((), True), (("top_k=2",), False)):
        with monkeypatch.context() as patch:
            patch.setattr(predictor.GrowingCsv, "add", dying)
            assert call(*words, "p.csv", *settings) == 130 and not Path("p.csv").exists()
        capsys.readouterr()
        assert call(*words, "p.csv") == 0
        assert ("going on after the 256 rows" in capsys.readouterr().err) == goes_on
        assert Path("p.csv").read_bytes() == Path("whole.csv").read_bytes()
        Path("p.csv").unlink()
        assert not list(Path().glob("*p.csv*"))
