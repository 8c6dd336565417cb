import csv
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    CLASSES,
    TINY,
    briefly,
    call,
    open_source,
    patterns,
    refusal,
    results,
    save_image,
    stop_after,
    write_classes,
)

import simclr
from feature_eval import fine_tune, fit_classifier, linear_probe
from feature_eval.search.ensemble import weights_for
from simclr.features import EncoderFeatures
from simclr.io.errors import UserError
from simclr.models import read_weights
from simclr.models.encoder import Encoder
from simclr.training import lacks_orientation

FIT = "feature_eval.fit"


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, run, shapes):
    out = tmp_path_factory.mktemp("fit") / "fit"
    with pytest.MonkeyPatch.context() as patch:
        briefly(patch)
        fit_classifier(shapes, ckpt=run, out=out, labels_per_class=5, max_minutes=30)
    return out


@pytest.mark.slow
def test_a_moved_folder_predicts_what_was_scored(fitted, shapes, run):
    found = results(fitted)
    names = [each["name"] for each in found["candidates"]]
    assert {str(run), "adapted", "own"} < set(names)
    assert any(name.endswith(", label propagation") for name in names)
    assert sum(each["weight"] for each in found["candidates"]) == pytest.approx(1)
    assert (found["n_train"], found["n_test"], found["n_test_pretrained"]) == (15, 33, 0)
    assert all(list((fitted / name).glob("events.out.*")) for name in ("own", "adapted"))
    assert f"{found['top1']:.1f}%" in (fitted / "report.html").read_text()

    Path("moved").mkdir()
    shutil.copy(fitted / "model.pt", "moved")
    words = ("--ckpt", "moved", "--data", shapes / "test", "--out", "p.csv", "all_scores=true")
    assert call("feature_eval.predict", *words) == 0
    rows = list(csv.DictReader(Path("p.csv").read_text(encoding="utf-8-sig").splitlines()))
    chances = [float(row[f"score_{Path(row['path']).parent.name}"]) for row in rows]
    assert -np.log(chances).mean() == pytest.approx(found["loss"], abs=1e-3)
    again = linear_probe("moved", shapes, out="again", score_only=True)
    assert again["top1"] == found["top1"]


@pytest.mark.slow
def test_the_test_labels_pick_nothing(fitted, shapes, monkeypatch):
    briefly(monkeypatch)
    shutil.copytree(shapes / "train", "data/train")
    for name, other in zip(CLASSES, CLASSES[1:] + CLASSES[:1], strict=True):
        shutil.copytree(shapes / "test" / name, f"data/test/{other}")
    shutil.copytree(fitted, "fit", ignore=shutil.ignore_patterns("results.json", "model.pt"))
    found, expected = fit_classifier("data", out="fit", resume=True), results(fitted)
    assert found["top1"] != expected["top1"]
    ours, theirs = (torch.load(Path(out, "model.pt"))["predictor"] for out in ("fit", fitted))
    assert torch.equal(ours["weight"], theirs["weight"])


@pytest.mark.slow
def test_without_a_public_encoder_it_says_so_and_goes_on_after_a_stop(monkeypatch, capsys):
    briefly(monkeypatch)
    write_classes("few", 5), write_classes("many", 10, seed=3)
    words = ("--out", "fit", "--resume")
    monkeypatch.setattr("simclr.models.loading.read_hub", lambda name: out_of_reach())
    stop_after(monkeypatch, 2)
    assert call(FIT, "--data", "few", "--unlabeled", "many", *words) == 143
    assert "dinov2-small is left out: the hub is out of reach" in capsys.readouterr().err
    assert "already holds a fit" in refusal(capsys, FIT, "--data", "few", "--out", "fit")
    assert "seed is 1, but was 0" in refusal(capsys, FIT, *words, "seed=1")
    assert "have changed" in refusal(capsys, FIT, *words, "--data", write_classes("other", 6, 5))
    assert call(FIT, *words) == 0 and "resuming after step 2" in capsys.readouterr().err
    names = {each["name"] for each in results("fit")["candidates"]}
    assert {"own", "own, label propagation"} < names and results("fit")["ckpt"] == "semi"
    assert "in place of hf:facebook/dinov2-small" in Path("fit/report.html").read_text()
    assert call(FIT, *words) == 0 and "nothing to do" in capsys.readouterr().out


@pytest.mark.slow
def test_adapting_a_run_that_used_labels_does_not_train_on_the_fits_labels(shapes, monkeypatch):
    briefly(monkeypatch)
    others = patterns(range(30), seed=7), np.arange(30) % 3
    start = simclr.pretrain(["semi", TINY], data=others, max_steps=1, out="start")
    fit_classifier(shapes, ckpt=start, out="fit", candidates=["adapted"], labels_per_class=5)
    before, after = (read_weights(x).history.fitted_on for x in (start, "fit/adapted"))
    assert len(after) == len(before) > 0


