import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    CLASSES,
    TINY,
    call,
    finish,
    patterns,
    refusal,
    results,
    save_image,
    saved,
    torchrun,
    write_classes,
)

import simclr
from feature_eval import extract_features, knn_probe, linear_probe
from simclr.models.encoder import Encoder


def table(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def embedded(monkeypatch):
    """The size of each batch that an encoder sees."""
    sizes, forward = [], Encoder.forward
    monkeypatch.setattr(
        Encoder, "forward", lambda self, x: sizes.append(len(x)) or forward(self, x)
    )
    return sizes


@pytest.mark.slow
def test_the_probe_prints_and_writes_its_results(run, capsys):
    shutil.copytree(run, "runs/x")
    assert call("feature_eval.linear", "--ckpt", "runs/x") == 0
    found, out = results("runs/x/eval/linear"), capsys.readouterr().out
    assert (found["n_train"], found["n_test"]) == (90, 33) and "top5" not in found
    assert found["top1"] > 80 > found["baselines"]["pixels"]["top1"]
    assert all(f"{each['top1']:.2f}" in out for each in (found, *found["baselines"].values()))
    assert Path("runs/x/eval/linear/confusion.png").stat().st_size > 1000
    assert call("feature_eval.linear", "--ckpt", "runs/x", "baselines=false") == 0
    assert results("runs/x/eval/linear") == found
    assert list(results("runs/x/eval/linear-2")["baselines"]) == ["majority"]
    assert "already exists" in refusal(
        capsys, "feature_eval.knn", "--ckpt", run, "--out", "runs/x/eval/linear"
    )


def test_a_comparison_shows_the_settings_that_differ(run, capsys):
    content = saved(run / "encoder.pt")
    temperature = content["settings"]["loss.temperature"]
    content["settings"]["loss.temperature"] = 0.77
    torch.save(content, "other.pt")
    found = knn_probe([run, "other.pt"], out="out", baselines=False)
    expected = {"loss.temperature": {str(run): temperature, "other.pt": 0.77}}
    assert found["differing_settings"] == expected
    assert "loss.temperature" in capsys.readouterr().out


@pytest.mark.slow
def test_probing_leaves_the_backbone_unchanged(run, own_cache, monkeypatch):
    encoders, infer = [], Encoder.infer
    monkeypatch.setattr(Encoder, "infer", lambda x, batch: encoders.append(x) or infer(x, batch))
    linear_probe(run, out="out", baselines=False)
    expected = saved(run / "encoder.pt")["backbone"]
    for found in (encoders[0].backbone.state_dict(), saved("out/model.pt")["backbone"]):
        torch.testing.assert_close(dict(found), expected, atol=0, rtol=0)


@pytest.mark.slow
def test_features_are_cached_by_weights_data_and_preprocessing(run, shapes, own_cache, embedded):
    def images_embedded(ckpt, data, **settings):
        embedded.clear()
        knn_probe(ckpt, data, out=f"out{len(list(Path().iterdir()))}", **settings)
        return sum(embedded)

    shutil.copytree(shapes, "moved")
    assert images_embedded(run, shapes) == 2 * 123
    assert images_embedded(run, "moved") == 0
    assert images_embedded(run, shapes, dataset={"mean": 0.1}) == 2 * 123
    assert images_embedded(simclr.pretrain(TINY, data=shapes, max_steps=1), shapes) == 123
    save_image("moved/test/bars/000.png", patterns([0], seed=99)[0])
    assert images_embedded(run, "moved") == 2


@pytest.mark.slow
@pytest.mark.parametrize("form", ["pt", "npy"])
def test_extracted_files_give_the_same_probe(form, run, shapes):
    contents = extract_features(run, out="features", format=form)
    test = contents["test"]
    expected = simclr.load_encoder(run).embed([shapes / path for path in test["paths"]])
    torch.testing.assert_close(test["features"], expected)
    assert [test["classes"][t] for t in test["targets"]] == [
        path.split("/")[1] for path in test["paths"]
    ]
    if form == "npy":
        assert [row["path"] for row in table("features/test.csv")] == test["paths"]
    else:
        assert saved("features/test.pt")["paths"] == test["paths"]
    from_files = linear_probe(
        train_features=f"features/train.{form}", test_features=f"features/test.{form}"
    )
    direct = linear_probe(run, out="direct", baselines=False)
    assert all(from_files[key] == direct[key] for key in ("top1", "loss", "selected", "classes"))


def test_a_source_without_splits_is_extracted_whole(run, shapes):
    for folder, targets in {"test": [0, 1, 2], "test/bars": [-1]}.items():
        extract_features(run, shapes / folder, out=folder)
        content = saved(f"{folder}/all.pt")
        assert content["targets"].unique().tolist() == targets and len(
            content["paths"]
        ) == 11 * len(targets)


def test_evaluation_keeps_the_runs_own_test_split(capsys):
    run = simclr.pretrain(TINY, data=write_classes("data", 10), max_steps=1)
    recorded = json.loads((run / "splits.json").read_text())["test"]
    write_classes("data", 20)
    contents = extract_features(run)
    assert contents["test"]["paths"] == recorded and len(contents["train"]["paths"]) == 54
    knn_probe(run, dataset={"split_seed": 4}, baselines=False)
    assert "may have trained on" in capsys.readouterr().err


@pytest.mark.slow
def test_several_encoders_and_sizes_make_one_table(run, capsys):
    best = run / "checkpoints/best.pt"
    assert (
        call(
            "feature_eval.linear",
            "--out",
            "out",
            "--ckpt",
            run,
            best,
            "input_sizes=12,20",
            "baselines=false",
        )
        == 0
    )
    rows = results("out")["comparison"]
    assert [(row["ckpt"], row["input_shape"][0]) for row in rows] == [
        (str(c), s) for c in (run, best) for s in (12, 20)
    ]
    assert rows[0]["loss"] != rows[1]["loss"] and capsys.readouterr().out.count(" px ") == 4


def test_copies_of_training_images_are_counted(run, shapes, capsys):
    shutil.copytree(shapes, "data")
    for number in (1, 2):
        shutil.copy(f"data/train/bars/00{number}.png", f"data/test/bars/copy{number}.png")
    found = knn_probe(run, "data", out="out", baselines=False)
    assert (found["n_test"], found["n_test_copies"]) == (33, 2)
    assert "2 test images: byte for byte" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["linear", "knn", "finetune"])
