"""Scores that would flatter, and folders that must not be written over."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from scipy.stats import binomtest
from support import (
    CLASSES,
    TINY,
    call,
    patterns,
    refusal,
    results,
    save_image,
    saved,
    write_classes,
)

import simclr
from feature_eval import extract_features, fine_tune, knn_probe, linear_probe
from feature_eval.core.call import Call
from feature_eval.core.eval_data import EvalData
from feature_eval.core.inputs import choose_source, open_encoder, open_inputs
from feature_eval.core.settings import KnnSettings
from feature_eval.core.tasks.kinds import Classification
from simclr.io.errors import UserError

QUICK = {"batch_size": 8, "precision": "fp32", "device": "cpu", "max_steps": 2}
BARE = {"baselines": False, "weight_decays": 0.1}
STORED = Path(__file__).parents[1] / "project/format-1"


def as_arrays(folder):
    paths = sorted(Path(folder).rglob("*.png"))
    labels = [CLASSES.index(path.parent.name) for path in paths]
    return np.stack([Image.open(path) for path in paths]), np.array(labels)


@pytest.fixture(scope="module")
def tuned(run, tmp_path_factory):
    """A fine-tune on 24 of the 30 images in `data` beside it."""
    folder = tmp_path_factory.mktemp("tuned")
    data = write_classes(folder / "data", 10, seed=5)
    fine_tune(run, data, out=folder / "run", dataset={"valid_size": 0}, **QUICK)
    return folder / "run"


def test_eval_data_opens_without_leaks_and_returns_its_warnings(run, tuned, shapes, capsys):
    shutil.copytree(shapes / "train", "data/train")
    shutil.copytree(tuned.parent / "data", "data/test")
    given = Call.of(run, "data", None, {})
    dataset = given.settings(KnnSettings).dataset
    encoders = [open_encoder(given, str(run), dataset)]
    source = choose_source(given, dataset, encoders)
    inputs = open_inputs(encoders, source, Classification.read_labels, torch.device("cpu"))
    history = open_encoder(given, str(tuned), dataset).weights.history
    capsys.readouterr()

    plain = EvalData.open(inputs, Classification, purpose="evaluate")
    strict = EvalData.open(inputs, Classification, purpose="evaluate", exclude=history)
    assert (len(plain.test), plain.warnings) == (30, ())
    assert len(strict.test) == 6 and "leaves out 24 test images" in strict.warnings[0]
    assert capsys.readouterr() == ("", "")


def test_warnings_of_reading_are_printed_once_and_kept_as_caveats(run, capsys):
    write_classes("data", 10, seed=5)
    Path(f"data/{CLASSES[0]}/broken.png").write_text("not an image")
    found = linear_probe([run, run], "data", out="out", dataset={"max_unreadable": 0.1}, **BARE)
    assert capsys.readouterr().err.count("broken.png") == 1
    for each in found["comparison"]:
        assert sum("broken.png" in caveat for caveat in each["caveats"]) == 1


def test_a_made_split_avoids_fitted_images_in_any_source(tuned):
    found = extract_features(
        tuned, as_arrays(tuned.parent / "data"), out="f", dataset={"test_size": 0.2}
    )
    assert (len(found["test"]["paths"]), int(found["train"]["fitted"].sum())) == (6, 24)
    assert linear_probe(tuned, as_arrays(tuned.parent / "data"), out="p", **BARE)["n_test"] == 6


@pytest.mark.parametrize("way", ["itself", "pretrained on", "tuned on", "files"])
@pytest.mark.slow
def test_fitted_images_are_left_out_of_a_given_split(way, tuned, shapes):
    shutil.copytree(shapes / "train", "data/train")
    shutil.copytree(tuned.parent / "data", "data/test")
    ckpt = tuned
    if way == "pretrained on":
        ckpt = simclr.pretrain(QUICK, data=shapes, fine_tune_from=tuned)
    if way == "tuned on":
        found = fine_tune(tuned, "data", out="out", **QUICK)
    elif way == "files":
        extract_features(tuned, "data", out="f")
        found = knn_probe(train_features="f/train.pt", test_features="f/test.pt")
    else:
        found = linear_probe(ckpt, "data", out="out", **BARE)
    assert (found["n_test"], found["n_test_copies"]) == (6, 24)


@pytest.mark.slow
def test_a_head_to_start_from_and_labelled_pretraining_count_too(run, shapes):
    swapped = {"train": as_arrays(shapes / "test"), "test": as_arrays(shapes / "train")}
    linear_probe(run, as_arrays(shapes / "train"), out="head", **BARE)
    found = linear_probe(run, swapped, head="head", out="again", **BARE)
    assert (found["n_test"], found["n_test_copies"]) == (18, 72)
    assert len(saved("again/model.pt")["predictor"]["fitted_on"]) > 72 + 33
    settings = {"loss.positives": "labels", "dataset.valid_size": 0, "max_steps": 1}
    with pytest.raises(UserError, match="all 90 test images.*trained on"):
        knn_probe(simclr.pretrain(TINY | settings, data=shapes), swapped)
    with pytest.raises(UserError, match="needs classes"):
        simclr.pretrain(TINY | settings, data=patterns(range(9)))


@pytest.mark.slow
def test_labels_that_an_encoder_knows_are_named_and_never_judge_it(run, tuned, capsys):
    linear_probe(tuned, out="few", labels_per_class=2, **BARE)
    assert "has been trained on 24 of these training labels" in capsys.readouterr().err
    shutil.copytree(tuned.parent / "data", "data/test")
    write_classes("data/train", 4, seed=9)
    words = ("--ckpt", run, "--data", "data", "--out", "report.html", f"public={tuned}")
    assert call("feature_eval.report", *words) == 0
    assert "on the same 6 test images" in Path("report.html").read_text(encoding="utf-8")


def test_a_fine_tune_of_the_first_release_is_not_scored_on_its_images():
    data = np.load(STORED / "data.npz")
    swapped = {"train": (patterns(range(9), side=8), np.arange(9) % 3)}
    swapped["test"] = data["train_images"], data["train_labels"]
    with pytest.raises(UserError, match="all 24 test images"):
        knn_probe(STORED / "finetune-end.pt", swapped)


def test_test_images_that_pretraining_saw_are_counted(run, shapes, capsys):
    swapped = {"train": as_arrays(shapes / "test"), "test": as_arrays(shapes / "train")}
    assert linear_probe(run, out="own", **BARE)["n_test_pretrained"] == 0
    assert linear_probe(run, swapped, out="swapped", **BARE)["n_test_pretrained"] == 84
    assert "on 84 of the test images" in capsys.readouterr().err


def test_a_class_that_is_added_or_renamed_gets_test_images_that_are_new():
    run = simclr.pretrain(TINY, data=write_classes("data", 10), max_steps=1)
    before = json.loads((run / "splits.json").read_text())["test"]
    Path("data/bars").rename("data/lines")
    write_classes("data", 10, seed=3, classes=["dots"])
    found = linear_probe(run, **BARE)
    assert {name: row["n"] for name, row in found["per_class"].items()} == dict.fromkeys(
        ["checks", "dots", "lines", "stripes"], 2
    )
    assert found["n_test_pretrained"] == 0
    assert {name for name in before if "bars" not in name} < set(
        extract_features(run)["test"]["paths"]
    )


def test_classes_that_lie_in_one_split_are_named(run, capsys):
    write_classes("data/train", 5, classes=["a", "b", "c"])
    write_classes("data/test", 3, seed=1, classes=["a", "x"])
    caveats = linear_probe(run, "data", out="out", **BARE)["caveats"]
    for said in (capsys.readouterr().err, " ".join(caveats)):
        assert "count as errors: x" in said and "not scored: b, c" in said
    shutil.rmtree("data/test/a")
    for command in (knn_probe, fine_tune):
        with pytest.raises(UserError, match="share no class: one has a, b, c, and the other x"):
            command(run, "data", out="none")


@pytest.mark.parametrize("name", ["simclr", "extract", "knn", "finetune"])
def test_each_command_shows_what_it_read(name, run, shapes, capsys):
    words = ["--ckpt", run] + {"knn": ["baselines=false"], "finetune": ["max_steps=1"]}.get(
        name, []
    )
    command = ["simclr", "--dry-run"] if name == "simclr" else [f"feature_eval.{name}", *words]
    assert call(*command, "--data", shapes, "--out", "out") == 0
    lines = [line.split() for line in capsys.readouterr().err.splitlines()]
    assert lines.count(["train", "test"]) == 1 and ["checks", "30", "11"] in lines


def test_a_finished_folder_refuses_other_inputs(run, tuned, shapes):
    shutil.copytree(run, "run", ignore=shutil.ignore_patterns("checkpoints"))
    shutil.copytree(tuned, "tuned")
    assert fine_tune(run, tuned.parent / "data", out="tuned", resume=True) == results(tuned)
    for resume in (
        lambda: simclr.pretrain(data=tuned.parent / "data", out="run", resume=True),
        lambda: simclr.pretrain(out="run", resume=True, max_steps=21),
        lambda: simclr.pretrain(out="run", resume=True, dataset={"labels": "none"}),
        lambda: fine_tune(run, shapes, out="tuned", resume=True),
        lambda: fine_tune(tuned, out="tuned", resume=True),
    ):
        with pytest.raises(UserError, match="cannot resume"):
            resume()


def test_no_command_writes_into_another_kind_of_run(run, tuned, shapes, capsys):
    shutil.copytree(run, "run", ignore=shutil.ignore_patterns("checkpoints"))
    shutil.copytree(tuned, "tuned")
    before = sorted(Path().rglob("*"))
    for command in (
        ["simclr", "--out", "tuned", "--resume"],
        ["feature_eval.finetune", "--ckpt", run, "--out", "run", "--resume"],
    ):
        assert "another kind of run" in refusal(capsys, *command, "--data", shapes)
    for name in ("extract", "linear"):
        words = ("--ckpt", run, "--out", "run")
        assert "holds a training run" in refusal(capsys, f"feature_eval.{name}", *words)
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize(("form", "first"), [("pt", "train.pt"), ("npy", "train.npy")])
def test_a_killed_extract_can_be_run_again(form, first, run, tuned, shapes):
    extract_features(run, out="out", format=form)
    Path("out", f"test.{form}").unlink()
    written = Path("out", first).read_bytes()
    with pytest.raises(UserError, match="already exists"):
        extract_features(tuned, shapes, out="out", format=form)
    assert len(extract_features(run, out="out", format=form)["test"]["paths"]) == 33
    assert Path("out", first).read_bytes() == written and Path("out", f"test.{form}").exists()
    with pytest.raises(UserError, match="already exists"):
        extract_features(run, out="out", format=form)


def test_results_stay_small_with_thousands_of_classes():
    features, targets = torch.randn(3000, 8), torch.arange(3000)
    for split, scale in (("train", 1), ("test", 2)):
        torch.save({"features": scale * features, "targets": targets}, f"{split}.pt")
    found = knn_probe(train_features="train.pt", test_features="test.pt", out="out", k=1)
    assert found["confusion_cells"] == [[label, label, 1] for label in range(3000)]
    assert results("out") == found and Path("out/results.json").stat().st_size < 1e6


@pytest.mark.parametrize(
    "setting",
    [
        *("max_steps=1e30", "warmup_epochs=1e300", "eval_every_n_epochs=1e308", "n_gpu=100000"),
        *("model.width=1e9", "model.out_dim=1e11", "model.head_layers=1e6", "learning_rate=1e99"),
        *("loss.temperature=1e-300", "augment.blur_sigma=1,1e300", "augment.brightness=1e300"),
    ],
)
def test_absurd_settings_are_refused(setting, capsys):
    message = refusal(capsys, "simclr", setting)
    assert setting.partition("=")[0] in message and ("at most" in message or "1e-06" in message)


@pytest.mark.slow
def test_near_copies_are_left_out_and_groups_widen_the_interval(run, capsys):
    pixels = patterns(range(150), noise=0.3)
    pixels[-3:] = pixels[:3] ^ 1
    lines = ["path,label,split,group"]
    for row, image in enumerate(pixels):
        save_image(f"{row}.png", image)
        lines.append(f"{row}.png,{row % 3},{'train' if row < 120 else 'test'},g{row // 10}")
    Path("list.csv").write_text("\n".join(lines))
    fitted = linear_probe(run, "list.csv", out="probe", baselines=False, weight_decays=0.1)
    assert "3 test images: resized, saved again" in capsys.readouterr().err
    scored = linear_probe("probe", score_only=True)
    ungrouped = binomtest(round(0.27 * fitted["top1"]), 27).proportion_ci(method="wilson")
    for found in (fitted, scored):
        assert (found["n_test"], found["n_test_near_copies"], found["n_test_copies"]) == (27, 3, 0)
        assert np.ptp(found["top1_interval"]) > 150 * np.ptp(ungrouped)


@pytest.mark.slow
def test_near_copies_are_known_in_feature_files_and_by_a_saved_model(run, photos):
    for number, photo in enumerate(photos[:30]):
        name = f"{'ab'[number % 2]}/{number}"
        save_image(f"data/{'train' if number < 20 else 'test'}/{name}.png", photo)
        if number < 6:
            save_image(f"data/test/{name}.jpg", ImageOps.mirror(photo).resize((56, 50)))
    for source in ("data", "data/train", "data/test"):
        extract_features(run, source, out=Path("features", source))
    linear_probe(run, "data", out="probe", **BARE)
    files = Path("features/data")
    for found in (
        knn_probe(train_features=files / "train.pt", test_features=files / "test.pt"),
        knn_probe(train_features=files / "train/all.pt", test_features=files / "test/all.pt"),
        linear_probe("probe", "data/test", score_only=True, dataset={"test_size": 0}),
    ):
        assert (found["n_test"], found["n_test_near_copies"]) == (10, 6)


def test_a_repeated_test_image_counts_once(run, shapes):
    shutil.copytree(shapes, "data")
    for number in range(4):
        shutil.copy("data/test/bars/000.png", f"data/test/bars/again{number}.png")
    found = linear_probe(run, "data", out="out", **BARE)
    assert (found["n_test"], found["n_test_repeats"], found["n_test_copies"]) == (33, 4, 0)


def test_copies_among_the_training_images_do_not_judge_each_other(run):
    noise = np.random.default_rng(0).integers(0, 256, (70, 16, 16, 3), np.uint8)
    labels = np.arange(70) % 2
    thrice = noise[:30].repeat(3, axis=0), labels[:30].repeat(3)
    knn = knn_probe(run, {"train": thrice, "test": (noise[30:], labels[30:])}, baselines=False, k=1)
    assert knn["calibration_error"] < 25 and "not clearly above chance" in knn["caveats"][0]


def noise_files():
    """Labels that are noise. Ten of the test rows are training rows."""
    features, targets = np.random.default_rng(0).normal(size=(130, 80)), np.arange(130) % 2
    np.savez("train.npz", features=features[:60], targets=targets[:60])
    np.savez("test.npz", features=features[50:], targets=targets[50:])
    return {"train_features": "train.npz", "test_features": "test.npz"}


def test_equal_rows_in_another_tools_files_are_copies():
    found = linear_probe(**noise_files(), weight_decays=0.1)
    assert (found["n_test"], found["n_test_copies"], found["n_test_near_copies"]) == (70, 10, None)


def test_the_labels_of_an_initial_head_do_not_judge_what_stays_near_it():
    first = linear_probe(**noise_files(), weight_decays=0.01)
    found = linear_probe(**noise_files(), head=first["out"], solver="sgd", epochs=1)
    assert found["selected_on"].startswith("nothing")
    assert linear_probe(**noise_files(), head=first["out"])["selected_on"] == "cross-validation"
