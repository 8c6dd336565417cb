"""What `fit` does with a public encoder: its baseline, its budget, tuning and rounds."""

import json
import shutil
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support import (
    call,
    metrics,
    patterns,
    refusal,
    results,
    rows_in,
    save_image,
    stop_after,
    write_classes,
)

import simclr
from feature_eval import distill_classifier, fit_classifier, linear_probe, load_classifier
from feature_eval.core.eval_data import EvalData
from feature_eval.core.tasks.kinds import Classification
from feature_eval.search import candidates, tuning
from feature_eval.search.search import Search
from feature_eval.search.trial import Ensemble, FitEncoder
from simclr.engine.step import Step
from simclr.export import export_encoder
from simclr.io.errors import StoppedError, UserError
from simclr.models.encoder import Encoder

pytestmark = pytest.mark.slow
EXACT = {"precision": "fp32", "views": "photos"}


def split(train, test, seed=0):
    images, labels = patterns(range(train + test), seed, side=32), np.arange(train + test) % 3
    return {"train": (images[:train], labels[:train]), "test": (images[train:], labels[train:])}


def names_in(found):
    return {each["name"].partition(",")[0] for each in found["candidates"]}


@pytest.fixture
def clock(monkeypatch, own_cache):
    """Time passes only with work: a tenth of a second for an image of 32 px, 2.5 times to train."""
    now, embed, through = [0.0], Encoder.infer, Step.call

    def costing(work, factor):
        def timed(*arguments):
            images = next(x for x in arguments if isinstance(x, torch.Tensor))
            now[0] += factor * 0.1 * images[:, 0].numel() / 32**2
            return work(*arguments)

        return timed

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(Encoder, "infer", costing(embed, 1))
    monkeypatch.setattr(Step, "call", costing(through, 2.5))
    return now


@pytest.fixture
def tuning_wins(monkeypatch):
    """The fold models always enter the ensemble, and the classifier keeps the tuned encoder."""
    mixing = Search.ensemble_with

    def favouring(self, trials):
        tuned = [each for each in (*self.trials, *trials) if each.encoder.fold_models]
        return Ensemble.of(tuned, self.data, self.folds) if tuned else mixing(self, trials)

    monkeypatch.setattr(Search, "ensemble_with", favouring)


@pytest.mark.parametrize(
    ("minutes", "labels", "tried"),
    [(1, 150, set()), (2, 2400, {"resized"}), (10, 60, {"resized", "whole", "tuned"})],
)
def test_it_keeps_its_budget_and_tries_more_in_a_longer_one(
    public, clock, tuning_wins, minutes, labels, tried
):
    more = patterns(range(900), seed=9, side=32)
    chosen = {"candidates": list(tried)} if "whole" in tried else {}
    data = split(labels, 3000)
    found = fit_classifier(
        data, more, ckpt=public, out="fit", max_minutes=minutes, **EXACT | chosen
    )
    assert 0.8 * 60 * minutes < clock[0] < 1.05 * 60 * minutes
    assert names_in(found) == {str(public), *tried} and found["n_train"] > min(labels - 1, 1500)
    start = found["baselines"]["start"]
    assert start["input_shape"] == [32, 32, 3] and 100 <= start["n_test"] <= found["n_test"]
    assert any("labelled test images" in each for each in found["caveats"]) == (
        found["n_test"] < 3000
    )
    if start["n_train"] < labels:
        assert "which had fewer labels" in Path("fit/report.html").read_text()


def test_it_falls_back_on_the_start_as_its_makers_intend_it(public, monkeypatch):
    def blind(search, seconds, folder):
        weights = search.start.weights
        broken = type(weights)(**vars(weights) | {"backbone": dict(weights.backbone)})
        key = "embeddings.patch_embeddings.projection.weight"
        broken.backbone[key] = 1e-30 * weights.backbone[key]
        return FitEncoder("blind", broken, search.job)

    monkeypatch.setattr(
        "feature_eval.search.candidates.CANDIDATES", [candidates.Candidate("x", blind, 1, None)]
    )
    data = split(300, 90)
    found = fit_classifier(data, ckpt=public, out="fit", **EXACT)
    assert names_in(found) == {str(public), "blind"} and found["ckpt"] == str(public)
    probe = linear_probe(public, data, out="probe", solver="lda", baselines=False)
    assert found["baselines"]["start"]["top1"] == pytest.approx(probe["top1"], abs=5)
    (member,) = load_classifier("fit").weights.members()
    published = simclr.load_encoder(public).preprocessing
    assert member.preprocessing == replace(published, squash_above=1.55)  # for long images


