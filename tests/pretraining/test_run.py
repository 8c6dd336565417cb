import itertools
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from support import (
    TINY,
    assert_same_weights,
    call,
    metrics,
    patterns,
    refusal,
    saved,
    stop_after,
    weights_of,
    words,
    write_classes,
)

import simclr
from simclr.data.image_set import ImageSet
from simclr.engine.step import Step
from simclr.io.errors import StoppedError, UserError


@pytest.mark.slow
def test_the_run_folder_is_whole_and_its_config_repeats_it(run):
    names = {path.name for path in run.rglob("*")}
    assert {"encoder.pt", "last.pt", "best.pt", "train.log"} <= names
    assert json.loads((run / "environment.json").read_text())["torch"].startswith(
        torch.__version__[:4]
    )
    assert "Plan" in (run / "train.log").read_text()
    assert yaml.safe_load((run / "config.yaml").read_text())["dataset"]["input_shape"] == [
        16,
        16,
        3,
    ]
    again = simclr.pretrain(run / "config.yaml")
    assert_same_weights(run / "encoder.pt", again / "encoder.pt")


@pytest.mark.slow
def test_the_config_of_a_timed_run_has_no_auto_and_repeats_its_schedule(shapes, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: float(next(seconds)))
    monkeypatch.setattr("simclr.io.clock.time", clock)
    seconds = itertools.count()
    timed = {"max_minutes": 1, "log_every_n_steps": 1, "monitor.patience": 99}
    first = simclr.pretrain([TINY, timed], data=shapes)
    text = (first / "config.yaml").read_text()
    assert ": auto" not in text and yaml.safe_load(text)["warmup_epochs"] == "5%"
    again = simclr.pretrain(first / "config.yaml")
    for name in ("cosine_lr_decay", "validation_loss"):
        assert len(metrics(first, name)) > 3 and metrics(first, name) == metrics(again, name)


def test_it_learns(run):
    losses, chance = list(metrics(run, "train_loss").values()), metrics(run, "chance_loss")[1]
    assert chance == pytest.approx(np.log(31)) and np.mean(losses[-3:]) < losses[0] - 0.2
    assert metrics(run, "cosine_lr_decay")[20] == pytest.approx(0, abs=1e-12)


def test_it_says_its_plan_and_what_comes_next(shapes, capsys):
    assert (
        call(
            "simclr",
            "--data",
            shapes,
            "--out",
            "my run",
            *words(TINY | {"batch_size": 500}),
            "epochs=1",
        )
        == 0
    )
    out, err = capsys.readouterr()
    assert "84 training, 6 validation, 33 test (left out)" in out and "(auto:" in out
    assert "python -m feature_eval.linear --ckpt 'my run'" in out
    assert "optimizer  adam" in out and out.count("--config fast") == 1
    assert "linear warm-up over 1 step, then cosine decay to 0" in out
    # A view has 167 others in a training batch, and 11 among the validation images.
    assert re.search(r"\(chance is 5.118\), validation loss [\d.]+ \(chance is 2.398\)", out)
    assert "reduced from 500 to 84" in err and "\r" not in err


def test_a_dry_run_only_saves_views_and_the_data_set(shapes):
    assert call("simclr", "--data", shapes, "--out", "run", "--dry-run") == 0
    assert sorted(path.name for path in Path("run").iterdir()) == [
        "dataset.csv",
        "dataset.json",
        "views.png",
    ]
    assert np.asarray(Image.open("run/views.png")).std() > 10


def test_a_run_is_never_overwritten(run, shapes, capsys):
    shutil.copytree(run, "run")
    assert "already holds a run" in refusal(capsys, "simclr", "--data", shapes, "--out", "run")
    assert Path("run/encoder.pt").read_bytes() == (run / "encoder.pt").read_bytes()


def test_held_out_images_are_never_trained_on(monkeypatch):
    trained, train = set(), Step.__call__

    def recording(self, batch, *arguments):
        trained.update(name_of[image.numpy().tobytes()] for image in batch.images.values)
        return train(self, batch, *arguments)

    monkeypatch.setattr(Step, "__call__", recording)
    name_of = {
        Image.open(path).tobytes(): f"{path.parent.name}/{path.name}"
        for path in write_classes("data", 15).rglob("*.png")
    }
    Path("data/bars/broken.png").touch()
    run = simclr.pretrain(TINY, data="data", epochs=8, dataset={"valid_size": 0.1})
    splits = json.loads((run / "splits.json").read_text())
    assert (len(trained), len(splits["validation"]), len(splits["test"])) == (33, 3, 9)
    assert not trained & {*splits["validation"], *splits["test"]}
    assert (run / "unreadable.txt").read_text().startswith("bars/broken.png")


def test_the_test_split_is_not_even_looked_at(shapes, monkeypatch):
    seen, batches = set(), ImageSet.load

    def recording(self, chosen, *arguments, **options):
        def noted():
            for rows in chosen:
                seen.update(name.split("/")[0] for name in self.names(rows))
                yield rows

        return batches(self, noted(), *arguments, **options)

    monkeypatch.setattr(ImageSet, "load", recording)
    simclr.pretrain(TINY, data=shapes, max_steps=2)
    assert seen == {"train"}


