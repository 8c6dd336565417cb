"""What `fit` does with a public encoder: its baseline, its budget, its teaching and its rounds."""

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
    assert_same_weights,
    briefly,
    call,
    metrics,
    patterns,
    refusal,
    results,
    rows_in,
    save_image,
    stop_after,
    weights_of,
    write_classes,
)

import simclr
from feature_eval import distill_classifier, fit_classifier, linear_probe, load_classifier
from feature_eval.core.eval_data import EvalData
from feature_eval.core.tasks.kinds import Classification
from feature_eval.search import candidates, ensemble, search, teaching, tuning
from feature_eval.search.trial import FitEncoder
from feature_eval.train.supervised import Supervised
from simclr.data import workers
from simclr.engine.step import Step
from simclr.export import export_encoder
from simclr.io.errors import StoppedError, UserError
from simclr.models import read_weights, squashed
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


def favour(monkeypatch, *keys):
    """Once there are ensembles of these encoders alone, the best of those is chosen."""
    choose = ensemble.smallest_of_the_best

    def favouring(ensembles):
        theirs = [x for x in ensembles if all(each.key in keys for each in x.encoders)]
        return choose(theirs or ensembles)

    for module in (search, tuning):
        monkeypatch.setattr(module, "smallest_of_the_best", favouring)


@pytest.fixture
def tuning_wins(monkeypatch):
    favour(monkeypatch, "tuned")


def blinded(weights):
    """These weights, but with the same features for every image."""
    key = "embeddings.patch_embeddings.projection.weight"
    return replace(weights, backbone=weights.backbone | {key: 1e-30 * weights.backbone[key]})


@pytest.mark.parametrize(
    ("minutes", "labels", "tried"),
    [(1, 150, {"resized"}), (2, 2400, {"resized"}), (10, 60, {"resized", "whole", "tuned"})],
)
def test_it_keeps_its_budget_and_tries_more_in_a_longer_one(
    public, clock, tuning_wins, minutes, labels, tried
):
    more = patterns(range(900), seed=9, side=32)
    chosen = {"candidates": list(tried)} if "whole" in tried else {}
    data = split(labels, 100 * minutes)
    found = fit_classifier(
        data, more, ckpt=public, out="fit", max_minutes=minutes, **EXACT | chosen
    )
    assert clock[0] < 1.05 * 60 * minutes and found["n_test"] == 100 * minutes
    assert names_in(found) == {str(public), *tried} and found["n_train"] > min(labels - 1, 1500)
    start = found["baselines"]["start"]
    assert start["input_shape"] == [32, 32, 3] and 100 <= start["n_test"] <= found["n_test"]
    if start["n_train"] < labels:
        assert "which had fewer labels" in Path("fit/report.html").read_text()


def test_every_test_image_is_scored_and_an_overrun_is_announced_first(public, clock, capsys):
    found = fit_classifier(split(30, 1500), ckpt=public, out="fit", max_minutes=1, **EXACT)
    said = capsys.readouterr().err
    assert found["n_test"] == 1500 and said.count("may run past its budget") == 1
    assert said.index("1,500 test images takes about 2.5 minutes") < said.index("testing, embed")


def test_a_slow_decoder_is_measured_and_keeps_the_budget(public, clock, monkeypatch):
    decode = workers.decode

    def slowly(raw, spec):
        clock[0] += 0.4 * bool(spec.resize)  # as with large files, which are decoded at each use
        return decode(raw, spec)

    monkeypatch.setattr(workers, "decode", slowly)
    write_classes("data/train", 20), write_classes("data/test", 20, seed=1)
    settings = EXACT | {"dataset": {"num_workers": 0}, "candidates": "resized", "max_minutes": 6}
    pool = write_classes("pool", 400, seed=2)
    found = fit_classifier("data", pool, ckpt=public, out="fit", **settings)
    assert 0.6 * 360 < clock[0] < 1.05 * 360
    assert found["images_per_second"] < 1 / 0.4 > found["baselines"]["start"]["images_per_second"]