def test_a_flawless_score_on_few_labels_does_not_drop_the_start():
    targets = np.arange(20) % 2
    data = EvalData(Classification(["a", "b"]), targets, np.arange(20), targets[:0], targets[:0])
    folds, trials = data.folds(0), []
    for loss, encoder in ((0.12, "start"), (0.07, "lucky"), (0.6, "poor")):
        margin = -np.log(np.expm1(loss))
        outputs = margin * torch.eye(2)[targets[folds.held_out]]
        trials.append(Mock(loss=loss, outputs=outputs, encoder=encoder))
    assert Ensemble.of(trials, data, folds).encoders == ["lucky", "start"]


def test_noise_labels_give_chance_in_validation_and_in_test(public, clock, monkeypatch):
    monkeypatch.setattr(tuning, "_MAX_EPOCHS", 60)
    generator = np.random.default_rng(0)
    blobs = generator.integers(0, 256, (420, 2, 2, 3), np.uint8)
    images, labels = blobs.repeat(16, axis=1).repeat(16, axis=2), np.arange(420) % 2
    data = {"train": (images[:120], labels[:120]), "test": (images[120:], labels[120:])}
    found = fit_classifier(
        data, ckpt=public, out="fit", max_minutes=100, candidates="tuned", **EXACT
    )
    learnt = list(metrics("fit/tuned/stand-in-1", "train_top1").values())[-10:]
    assert np.mean(learnt) > 68, "a fold model that judged its own half would now flatter"
    assert "tuned" in names_in(found) and all(x["validation"] < 64 for x in found["candidates"])
    assert abs(found["top1"] - 50) < 10 and "chance" in found["caveats"][0]


@pytest.mark.parametrize("stage", ["stand-in-1", "stand-in-2", "all-labels", "self-trained", "end"])
def test_it_goes_on_after_a_stop_in_each_stage(public, tuning_wins, monkeypatch, stage):
    monkeypatch.setattr(tuning, "_EXTRA_STEPS", 300)
    train, stopped = tuning.train_adapters, []

    def stopping(*arguments):
        if arguments[-1].name == stage and not stopped:
            stopped.append(stop_after(monkeypatch, 2))
        return train(*arguments)

    def fit():
        more, settings = (
            patterns(range(40), seed=9, side=32),
            EXACT | {"candidates": "resized,tuned"},
        )
        return fit_classifier(split(30, 12), more, ckpt=public, out="fit", resume=True, **settings)

    monkeypatch.setattr(tuning, "train_adapters", stopping)
    with monkeypatch.context() as patch, pytest.raises((StoppedError, SystemExit)):
        patch.setattr("feature_eval.core.output.save_result", lambda *_: exit())
        fit()
    finished = {path: path.stat().st_mtime_ns for path in Path("fit/tuned").glob("*/encoder.pt")}
    assert fit()["ckpt"] == "tuned" and all(
        x.stat().st_mtime_ns == at for x, at in finished.items()
    )
    assert len(finished) == 4 or stage != "end"
    for folder in Path("fit/tuned").iterdir():
        steps = [json.loads(x)["step"] for x in (folder / "metrics.jsonl").read_text().splitlines()]
        assert steps == sorted(set(steps)) and steps[0] == 1