def test_unlabelled_data_is_told_how_to_give_labels(name, run, shapes, capsys):
    message = refusal(
        capsys,
        f"feature_eval.{name}",
        "--ckpt",
        run,
        "--data",
        shapes / "test/bars",
        "--out",
        "out",
    )
    assert (
        "no labels" in message
        and "subfolder for each class" in message
        and not Path("out").exists()
    )


def test_predict_repeats_the_probe_and_keeps_formulas_as_text(run):
    classes = ["=1+1", "-cmd", "@ü, b"]
    write_classes("data/train", 8, classes=classes)
    write_classes("data/test", 5, seed=3, classes=classes)
    probe = linear_probe(run, "data", out="probe", baselines=False)
    assert (
        call(
            "feature_eval.predict",
            "--ckpt",
            "probe",
            "--data",
            "data/test",
            "--out",
            "p.csv",
            "top_k=2",
            "all_scores=true",
        )
        == 0
    )
    rows = table("p.csv")
    assert len(rows) == 15 and not any(
        cell[0] in "=+-@" for row in rows for cell in (*row, *row.values())
    )
    right = [row["path"].split("/")[0] == row["class"] for row in rows]
    assert 100 * np.mean(right) == pytest.approx(probe["top1"])
    truth = [float(row[f"score_{row['path'][1:].split('/')[0]}"]) for row in rows]
    assert -np.log(truth).mean() == pytest.approx(probe["loss"], abs=1e-3)
    assert all(float(row["confidence"]) >= float(row["confidence_2"]) for row in rows)


def test_predict_needs_a_head_and_a_new_file(run, shapes, capsys):
    arguments = ("feature_eval.predict", "--ckpt", run, "--data", shapes, "--out", "p.csv")
    assert "holds no head" in refusal(capsys, *arguments)
    Path("p.csv").touch()
    assert "already exists" in refusal(capsys, *arguments)


@pytest.mark.slow
def test_regression_from_a_list_to_predicted_values(run, capsys):
    pixels = patterns(range(80))
    values = {
        f"{n:02}.png": round(float(image[..., 0].mean()), 2) for n, image in enumerate(pixels)
    }
    for name, image in zip(values, pixels, strict=True):
        save_image(f"data/{name}", image)
    Path("data/list.csv").write_text(
        "file,target\n" + "".join(f"{k},{v}\n" for k, v in values.items())
    )
    assert "task=regression" in refusal(
        capsys, "feature_eval.linear", "--ckpt", run, "--data", "data/list.csv"
    )
    found = linear_probe(run, "data/list.csv", out="probe", task="regression")
    assert found["r2"] > 0.7 and "top1" not in found and "r2" in found["baselines"]["pixels"]
    assert call("feature_eval.predict", "--ckpt", "probe", "--data", "data", "--out", "p.csv") == 0
    assert (
        np.mean([abs(float(row["value"]) - values[row["path"]]) for row in table("p.csv")])
        < 2 * found["mae"]
    )