@pytest.mark.parametrize("poor", ["first", "second", "neither"])
def test_a_second_public_encoder_is_kept_only_if_it_earns_its_place(public, monkeypatch, poor):
    good = read_weights(public)
    large = replace(good, backbone={key: x.clone() for key, x in good.backbone.items()})
    hub = {
        "hf:facebook/dinov2-small": blinded(good) if poor == "first" else good,
        "hf:google/siglip-base-patch16-224": blinded(large) if poor == "second" else large,
    }
    monkeypatch.setattr("simclr.models.loading.read_hub", lambda x: replace(hub[x], origin=x))
    found = fit_classifier(split(150, 30), out="fit", candidates="siglip", **EXACT)
    best = list(hub)[poor == "first"]
    assert names_in(found) == {*hub} and found["ckpt"] == best
    assert best in found["baselines"]["start"]["name"]
    assert found["megabytes"] == Path("fit/model.pt").stat().st_size / 1e6
    assert f"is right on {found['top1']:.1f}% of the test" in Path("fit/report.html").read_text()


def test_a_network_of_its_own_wins_on_merit_and_is_judged_before_it_sees_a_label(
    public, monkeypatch
):
    briefly(monkeypatch, max_steps=30)
    monkeypatch.setattr(ensemble, "_SAME_SIZE", 1)  # unlike a real one, this public encoder is tiny
    more, settings = patterns(range(500), seed=9, side=32), EXACT | {"labels_per_class": 15}
    found = fit_classifier(split(90, 60), more, ckpt=public, out="fit", **settings)
    assert found["ckpt"] == "semi" and found["top1"] > found["baselines"]["start"]["top1"]
    own, semi = (read_weights(f"fit/{name}") for name in ("own", "semi"))
    assert (len(own.history.fitted_on), len(np.unique(semi.history.fitted_on))) == (0, 2 * 45)
    assert metrics("fit/own", "teacher_similarity") and metrics("fit/semi", "label_top1")
    rows = {each["name"]: each["validation"] for each in found["candidates"]}
    assert all(rows[x.replace("semi", "own")] == rows[x] for x in rows if x.startswith("semi"))
    assert torch.load("fit/semi/teacher.pt")["logits"].shape == (590, 3)

    again = fit_classifier(split(90, 60), more, ckpt="fit", out="next", labels_per_class=20)
    assert "semi" in names_in(again) and not Path("next/semi").exists()
    settings |= {"candidates": "semi", "ckpt": "fit", "out": "anew"}
    assert fit_classifier(split(90, 60), more, **settings)["ckpt"] == "semi"
    assert Path("anew/semi/encoder.pt").exists()


@pytest.mark.parametrize("stage", ["own", "semi"])
def test_the_taught_run_goes_on_after_a_stop(public, monkeypatch, stage):
    briefly(monkeypatch), favour(monkeypatch, "own", "semi")
    pretrain, stopped = teaching.pretrain_for, []

    def stopping(*arguments, **known):
        if arguments[-2].name == stage and not stopped:
            stopped.append(stop_after(monkeypatch, 2))
        return pretrain(*arguments, **known)

    def fit(out):
        more, settings = patterns(range(40), seed=9, side=32), EXACT | {"candidates": "semi"}
        return fit_classifier(split(30, 12), more, ckpt=public, out=out, resume=True, **settings)

    fit("whole")
    monkeypatch.setattr(teaching, "pretrain_for", stopping)
    with pytest.raises(StoppedError):
        fit("parts")
    fit("parts")
    assert_same_weights("whole/model.pt", "parts/model.pt")


def test_diverging_adapters_are_stopped_at_once_and_left_out(public, clock, monkeypatch):
    monkeypatch.setattr(tuning, "_EXTRA_STEPS", 300)
    loss = Supervised.loss
    monkeypatch.setattr(Supervised, "loss", lambda *x: loss(*x) + (x[2].step > 60) * 5)
    found = fit_classifier(split(60, 30), ckpt=public, out="fit", max_minutes=100, **EXACT)
    assert 60 < max(metrics("fit/tuned/stand-in-1", "train_loss")) < 70
    assert "tuned" not in names_in(found) and not Path("fit/tuned/stand-in-2").exists()
    assert any("the adapters diverged" in each for each in found["caveats"])