def test_validation_views_are_fixed(shapes):
    frozen = {"learning_rate": 1e-30, "model.norm": "group", "eval_every_n_epochs": 0.2}
    losses = metrics(simclr.pretrain(TINY | frozen, data=shapes, max_steps=3), "validation_loss")
    assert len(losses) == 3 and len(set(losses.values())) == 1


@pytest.mark.slow
def test_streaming_and_workers_do_not_change_the_weights(run, shapes):
    streamed = simclr.pretrain(
        TINY, data=shapes, max_steps=20, dataset={"cache": False, "num_workers": 2}
    )
    assert_same_weights(run / "encoder.pt", streamed / "encoder.pt")


@pytest.mark.parametrize("form", ["tiny", "runs/tiny", "runs/tiny/checkpoints/last.pt"])
def test_fine_tune_from(form, run, shapes):
    shutil.copytree(run, "runs/tiny")
    new = simclr.pretrain(
        data=shapes, fine_tune_from=form, max_steps=1, learning_rate=1e-30, seed=5
    )
    found, expected = weights_of(new / "encoder.pt"), weights_of(run / "encoder.pt")
    assert all(torch.equal(found[key], expected[key]) for key in expected if "weight" in key)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fine_tune_from": "absent"}, "no weights at absent"),
        ({"model.base_model": "resnet18"}, "but the settings ask for resnet18"),
        ({"model.out_dim": 7}, "the head of"),
    ],
)
def test_unfit_weights_are_an_error(settings, message, run, shapes):
    with pytest.raises(UserError, match=message):
        simclr.pretrain({"fine_tune_from": run} | settings, data=shapes, out="new")
    assert not Path("new").exists()


def test_too_few_images():
    with pytest.raises(UserError, match="too few images"):
        simclr.pretrain(data=patterns(range(3)))


def test_a_time_budget_is_kept(shapes, monkeypatch):
    now, train = [0.0], Step.__call__

    def taking_seven_seconds(*arguments):
        now[0] += 7
        return train(*arguments)

    monkeypatch.setattr(Step, "__call__", taking_seven_seconds)
    monkeypatch.setattr("simclr.io.clock.time", SimpleNamespace(monotonic=lambda: now[0]))
    run = simclr.pretrain(TINY, data=shapes, max_minutes=1)
    content = saved(run / "encoder.pt")
    assert (content["step"], content["seconds"]) == (10, 63)  # the first to start after the minute
    assert metrics(run, "cosine_lr_decay")[10] == pytest.approx(0, abs=1e-12)


@pytest.mark.slow
def test_going_on_from_a_run_keeps_its_data_and_its_split(capsys):
    dataset = {"split_seed": 3, "test_size": 0.3, "valid_size": 0.2}
    first = simclr.pretrain(TINY, data=write_classes("data", 10), max_steps=1, dataset=dataset)
    second = simclr.pretrain(TINY, fine_tune_from=first, max_steps=1, out="second")
    assert saved(second / "encoder.pt")["settings"]["dataset.source"] == str(Path("data").resolve())
    assert (second / "splits.json").read_text() == (first / "splits.json").read_text()
    from_python = simclr.pretrain(TINY, data=patterns(range(20)), max_steps=1, out="third")
    with pytest.raises(UserError, match="from Python.*--data"):
        simclr.pretrain(TINY, fine_tune_from=from_python, max_steps=1)


@pytest.mark.slow
def test_labels_as_positives_draw_a_class_together():
    labels = np.arange(48) % 2
    images = patterns(range(48), noise=0.05)  # whose patterns have nothing to do with the labels
    settings = TINY | {"max_steps": 60, "dataset.test_size": 0, "dataset.valid_size": 0}
    settings |= {"augment.crop_scale": (0.9, 1), "dataset.s": 0, "augment.grey_probability": 0}

    def gap(positives):
        run = simclr.pretrain(settings, data=(images, labels), loss={"positives": positives})
        features = simclr.load_encoder(run).embed(images)
        alike = torch.corrcoef(features - features.mean(dim=0)).fill_diagonal_(0).numpy()
        return alike[labels[:, None] == labels].mean() - alike[labels[:, None] != labels].mean()

    assert gap("labels") > gap("views") + 0.05


def test_dir_lists_the_api():
    assert set(simclr.__all__) <= set(dir(simclr)) and "import_module" not in dir(simclr)


def test_the_network_and_the_views_grow_with_the_budget(capsys):
    def plan(minutes, side):
        simclr.pretrain(
            "fast",
            data=patterns(range(8), side=side),
            max_minutes=minutes,
            device="cpu",
            dry_run=True,
        )
        text = capsys.readouterr().out
        return [
            int(re.search(pattern, text)[1]) for pattern in (r"of width (\d+)", r"4 of (\d+) x")
        ], text

    (short, _), (long, text) = plan(0.25, 32), plan(600, 32)
    assert short[0] < long[0] and short[1] < long[1] < 32 and "small stem" in text