@pytest.mark.slow
def test_a_relative_ckpt_is_still_adapted_after_a_stop_with_the_cache_off(run, shapes, monkeypatch):
    briefly(monkeypatch)
    shutil.copytree(run, "start")
    fit = partial(fit_classifier, shapes, patterns(range(99), seed=7), out="fit", resume=True)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("feature_eval.search.last_stage.finish", lambda *_: exit())
        fit(ckpt="start", dataset={"cache": False})
    counts, embed = [], Encoder.infer
    monkeypatch.setattr(EncoderFeatures, "seconds_per_image", lambda _: 0.001)
    monkeypatch.setattr(Encoder, "infer", lambda *x: counts.append(len(x[1])) or embed(*x))
    assert "adapted" in [each["name"] for each in fit()["candidates"]]
    assert sum(counts) <= 4 * (90 + 99 + 33)  # once each for start, adapted, own and semi


@pytest.mark.slow
def test_no_pretraining_sees_the_test_images_of_several_labels(monkeypatch):
    briefly(monkeypatch)
    cells = ["a", "b", "a|b", "c", "a|c"] * 8
    files = (save_image(f"{at}.png", image) for at, image in enumerate(patterns(range(40))))
    lines = (f"{file},{cell}\n" for file, cell in zip(files, cells, strict=True))
    Path("list.csv").write_text("path,label\n" + "".join(lines))
    Path("classes.txt").write_text("c\nb\na\n")
    settings = {"task": "multilabel", "public": "none", "dataset": {"classes": "classes.txt"}}
    found = fit_classifier("list.csv", out="fit", **settings)
    ours, its = (Path(out, "splits.json").read_text() for out in ("fit", "fit/own"))
    assert ours == its and found["n_test"] > 0 == found["n_test_pretrained"]


def out_of_reach():
    raise UserError("the hub is out of reach.")


@pytest.mark.slow
def test_numbers_are_fitted_from_arrays_that_no_public_encoder_takes(run, monkeypatch):
    briefly(monkeypatch)
    monkeypatch.setattr("feature_eval.search.opening.DEFAULT_PUBLIC", str(run))
    images = patterns(range(60), bands=5)
    data = images[:40], np.arange(40) % 3 * 100 + 0.5
    found = fit_classifier(data, images[40:], out="fit", task="regression")
    assert [each["name"] for each in found["candidates"]] == ["own"] and found["r2"] > 0.5
    assert len(json.loads(Path("fit/own/splits.json").read_text())["test"]) == found["n_test"]
    assert found["n_test_pretrained"] == 0


def test_what_cannot_be_fitted_is_refused_before_any_training(capsys):
    write_classes("data/train", 1), write_classes("data/test", 2, seed=1)
    words = ("--out", "fit", "public=none")
    assert "no class has two" in refusal(capsys, FIT, "--data", "data", *words)
    assert "Give them as --data" in refusal(capsys, FIT, *words)
    assert "no weights at" in refusal(capsys, FIT, "--data", "data", "--ckpt", "typo", *words)
    assert not Path("fit").exists()


def test_candidates_share_the_weight_only_where_they_cannot_be_told_apart():
    assert weights_for([0.4, 0.4, 0.55], 600) == pytest.approx([0.5, 0.5, 0])
    better, worse = weights_for([0.4, 0.55], 10)
    assert better > worse > 0.1


@pytest.mark.slow
def test_a_finished_fit_does_not_pass_for_one_on_other_data(fitted, shapes):
    shutil.copytree(fitted, "fit"), shutil.copytree(shapes, "data")
    assert fit_classifier("data", out="fit", resume=True) == results(fitted)
    Path("data/test/bars/000.png").unlink()
    for data, what in (("data", "test images"), (write_classes("other", 8, 5), "training images")):
        with pytest.raises(UserError, match=f"{what}.* have changed"):
            fit_classifier(data, out="fit", resume=True)


@pytest.mark.slow
def test_an_encoder_is_not_judged_on_labels_that_it_was_trained_on(run):
    noise = np.random.default_rng(0).integers(0, 256, (130, 16, 16, 3), np.uint8)
    labels, quick = np.arange(130) % 2, {"precision": "fp32", "dataset": {"valid_size": 0}}
    parts = {"train": (noise[:70], labels[:70]), "test": (noise[100:], labels[100:])}
    fine_tune(run, parts, out="tuned", max_steps=60, augmented=False, **quick)
    found = fit_classifier(
        parts | {"train": (noise[:100], labels[:100])}, ckpt="tuned", out="a", max_minutes=0.01
    )
    assert found["candidates"][0]["validation"] < 72
    assert "chance" in found["caveats"][0] and "chance" in Path("a/report.html").read_text()
    with pytest.raises(UserError, match="too few are left to judge"):
        fit_classifier(parts, ckpt="tuned", out="b")


def test_tiles_can_be_turned_and_pictures_with_a_sky_cannot():
    tiles = patterns(range(400))
    skies = tiles // 2 + np.linspace(40, 0, 16, dtype=np.uint8)[:, None, None]
    found = [lacks_orientation(open_source(each), np.arange(400)) for each in (tiles, skies)]
    assert found == [True, False]