@pytest.mark.slow
def test_a_saved_model_is_scored_on_other_data_by_class_name(run):
    linear_probe(run, out="probe", baselines=False)
    shutil.rmtree(write_classes("other", 10, seed=5) / "bars")
    found = linear_probe("probe", "other", score_only=True)
    assert found["n_test"] == 20 and found["top1"] > 75 and found["classes"] == CLASSES


@pytest.mark.slow
def test_thirteen_bands_from_pretraining_to_the_probe():
    labels = np.arange(240) % 3
    np.savez(
        "tiles.npz",
        images=patterns(labels, bands=13).astype(np.uint16).transpose(0, 3, 1, 2) * 40,
        labels=labels,
    )
    assert (
        linear_probe(simclr.pretrain(["satellite", TINY], data="tiles.npz", max_steps=10))["top1"]
        > 70
    )


@pytest.mark.slow
def test_two_ranks_give_one_processs_features_metrics_and_predictions(run, shapes, own_cache):
    big = "dataset.input_shape=128,128,3"  # so that each split takes an odd number of batches
    for name in ("extract", "linear"):
        arguments = ("--ckpt", run, big, "dataset.cache=false", "--out")
        finish(torchrun(2, "-m", f"feature_eval.{name}", *arguments, f"two/{name}"))
        assert call(f"feature_eval.{name}", *arguments, f"one/{name}") == 0
    for split in ("train", "test"):
        one, two = (saved(f"{folder}/extract/{split}.pt") for folder in ("one", "two"))
        assert one["paths"] == two["paths"] and torch.equal(one["features"], two["features"])
    assert results("one/linear") | {"out": ""} == results("two/linear") | {"out": ""}
    arguments = ("--ckpt", "one/linear", "--data", shapes, "all_scores=true", "--out")
    finish(torchrun(2, "-m", "feature_eval.predict", *arguments, "two.csv"))
    assert call("feature_eval.predict", *arguments, "one.csv") == 0
    assert len(table("two.csv")) == 123 and table("two.csv") == table("one.csv")


def test_a_head_is_never_scored_on_its_training_images_unnoticed(run, capsys):
    first = linear_probe(run, write_classes("data", 10), out="probe", baselines=False)
    again = linear_probe(run, "data", out="again", head="probe", score_only=True)
    assert (again["n_test"], again["loss"]) == (6, pytest.approx(first["loss"], abs=1e-5))
    assert linear_probe("probe", score_only=True, dataset={"split_seed": 1})["n_test_copies"] > 0
    assert "byte for byte" in capsys.readouterr().err


def test_regression_keeps_targets_of_minus_one(run):
    found = knn_probe(
        run, (patterns(range(40)), np.arange(40) % 4 - 1), out="out", task="regression"
    )
    assert found["n_train"] + found["n_test"] == 40


@pytest.mark.slow
def test_a_later_encoder_that_saw_the_test_split_is_named(capsys):
    data = write_classes("data", 10)
    runs = [
        simclr.pretrain(TINY, data=data, out=f"seed{n}", max_steps=1, dataset={"split_seed": n})
        for n in (0, 1)
    ]
    knn_probe(runs, baselines=False)
    notes = capsys.readouterr().err
    assert "seed1 did not set" in notes and "seed0 did not set" not in notes


def test_a_run_without_a_test_split_is_probed_on_other_data(shapes):
    run = simclr.pretrain(TINY, data=shapes / "train", max_steps=1, dataset={"test_size": 0})
    assert knn_probe(run, shapes / "test", baselines=False)["n_test"] == 6


def test_rounded_features_are_asked_for_and_never_stand_in_for_exact_ones(run, shapes, own_cache):
    def features(out, **settings):
        return extract_features(run, shapes / "test", out=out, **settings)["all"]["features"]

    rounded, exact = features("rounded", precision="bf16"), features("exact")
    torch.testing.assert_close(exact, simclr.load_encoder(run).embed(shapes / "test"))
    assert 1e-4 < (rounded - exact).norm() / exact.norm() < 0.03
    assert torch.equal(features("again", precision="bf16"), rounded)