@pytest.mark.parametrize(
    ("side", "stated", "network"),
    [
        (32, {"max_minutes": 5}, "width 64, "),
        (32, {}, "width 64 with 2 extra layers, "),
        (64, {}, "width 64 with 2 extra layers, "),
        (32, {"max_minutes": 60}, "width 96 with 2 extra layers, "),
        (224, {}, "width 48, "),
        (32, {"precision": "fp32"}, "width 64, "),
        (32, {"optimizer": "adam"}, "width 80, "),
        (32, {"model.extra_layers": 0}, "width 80, "),
        (32, {"model.width": 80}, "width 80, "),  # as in the settings of an earlier run
    ],
)
@pytest.mark.slow
def test_a_long_run_gets_extra_layers(side, stated, network, capsys, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    settings = {"max_minutes": 10, "device": "cpu", "precision": "bf16"} | stated
    settings["dataset.input_shape"] = (side, side, 3)
    simclr.pretrain("fast", data=patterns(range(8), side=side), dry_run=True, **settings)
    assert f"resnet_small of {network}" in capsys.readouterr().out


def test_extra_layers_are_trained_resumed_and_inherited(shapes, monkeypatch):
    settings = TINY | {"max_steps": 3, "monitor.enabled": False}
    deep = settings | {"model.extra_layers": 1}
    whole = simclr.pretrain(deep, data=shapes)
    stop_after(monkeypatch, 2)
    with pytest.raises(StoppedError):
        simclr.pretrain(deep, data=shapes, out="stopped")
    resumed = simclr.pretrain(out="stopped", resume=True)
    assert_same_weights(resumed / "encoder.pt", whole / "encoder.pt")
    further = simclr.pretrain(settings, data=shapes, fine_tune_from=whole)
    first, second = (saved(run / "encoder.pt")["backbone"] for run in (whole, further))
    assert not first["layer3.0.0.weight"].equal(second["layer3.0.0.weight"])


@pytest.mark.parametrize(
    ("side", "stated", "stem", "view_scale", "crop_scale"),
    [
        (32, {}, "small", 0.625, [0.2, 1]),
        (64, {}, "small", 0.375, [0.1125, 0.5625]),
        (64, {"crop_scale": (0.3, 1)}, "imagenet", 0.625, [0.3, 1]),
        (64, {"view_scale": 1}, "imagenet", 1, [0.2, 1]),
    ],
)
def test_close_ups_are_taken_only_where_the_views_are_left_open(
    side, stated, stem, view_scale, crop_scale
):
    data, quiet = patterns(range(8), side=side), {"enabled": False}
    run = simclr.pretrain(TINY, data=data, max_steps=1, augment=stated, monitor=quiet)
    used = saved(run / "encoder.pt")["settings"]
    assert (used["model.stem"], used["augment.view_scale"]) == (stem, view_scale)
    assert list(used["augment.crop_scale"]) == crop_scale


@pytest.mark.parametrize(
    ("stated", "optimizer", "readout"),
    [
        ({}, "adam", "root"),
        ({"learning_rate": 0.01, "model.readout": "last"}, "adam", "last"),
        ({"coupled_weight_decay": True, "augment.flip_probability": 0}, "adam", "root"),
    ],
)
def test_the_optimizer_and_the_readout_follow_what_is_stated(stated, optimizer, readout):
    settings = TINY | stated | {"max_steps": 1, "monitor.enabled": False}
    used = saved(simclr.pretrain(settings, data=patterns(range(8))) / "encoder.pt")["settings"]
    assert (used["optimizer"], used["model.readout"]) == (optimizer, readout)


def test_fast_keeps_muon_and_does_not_advertise_itself(capsys):
    settings = TINY | {"max_steps": 1, "monitor.enabled": False}
    run = simclr.pretrain(["fast", settings], data=patterns(range(8)))
    used = saved(run / "encoder.pt")["settings"]
    assert (used["optimizer"], used["learning_rate"]) == ("muon", 0.1)
    assert "--config fast" not in capsys.readouterr().out


@pytest.mark.parametrize("stated", [{}, {"loss.use_cosine_similarity": False}], ids=str)
def test_adams_scaled_weights_start_from_the_same_loss(stated):
    settings = TINY | stated | {"max_steps": 1, "monitor.enabled": False}
    adam, sgd = (
        simclr.pretrain(settings, data=patterns(range(16)), optimizer=name, learning_rate=1e-30)
        for name in ("adam", "sgd")
    )
    assert metrics(adam, "train_loss") == pytest.approx(metrics(sgd, "train_loss"), rel=0.01)
    found, stock = (saved(run / "encoder.pt")["backbone"] for run in (adam, sgd))
    torch.testing.assert_close(found["expansion.0.weight"], 10 * stock["expansion.0.weight"])
