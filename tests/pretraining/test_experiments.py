"""Tracking runs, and starting one from another."""

import math

import numpy as np
import pytest
from support import TINY, call, events, metrics, rows_in, saved, stop_after, words
from tensorboard.plugins.hparams import metadata

import simclr
from simclr.io.errors import StoppedError
from simclr.training.health import HealthCheck

SHORT = TINY | {"max_steps": 2, "monitor.enabled": False}
PARENT = {"optimizer": "muon", "learning_rate": 0.03, "weight_decay": 0.002, "dataset.s": 0.2}
PARENT |= {"loss.temperature": 0.4, "augment.views": 3, "augment.crop_scale": [0.5, 0.9]}


def test_on_log_gets_each_row_of_the_metrics_once_through_a_resume(shapes, monkeypatch):
    rows = []
    settings = {
        "data": shapes,
        "out": "run",
        "resume": True,
        "max_steps": 6,
        "log_every_n_steps": 2,
    }
    settings["on_log"] = lambda step, values: rows.append({"step": step, **values})
    stop_after(monkeypatch, 3)
    with pytest.raises(StoppedError):
        simclr.pretrain(TINY, **settings)
    assert metrics(simclr.pretrain(TINY, **settings)) == rows and "knn_top1" in rows[-1]


def test_the_settings_are_in_the_hparams_tab_of_the_run_itself(run):
    content = events(run).PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    found = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (found["loss.temperature"].number_value, found["optimizer"].string_value) == (
        0.15,
        "adam",
    )
    assert not list(run.glob("*/events.*"))


def test_the_validation_curve_has_ten_points(shapes):
    run = simclr.pretrain(TINY, data=shapes, max_steps=30)
    assert list(metrics(run, "validation_loss")) == list(range(3, 31, 3))
    assert list(metrics(run, "knn_top1"))[-1] == 30


def test_a_run_that_learns_nothing_says_so(capsys):
    noise = np.random.default_rng(0).integers(256, size=(400, 16, 16, 3), dtype=np.uint8)
    simclr.pretrain(SHORT, data=noise, augment={"crop_scale": (0.02, 0.04)})
    assert "ended no better than chance" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("last", "majority", "phrase"),
    [
        ({"train_loss": 3, "chance_loss": 5, "knn_top1": 60}, 50, None),
        ({"train_loss": 3}, math.nan, None),
        ({"train_loss": 3, "chance_loss": 5, "knn_top1": 50}, 50, "on your labels"),
        ({"train_loss": 4.9, "chance_loss": 5}, 50, "its loss is 4.900"),
        (
            {"train_loss": 1, "validation_loss": 5, "validation_chance_loss": 5},
            50,
            "validation loss",
        ),
    ],
)
def test_the_last_values_are_held_against_chance(last, majority, phrase, capsys):
    HealthCheck(0.15).check_end(last, majority)
    said = capsys.readouterr().err
    assert phrase in said if phrase else not said


def test_a_run_keeps_the_settings_of_the_one_that_it_starts_from(shapes):
    parent = simclr.pretrain(SHORT | PARENT, data=shapes)

    def settings_of(*stated):
        out = f"child-{len(stated)}"
        arguments = ["--out", out, f"fine_tune_from={parent}", "max_steps=1", "precision=fp32"]
        assert call("simclr", *arguments, *stated) == 0
        used = saved(f"{out}/encoder.pt")["settings"]
        return {key: used[key] for key in PARENT}

    assert settings_of() == PARENT
    # A stated value wins, even if it is the default.
    assert settings_of("loss.temperature=0.15") == PARENT | {"loss.temperature": 0.15}
    other = settings_of("optimizer=adam", "augment.views=2")
    assert (other["learning_rate"], other["weight_decay"]) == (0.003, 0.05)
    assert (other["loss.temperature"], other["augment.views"]) == (0.4, 2)


def test_a_dry_run_writes_a_data_set_that_can_be_corrected_and_given_back(shapes, tmp_path):
    assert call("simclr", "--data", shapes, "--out", "look", "--dry-run", *words(SHORT)) == 0
    table = tmp_path / "look/dataset.csv"
    assert [row["split"] for row in rows_in(table)].count("test") == 33
    table.write_text(table.read_text().replace('"bars"', '"columns"'))
    run = simclr.pretrain(SHORT, data=table)
    assert {row["label"] for row in rows_in(run / "dataset.csv")} == {
        "columns",
        "checks",
        "stripes",
    }
    same = simclr.pretrain(SHORT, data=shapes)
    assert metrics(run, "train_loss") == metrics(same, "train_loss")


def test_a_resume_infers_nothing_again(shapes, monkeypatch):
    stop_after(monkeypatch, 1)
    with pytest.raises(StoppedError):
        simclr.pretrain(SHORT, data=shapes, out="run")
    monkeypatch.setattr("simclr.ingest.dispatch._open_one", None)
    assert saved(simclr.pretrain(out="run", resume=True) / "encoder.pt")["step"] == 2