def test_it_falls_back_on_the_start_as_its_makers_intend_it(public, monkeypatch):
    def blind(search, seconds, folder):
        return search.evaluate(FitEncoder("blind", blinded(search.start.weights), search.job))

    monkeypatch.setattr(candidates, "CANDIDATES", [candidates.Candidate("resized", blind, None)])
    data = split(300, 90)
    found = fit_classifier(data, ckpt=public, out="fit", **EXACT)
    assert names_in(found) == {str(public), "blind"} and found["ckpt"] == str(public)
    probe = linear_probe(public, data, out="probe", solver="lda", baselines=False)
    assert found["baselines"]["start"]["top1"] == pytest.approx(probe["top1"], abs=5)
    (member,) = load_classifier("fit").weights.members()
    published = simclr.load_encoder(public).preprocessing
    assert member.preprocessing == replace(published, squash_above=1.55, draft_side=64)


@pytest.mark.parametrize(
    ("labels", "errors", "small_errors", "small", "kept"),
    [
        (100, range(10), range(3, 14), (10, 8), "small"),
        (100, range(10), range(3, 33), (10, 8), "large"),
        (100, range(10), range(3, 14), (950, 8), "large"),  # it would save next to nothing
        (100, range(10), range(3, 14), (1000, 4), "small"),  # it is four times as fast
        (100, range(40), range(40, 86), (10, 8), "large"),  # six points, though within the noise
        (20, range(0), range(2), (10, 8), "small"),  # twenty right answers may be luck
        (5000, range(100), range(200), (10, 8), "large"),  # two points, and beyond the noise
    ],
)
def test_the_smallest_model_is_kept_unless_the_labels_show_it_to_be_worse(
    labels, errors, small_errors, small, kept
):
    rows, trials = np.arange(labels), []
    data = EvalData(Classification(["a", "b"]), rows % 2, rows, rows[:0], rows[:0])
    folds = data.cross_validation(0)
    for name, wrong, (size, side) in [("large", errors, (1000, 8)), ("small", small_errors, small)]:
        guesses = (rows % 2 ^ np.isin(rows, wrong))[folds.held_out]
        encoder = Mock(side=side, weights=Mock(backbone={"weight": torch.zeros(size)}), key=name)
        trials.append(Mock(loss=0.5, outputs=2 * torch.eye(2)[guesses], encoder=encoder))
    alone = [x for x in ensemble.ensembles_of(trials, data, folds) if len(x.encoders) == 1]
    assert [x.encoders[0].key for x in alone] == ["large", "small"]
    assert ensemble.smallest_of_the_best(alone).encoders[0].key == kept


def test_the_report_says_what_a_larger_model_would_gain(public, monkeypatch):
    def blind(search, seconds, folder):
        return search.evaluate(FitEncoder("blind", blinded(search.start.weights), search.job))

    monkeypatch.setattr(candidates, "CANDIDATES", [candidates.Candidate("resized", blind, None)])
    favour(monkeypatch, "blind")
    found = fit_classifier(split(300, 30), ckpt=public, out="fit", **EXACT)
    gain = found["larger_model"]["gain"]
    assert found["ckpt"] == "blind" and gain > 10
    assert f"would gain an estimated +{gain:.1f} points" in Path("fit/report.html").read_text()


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


@pytest.mark.parametrize("stage", ["stand-in-1", "stand-in-2", "all-labels", "end"])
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
    assert len(finished) == 3 or stage != "end"
    for folder in Path("fit/tuned").iterdir():
        steps = [json.loads(x)["step"] for x in (folder / "metrics.jsonl").read_text().splitlines()]
        assert steps == sorted(set(steps)) and steps[0] == 1