def test_the_journal_and_an_adapter_checkpoint_keep_their_stored_names(public, tuning_wins):
    more, settings = patterns(range(40), seed=9, side=32), EXACT | {"candidates": "resized,tuned"}
    fit_classifier(split(30, 12), more, ckpt=public, out="fit", **settings)
    stored = Path(__file__).parents[1] / "project/format-1/tuned-fit/fit.json"
    ours, theirs = (json.loads(x.read_text())["decided"] for x in (Path("fit/fit.json"), stored))
    # Timing decides which of the two frozen encoders is the faster.
    fastest = ours["spreading tried for"]
    assert ours.keys() == {
        key.replace("spread for resized", f"spread for {fastest}") for key in theirs
    }
    assert ours["tuning"].keys() == theirs["tuning"].keys()
    assert ours["members"]["tuned"] == theirs["members"]["tuned"]

    engine = torch.load("fit/tuned/all-labels/checkpoints/last.pt")["training"]["engine"]
    assert {key.partition(".")[0] for key in engine["model"]} == {"adapters", "centre", "head"}
    shapes = [x["exp_avg"].shape for _, x in sorted(engine["optimizer"]["state"].items())]
    assert shapes[-2:] == [engine["model"][f"head.{name}"].shape for name in ("weight", "bias")]

    settings = EXACT | {"candidates": "whole"}
    fit_classifier(split(30, 12), more, ckpt=public, out="frozen", **settings)
    ours = json.loads(Path("frozen/fit.json").read_text())["decided"]
    assert "whole at" in ours
    assert {"spread", "last spread"} <= {key.partition(" for ")[0] for key in ours}


def test_a_made_test_split_is_learnt_after_scoring_and_scores_nothing_later(public):
    data = write_classes("data", 20)
    found = fit_classifier(data, ckpt=public, out="fit", candidates="resized", **EXACT)
    assert (found["n_train"], found["n_test"], found["n_refitted"]) == (48, 12, 12)
    assert "fitted again with the 12 test labels" in Path("fit/report.html").read_text()
    classifier = load_classifier("fit")
    assert len(classifier.head.history.fitted_on) == 60 / 48 * len(
        classifier.scored_head.history.fitted_on
    )
    assert not torch.equal(classifier.head.weight, classifier.scored_head.weight)
    with pytest.raises(UserError, match="a score would mean nothing"):
        linear_probe("fit", out="again", score_only=True)


def test_a_next_round_reuses_the_encoders_the_images_and_the_test_split(
    public, clock, tuning_wins, capsys
):
    write_classes("first", 15), write_classes("pool", 60, seed=4)
    words = ("--unlabeled", "pool", "--ckpt", public, "precision=fp32", "max_minutes=10")
    assert call("feature_eval.fit", "--data", "first", "--out", "one", *words) == 0
    spent = clock[0]
    words = ("--ckpt", "one", "--data", "pool", "--out", "more.csv", "count=20")
    assert call("feature_eval.pick", *words, "dataset.labels=none") == 0
    assert "fit --data" in capsys.readouterr().out
    picked = rows_in("more.csv")
    assert [row["split"] for row in picked] == ["train"] * 16 + ["test"] * 4
    lines = (f"{x['path']},{Path(x['path']).parent.name},{x['split']}\n" for x in picked)
    Path("more.csv").write_text("path,label,split\n" + "".join(lines))

    clock[0] = 0
    assert (
        call("feature_eval.fit", "--data", "more.csv", "first", "--ckpt", "one", "--out", "two")
        == 0
    )
    assert clock[0] < spent / 5 and not Path("two/tuned").exists()
    one, two = (json.loads(Path(x, "fit.json").read_text())["decided"] for x in ("one", "two"))
    assert set(one["test images"]) < set(two["test images"])
    assert (results("two")["n_train"], results("two")["n_test"]) == (36 + 16, 9 + 4)
    assert results("two")["ckpt"] == "tuned" and "start" in results("two")["baselines"]
    assert two["request"]["dataset.unlabeled"] == str(Path("pool").resolve())


def test_a_file_in_two_lists_counts_once_with_its_later_label(run):
    files = [save_image(f"{at}.png", image) for at, image in enumerate(patterns(range(30)))]
    first = [f"{file};{'ab'[at % 2] * (at < 20)};train" for at, file in enumerate(files)]
    Path("a.csv").write_text("\n".join(["path;label;split", *first]))
    second = [f"{file.resolve()},{'ab'[at % 2]},test" for at, file in enumerate(files[20:])]
    Path("b.csv").write_text("\n".join(["Path,Label,Split", "0.png,c,test", *second]))
    found = fit_classifier(["a.csv", "b.csv"], ckpt=run, out="fit", candidates="none")
    assert (found["classes"], found["n_train"], found["n_test"]) == (["a", "b", "c"], 20, 10)


