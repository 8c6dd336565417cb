"""Every command on a pretend CUDA device, which fails wherever devices are mixed."""

from pathlib import Path

import pytest
from pretend_gpu import pretend_gpu
from support import briefly, call, patterns, save_image

from feature_eval import distill_classifier, fine_tune, fit_classifier, knn_probe, linear_probe
from feature_eval.estimators import selection as _selection
from feature_eval.estimators import solvers

pytestmark = pytest.mark.slow
LABELS = {
    "classification": ("label", lambda kind: "ab"[kind]),
    "multilabel": ("label", lambda kind: ("a|b", "b|c")[kind]),
    "regression": ("target", lambda kind: kind + 0.5),
}
ONE_DECAY = {"weight_decays": [0.1], "epochs": 2, "baselines": False}


@pytest.fixture
def gpu(monkeypatch, own_cache):
    """With an empty cache, so that all is computed, and with short searches."""
    monkeypatch.setattr(solvers, "_DECAYS", [0.1])
    monkeypatch.setattr(solvers, "_MOST_PASSES", 1)
    monkeypatch.setattr(_selection, "_FEWEST_GPU_VALUES", 0)
    with pretend_gpu() as counts:
        yield counts
    assert counts["calls"]


def listed(task="classification"):
    """16 groups of two images, of which 12 are for training."""
    column, label = LABELS[task]
    lines = [f"path,group,split,{column}"]
    for at, image in enumerate(patterns([at // 2 % 2 for at in range(32)], seed=5)):
        split = "train" if at < 24 else "test"
        lines.append(f"{save_image(f'{at}.png', image)},g{at // 2},{split},{label(at // 2 % 2)}")
    Path("list.csv").write_text("\n".join(lines))
    return "list.csv"


@pytest.mark.parametrize("task", LABELS)
def test_probes_and_a_fine_tune_for_each_task(task, run, gpu):
    data = listed(task)
    linear_probe(run, data, task=task, out="lbfgs", **ONE_DECAY)
    linear_probe(run, data, task=task, out="sgd", solver="sgd", **ONE_DECAY)
    linear_probe(run, data, task=task, out="bags", level="group", pooling="attention", **ONE_DECAY)
    knn_probe(run, data, task=task, out="knn", baselines=False)
    fine_tune(run, data, task=task, out="tuned", max_steps=2, batch_size=4)
    for name in ("bags", "tuned"):
        words = ("--ckpt", name, "--data", data, "--out", f"{name}.csv")
        assert call("feature_eval.predict", *words) == 0


@pytest.mark.parametrize("task", LABELS)
def test_a_fit_and_its_student_for_each_task(task, run, public, gpu, monkeypatch):
    briefly(monkeypatch, max_steps=1)
    monkeypatch.setattr("feature_eval.search.search._REPEATS", 1)
    monkeypatch.setattr("feature_eval.search.trial._FOR_OTHER_TASKS", _selection.LinearSettings())
    monkeypatch.setattr("feature_eval.search.tuning._EXTRA_STEPS", 0)
    settings = {"task": task, "label_fraction": 0.5, "candidates": "resized,tuned"}
    found = fit_classifier(listed(task), ckpt=public, out="fit", max_minutes=30, **settings)
    assert "tuned" in [each["name"] for each in found["candidates"]]
    distill_classifier("fit", student=str(run), out="student", max_steps=2, batch_size=4)


def test_a_fit_that_pretrains(run, gpu, monkeypatch):
    briefly(monkeypatch, max_steps=1, **{"model.base_model": "resnet_small"})
    fit_classifier(listed(), ckpt=run, out="fit", label_fraction=0.5, max_minutes=30)


@pytest.mark.parametrize(
    "words",
    [
        ("extract", "--out", "features"),
        ("pick", "--out", "picked.csv", "count=4", "dataset.labels=none"),
        ("similar", "--out", "similar.csv", "--query", "0.png"),
        ("report", "--out", "report.html"),
    ],
    ids=lambda words: words[0],
)
def test_the_other_commands(words, run, gpu):
    assert call(f"feature_eval.{words[0]}", "--ckpt", run, "--data", listed(), *words[1:]) == 0


def test_a_small_probe_leaves_the_gpu_only_the_embedding(run, own_cache):
    with pretend_gpu() as counts:
        linear_probe(run, listed(), out="probe", baselines=False)
    assert 0 < counts["calls"] < 1000
