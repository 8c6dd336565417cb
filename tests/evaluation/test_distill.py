"""Distilling a classifier, and deploying the student in int8."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    briefly,
    call,
    finish,
    metrics,
    patterns,
    refusal,
    results,
    saved,
    stop_after,
    torchrun,
    write_classes,
)

from feature_eval import (
    distill_classifier,
    fine_tune,
    fit_classifier,
    linear_probe,
    load_classifier,
)
from feature_eval.prediction import int8 as _int8
from feature_eval.train.feeds import LightFeed
from simclr.io.errors import UserError

pytestmark = pytest.mark.slow
DISTILL, BARE = "feature_eval.distill", {"baselines": False, "weight_decays": 0.1}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, run):
    root = tmp_path_factory.mktemp("teacher")
    data, pool = (
        write_classes(root / "labelled", 25, seed=6),
        write_classes(root / "pool", 100, seed=4),
    )
    settings = {"candidates": "none", "precision": "fp32", "views": "photos"}
    fit_classifier(data, pool, ckpt=run, out=root / "fit", **settings)
    return root / "fit"


def short(run, steps=4):
    return f"student={run}", f"max_steps={steps}", "precision=fp32", "views=photos"


def test_a_student_learns_without_the_test_images_and_stands_alone(teacher, run, monkeypatch):
    loaded, load = [], LightFeed.load

    def noting(self, batches):
        return load(self, (loaded.extend(self._images.names(x)) or x for x in batches))

    monkeypatch.setattr(LightFeed, "load", noting)
    assert call(DISTILL, "--ckpt", teacher, *short(run, 60), "teacher_precision=fp32") == 0
    found, theirs = results("runs/student"), results(teacher)
    assert found["teacher"]["top1"] == theirs["top1"] and found["n_test"] == theirs["n_test"] == 15
    assert found["agreement"] > 85 and found["top1"] > 85 and found["speedup"] > 0
    test = set(json.loads((teacher / "splits.json").read_text())["test"])
    assert len(test) == 15 and len(set(loaded)) > 300 and not test & set(loaded)
    assert (
        found["n_test_pretrained"] == 0 and metrics("runs/student", "feature_similarity")[60] > 0.5
    )
    assert "Beside its teacher" in Path("runs/student/report.html").read_text()

    Path("moved").mkdir(), shutil.copy("runs/student/model.pt", "moved")
    rows = load_classifier("moved").predict([teacher.parent / "labelled" / name for name in test])
    right = [row["class"] == Path(row["path"]).parent.name for row in rows]
    assert 100 * np.mean(right) == pytest.approx(found["top1"]) and all(x["novelty"] for x in rows)


def test_a_stopped_student_ends_as_one_that_was_not(teacher, run, monkeypatch, capsys):
    words = ("--ckpt", teacher, *short(run))
    assert call(DISTILL, *words, "--out", "whole") == 0
    stop_after(monkeypatch, 2)
    assert call(DISTILL, *words, "--out", "parts") == 143
    assert "already holds a run" in refusal(capsys, DISTILL, *words, "--out", "parts")
    assert call(DISTILL, "--ckpt", teacher, "--out", "parts", "--resume") == 0
    ours, theirs = (saved(f"{name}/model.pt") for name in ("parts", "whole"))
    torch.testing.assert_close(ours["backbone"], theirs["backbone"], rtol=0, atol=0)
    assert call(DISTILL, *words, "--out", "parts", "--resume") == 0
    assert "nothing to do" in capsys.readouterr().out


def test_a_student_whose_start_saw_test_labels_is_scored_without_them_after_a_resume(
    teacher, run, monkeypatch
):
    test = json.loads((teacher / "splits.json").read_text())["test"]
    seen = [teacher.parent / "labelled" / name for name in sorted(test)[::3]]
    Path("seen.csv").write_text("path,label\n" + "".join(f"{x},{x.parent.name}\n" for x in seen))
    settings = {"from_scratch": True, "dataset": {"test_size": 0, "valid_size": 0}}
    fine_tune(run, "seen.csv", out="start", max_steps=1, **settings)
    words = ("--ckpt", teacher, "--out", "student", "--resume", *short("start"))
    stop_after(monkeypatch, 2)
    assert call(DISTILL, *words) == 143 and call(DISTILL, *words) == 0
    assert results("student")["n_test"] == len(test) - len(seen)


def test_a_student_is_not_calibrated_on_labels_that_its_start_saw(teacher, run, capsys):
    test = json.loads((teacher / "splits.json").read_text())["test"]
    root = teacher.parent / "labelled"
    seen = [x for x in root.rglob("*.png") if x.relative_to(root).as_posix() not in test]
    Path("seen.csv").write_text("path,label\n" + "".join(f"{x},{x.parent.name}\n" for x in seen))
    settings = {"from_scratch": True, "dataset": {"test_size": 0, "valid_size": 0}}
    fine_tune(run, "seen.csv", out="start", max_steps=1, **settings)
    assert call(DISTILL, "--ckpt", teacher, *short("start", 1)) == 0
    assert ", 0 to calibrate, 15 test" in capsys.readouterr().out


def test_two_processes_teach_one_student(teacher, run):
    finish(torchrun(2, "-m", DISTILL, "--ckpt", teacher, "--out", "two", *short(run, 60)))
    assert results("two")["agreement"] > 85 and load_classifier("two").novelty


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_numbers_and_several_labels(task, run):
    kinds = np.arange(240) % 3
    targets = (
        1e6 + 100.5 * kinds if task == "regression" else np.c_[kinds > 0, kinds < 2].astype(int)
    )
    data = patterns(kinds), targets
    linear_probe(run, data, out="probe", task=task, **BARE)
    settings = {"max_steps": 100, "precision": "fp32", "views": "photos"}
    found = distill_classifier("probe", data, student=str(run), **settings)
    assert found["r2"] > 0.7 if task == "regression" else found["map"] > 90


def test_without_the_hub_it_pretrains_and_keeps_the_threshold(run, monkeypatch, capsys):
    def offline(name):
        raise UserError("the hub is out of reach.")

    briefly(monkeypatch)
    monkeypatch.setattr("simclr.models.loading.read_hub", offline)
    data = write_classes("data", 60, seed=6)
    linear_probe(run, data, out="probe", target_class="bars", target_recall=0.8, **BARE)
    found = distill_classifier("probe", out="student", max_steps=4, precision="fp32")
    assert "starts from pretraining on your images" in capsys.readouterr().err
    assert Path("student/own/encoder.pt").exists() and found["n_test_pretrained"] == 0
    assert (
        found["decision"]["target_class"] == "bars" and found["per_class"]["bars"]["recall"] >= 80
    )

    data.rename("elsewhere")
    assert "If they have moved, give" in refusal(capsys, DISTILL, "--ckpt", "probe")
    assert call(DISTILL, "--ckpt", "probe", "--data", "elsewhere", *short(run)) == 0
    assert "no backbone called resnet19" in refusal(
        capsys, DISTILL, "--ckpt", "probe", "--data", "elsewhere", "student=resnet19"
    )


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_an_int8_file_is_kept_only_if_it_agrees(kind, run, public, monkeypatch, capsys):
    runtime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    labels = np.arange(120) % 2
    images = (
        patterns(labels, side=32) // 2
        + np.uint8(100) * labels.astype(np.uint8)[:, None, None, None]
    )
    np.savez("data.npz", images=images, labels=labels)
    linear_probe(run if kind == "resnet" else public, "data.npz", out="probe", **BARE)
    words = ("simclr.export", "--ckpt", "probe", "--format", "onnx", "--int8", "--out")
    assert call(*words, "small.onnx") == 0 and "100.0% of 100 images" in capsys.readouterr().out
    kinds = [each.data_type for each in onnx.load("small.onnx").graph.initializer]
    session = runtime.InferenceSession("small.onnx")
    (scores,) = session.run(
        ["probabilities"], {"images": images.transpose(0, 3, 1, 2) / np.float32(255)}
    )
    assert 3 in kinds and np.array_equal(scores.argmax(axis=1), labels)  # 3 is int8
    assert "classes" in session.get_modelmeta().custom_metadata_map
    assert str(Path.cwd().parent).encode() not in Path("small.onnx").read_bytes()
    if kind == "resnet":
        swapped = images, 1 - labels
        linear_probe(run, swapped, out="other", **BARE)
        assert call("simclr.export", "--ckpt", "other", "--format", "onnx", "--out", "o.onnx") == 0
        monkeypatch.setattr(_int8, "quantize", lambda path, *_: shutil.copy("o.onnx", path))
        assert "Export without --int8" in refusal(capsys, *words, "bad.onnx")
        assert not list(Path().glob("*bad*"))