def test_a_first_round_with_one_class_gets_a_next_step(capsys):
    write_classes("data", 10, classes=["good"])
    lines = (f"{path},good\n" for path in Path("data").rglob("*.png"))
    Path("list.csv").write_text("path,label\n" + "".join(lines))
    words = ("feature_eval.fit", "--data", "list.csv", "public=none")
    assert "of one class, good" in (said := refusal(capsys, *words)) and "feature_eval.pick" in said
    assert "candidates has typo" in refusal(capsys, *words, "candidates=typo")


def test_weights_that_two_encoders_share_are_stored_once(public):
    shutil.copytree(public, "twin")
    sizes = []
    for name, ckpt in {"one": public, "two": f"{public}+twin"}.items():
        linear_probe(ckpt, split(30, 9), out=name, baselines=False, weight_decays=1)
        tensors = torch.load(f"{name}/model.pt")["backbone"].values()
        sizes.append(len({x.untyped_storage().data_ptr() for x in tensors if x.ndim > 1}))
    assert sizes[0] == sizes[1]


def test_tuning_and_distilling_run_in_bf16(public, clock, tuning_wins):
    settings = {"precision": "bf16", "views": "satellite"}
    fit_classifier(split(12, 6), ckpt=public, out="fit", candidates="tuned", **settings)
    found = distill_classifier("fit", split(12, 6), student=str(public), max_steps=2, **settings)
    assert found["teacher"]["top1"] == results("fit")["top1"]
    assert load_classifier("fit").probabilities(patterns([0], side=32)).isfinite().all()


def test_a_fit_of_several_labels_gives_the_same_in_onnx(public):
    runtime, kinds = pytest.importorskip("onnxruntime"), np.arange(60) % 3
    data = patterns(kinds, side=32), np.c_[kinds > 0, kinds < 2].astype(int)
    fit_classifier(data, ckpt=public, out="fit", task="multilabel", candidates="resized", **EXACT)
    export_encoder("fit", "onnx", "fit.onnx")
    new, classifier = patterns(range(5), seed=3, side=45), load_classifier("fit")
    images = {"images": new.transpose(0, 3, 1, 2) / np.float32(255)}
    _, scores, novelty = runtime.InferenceSession("fit.onnx").run(None, images)
    assert scores == pytest.approx(classifier.probabilities(new).numpy(), abs=0.02)
    assert novelty == pytest.approx([row["novelty"] for row in classifier.predict(new)], abs=0.02)


def test_spare_time_goes_to_simclr_once(public, clock, monkeypatch):
    given = []

    def pretraining(inputs, settings, recipe, views, seconds, folder, world):
        given.append(folder.name)
        clock[0] += seconds
        return inputs.encoders[0].weights

    monkeypatch.setattr("feature_eval.search.candidates.pretrain_for", pretraining)
    monkeypatch.setattr(tuning, "_plan", lambda *_: None)
    more = patterns(range(500), seed=9, side=32)
    found = fit_classifier(split(30, 30), more, ckpt=public, out="fit", max_minutes=10, **EXACT)
    assert given == ["adapted", "own"] and {*given} < names_in(found)
    assert 0.85 * 600 < clock[0] < 1.05 * 600


@pytest.mark.parametrize("target", [{}, {"target_class": "2", "target_recall": 0.5}])
def test_judging_many_labels_leaves_time_to_train_and_to_score(public, clock, tuning_wins, target):
    data, common = split(1800, 400), (np.arange(1800) % 3 < 2) | (np.arange(1800) < 90)
    data["train"] = tuple(each[common] for each in data["train"])
    found = fit_classifier(data, ckpt=public, out="fit", max_minutes=9, **EXACT | target)
    decided = json.loads(Path("fit/fit.json").read_text())["decided"]
    assert found["n_test"] > 350 and decided.get("seconds for all-labels", 30) >= 30
    assert (found["selected_on"] == "cross-validation") == bool(target)
    assert "tuned" in names_in(found) and clock[0] < 1.05 * 9 * 60
