"""Files that a release stored must open in every later one. Never write format-1 again."""

import csv
import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import call, metrics, results, saved, weights_of

import simclr
from feature_eval import (
    distill_classifier,
    extract_features,
    fine_tune,
    fit_classifier,
    linear_probe,
)
from simclr import features
from simclr.io.fingerprints import fingerprint
from simclr.models import weights
from simclr.models.architecture import Architecture

STORED = Path(__file__).with_name("format-1")


def test_a_model_gives_the_features_that_were_stored():
    content = saved(STORED / "test.pt")
    found = simclr.load_encoder(STORED / "probe").embed(np.load(STORED / "data.npz")["test_images"])
    torch.testing.assert_close(found, content["features"], atol=1e-4, rtol=1e-4)


def test_a_head_gives_the_score_that_was_stored():
    found = linear_probe(test_features=STORED / "test.pt", head=STORED / "probe", score_only=True)
    assert found["loss"] == pytest.approx(results(STORED / "probe")["loss"], abs=1e-5)


def test_a_stopped_run_goes_on_to_the_weights_that_were_stored():
    shutil.copytree(STORED / "run", "run")
    run = simclr.pretrain(data=STORED / "data.npz", out="run", resume=True, device="cpu")
    assert list(metrics(run, "train_loss")) == [1, 4]
    found, expected = saved(run / "encoder.pt"), saved(STORED / "probe/model.pt")
    torch.testing.assert_close(found["backbone"], expected["backbone"], atol=1e-3, rtol=1e-3)


def test_a_stopped_muon_run_goes_on_to_the_weights_that_were_stored():
    shutil.copytree(STORED / "muon", "run")
    run = simclr.pretrain(data=STORED / "data.npz", out="run", resume=True, device="cpu")
    assert list(metrics(run, "train_loss")) == [1, 2, 3, 4]
    assert_same_end(run / "encoder.pt", STORED / "muon-end.pt")


def test_a_run_with_extra_layers_and_root_features_resumes_and_embeds_as_stored():
    shutil.copytree(STORED / "deep", "run")
    run = simclr.pretrain(data=STORED / "data.npz", out="run", resume=True, device="cpu")
    assert_same_end(run / "encoder.pt", STORED / "deep-end.pt")
    images = np.load(STORED / "data.npz")["test_images"]
    found = simclr.load_encoder(STORED / "deep-end.pt").embed(images)
    torch.testing.assert_close(found, saved(STORED / "deep-features.pt"), atol=1e-4, rtol=1e-4)


def test_a_stopped_student_goes_on_to_the_weights_that_were_stored():
    shutil.copytree(STORED / "stopped-student", "run")
    shutil.copytree(STORED / "probe", "probe")
    distill_classifier("probe", STORED / "data.npz", out="run", resume=True, device="cpu")
    assert list(metrics("run", "train_loss")) == [1, 2, 3, 4]
    assert_same_end("run/model.pt", STORED / "student/model.pt")


def test_a_stopped_fine_tune_goes_on_to_the_weights_that_were_stored():
    shutil.copytree(STORED / "finetune", "run")
    fine_tune(STORED / "probe", STORED / "data.npz", out="run", resume=True, device="cpu")
    assert list(metrics("run", "train_loss")) == [1, 2, 3, 4]
    assert_same_end("run/model.pt", STORED / "finetune-end.pt")


def test_a_new_cache_or_a_new_field_changes_no_stored_fingerprint(monkeypatch):
    field = [("depth", int, dataclasses.field(default=1))]
    grown = dataclasses.make_dataclass("Architecture", field, bases=(Architecture,), frozen=True)
    monkeypatch.setattr(weights, "Architecture", grown)
    monkeypatch.setattr(features, "_VERSION", 99)
    shutil.copytree(STORED / "finetune", "run")
    data = STORED / "data.npz"
    assert fine_tune(STORED / "probe", data, out="run", resume=True, device="cpu")["n_test"] == 3
    found = extract_features(STORED / "probe", data, out="features")["test"]
    assert found["encoder"] == saved(STORED / "test.pt")["encoder"]
    assert fingerprint(grown("resnet18", depth=2)) != fingerprint(grown("resnet18"))


@pytest.mark.parametrize(
    "name", ["fit", "joined", "multilabel", "groups", "student", "threshold", "tuned-fit"]
)
def test_a_classifier_gives_the_predictions_that_were_stored(name):
    data = (
        [STORED / "tiles/tiles.csv", "level=group"] if name == "groups" else [STORED / "data.npz"]
    )
    words = ("--ckpt", STORED / name, "--out", "p.csv", "--data", *data, "all_scores=true")
    assert call("feature_eval.predict", *words) == 0
    found, expected = (
        list(csv.DictReader(path.read_text().splitlines()))
        for path in (Path("p.csv"), STORED / name / "predictions.csv")
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert list(ours)[: len(theirs)] == list(theirs)
        assert "novelty" in theirs or (ours["status"], ours["novelty"]) == ("ok", "")
        for key, cell in theirs.items():
            is_number = key.startswith(("score_", "confidence", "novelty"))
            assert abs(float(ours[key]) - float(cell)) < 1e-3 if is_number else ours[key] == cell


def test_a_tile_folder_is_drawn_as_maps():
    words = ("--data", STORED / "tiles/tiles.csv", "--out", "p.csv", "maps=maps")
    assert call("feature_eval.predict", "--ckpt", STORED / "groups", *words) == 0
    assert len(list(Path("maps").glob("*.png"))) == 6


@pytest.mark.slow
def test_a_stopped_fit_goes_on_with_the_encoder_that_it_had_trained():
    shutil.copytree(STORED / "stopped-fit", "fit")
    arrays = np.load(STORED / "data.npz")
    data = {
        name: (arrays[f"{name}_images"], arrays[f"{name}_labels"]) for name in ("train", "test")
    }
    found = fit_classifier(data, out="fit", resume=True)
    expected = json.loads((STORED / "stopped-fit-end.json").read_text())
    assert all(found[key] == expected[key] for key in ("ckpt", "classes", "n_train", "n_test"))
    ours, theirs = (weights_of(x) for x in ("fit/model.pt", STORED / "stopped-fit/own/encoder.pt"))
    assert all(torch.equal(x, theirs[key.removeprefix("parts.0.")]) for key, x in ours.items())


def test_a_finished_fit_gives_its_results():
    shutil.copytree(STORED / "fit", "fit")
    assert fit_classifier(None, out="fit", resume=True) == results(STORED / "fit")


@pytest.mark.slow
def test_a_stored_fit_starts_a_next_round_and_teaches_a_student(run):
    data = STORED / "data.npz"
    assert fit_classifier(data, ckpt=STORED / "fit", out="next")["n_test"] == 3
    found = distill_classifier(STORED / "fit", data, student=str(run), out="student", max_steps=2)
    assert found["teacher"]["top1"] == results(STORED / "fit")["top1"]


@pytest.mark.slow
def test_a_fit_with_tuned_adapters_starts_a_next_round():
    found = fit_classifier(STORED / "data.npz", ckpt=STORED / "tuned-fit", out="next")
    assert "tuned" in {each["name"] for each in found["candidates"]} and found["n_test"] == 3


def assert_same_end(found, expected):
    """Adam makes a step of full size from rounding alone, so a few weights may differ."""
    found, expected = (weights_of(path) for path in (found, expected))
    close = [torch.isclose(found[key], expected[key], 1e-3, 1e-4).ravel() for key in expected]
    assert found.keys() == expected.keys() and torch.cat(close).float().mean() > 0.99