def test_the_journal_and_an_adapter_checkpoint_keep_their_stored_names(public, tuning_wins):
    more, settings = patterns(range(40), seed=9, side=32), EXACT | {"candidates": "resized,tuned"}
    fit_classifier(split(30, 12), more, ckpt=public, out="fit", **settings)
    stored = Path(__file__).parents[1] / "project/format-1/tuned-fit/fit.json"
    ours, theirs = (json.loads(x.read_text())["decided"] for x in (Path("fit/fit.json"), stored))
    assert {"request", "data", "encoders", "given weights", "test images"} <= ours.keys() & theirs
    assert ours["tuning"].keys() == theirs["tuning"].keys()
    assert ours["members"]["tuned"] == theirs["members"]["tuned"]

    engine = torch.load("fit/tuned/all-labels/checkpoints/last.pt")["training"]["engine"]
    assert {key.partition(".")[0] for key in engine["model"]} == {"adapters", "centre", "head"}
    shapes = [x["exp_avg"].shape for _, x in sorted(engine["optimizer"]["state"].items())]
    assert shapes[-2:] == [engine["model"][f"head.{name}"].shape for name in ("weight", "bias")]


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


def test_a_fit_in_bf16_is_stored_and_predicts_in_bf16_where_that_is_fast(public, monkeypatch):
    data, sizes = split(30, 30), {}
    for precision in ("fp32", "bf16"):
        settings = {"ckpt": public, "candidates": "none", "precision": precision}
        found = fit_classifier(data, out=precision, **settings)
        sizes[precision] = sum(x.nbytes for x in weights_of(f"{precision}/model.pt").values())
    assert sizes["bf16"] < 0.7 * sizes["fp32"]
    np.save("test.npy", data["test"][0])
    losses = {}
    for is_fast in (True, False):
        monkeypatch.setattr("simclr.engine.devices.has_bf16", lambda _, is_fast=is_fast: is_fast)
        words = "--ckpt", "bf16", "--data", "test.npy", "--out", f"{is_fast}.csv"
        assert call("feature_eval.predict", *words) == 0
        scores = load_classifier("bf16").probabilities(data["test"][0])
        written = [float(row["confidence"]) for row in rows_in(f"{is_fast}.csv")]
        assert written == pytest.approx(scores.amax(dim=1).tolist(), abs=1e-5)
        losses[is_fast] = -scores[range(30), data["test"][1]].log().mean().item()
    assert abs(losses[True] - found["loss"]) < 1e-5 < abs(losses[False] - found["loss"])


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


def test_the_taught_run_gets_the_main_share_of_the_time(public, clock, monkeypatch):
    favour(monkeypatch, "own", "semi")
    given = {}

    def pretraining(inputs, settings, recipe, views, seconds, folder, world, **known):
        given[folder.name] = seconds
        clock[0] += seconds
        return squashed(inputs.encoders[0].weights, 8)

    monkeypatch.setattr(teaching, "pretrain_for", pretraining)
    more = patterns(range(3000), seed=9, side=32)
    fit_classifier(split(30, 200), more, ckpt=public, out="fit", max_minutes=10, **EXACT)
    assert list(given) == ["own", "semi"] and sum(given.values()) > 300
    assert 0.85 * 600 < clock[0] < 1.05 * 600


@pytest.mark.parametrize("target", [{}, {"target_class": "2", "target_recall": 0.5}])
def test_judging_many_labels_leaves_time_to_train_and_to_score(public, clock, tuning_wins, target):
    data, common = split(1800, 400), (np.arange(1800) % 3 < 2) | (np.arange(1800) < 90)
    data["train"] = tuple(each[common] for each in data["train"])
    found = fit_classifier(data, ckpt=public, out="fit", max_minutes=9, **EXACT | target)
    decided = json.loads(Path("fit/fit.json").read_text())["decided"]
    assert found["n_test"] == 400 and decided.get("seconds for all-labels", 30) >= 30
    assert (found["selected_on"] == "cross-validation") == bool(target)
    assert "tuned" in names_in(found) and clock[0] < 1.05 * 9 * 60
