import errno
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from support import (
    INTERRUPTED,
    TINY,
    assert_same_weights,
    call,
    events,
    finish,
    metrics,
    saved,
    start,
    stop_after,
    words,
)

import simclr
from simclr.io.errors import StoppedError, TrainingError, UserError
from simclr.method import SimCLR

SETTINGS = TINY | {"max_steps": 20, "log_every_n_steps": 2, "checkpoint_every_n_steps": 3}


def assert_as_if_uninterrupted(resumed, run):
    assert_same_weights(Path(resumed, "encoder.pt"), run / "encoder.pt")
    for name in ("train_loss", "validation_loss"):
        assert metrics(resumed, name) == metrics(run, name)
        assert [event.step for event in events(resumed).Scalars(name)] == list(metrics(run, name))
    assert [line["step"] for line in metrics(resumed)] == [line["step"] for line in metrics(run)]


@pytest.fixture
def stopped(shapes, monkeypatch):
    stop_after(monkeypatch, 7)
    with pytest.raises(StoppedError):
        simclr.pretrain(SETTINGS, data=shapes, out="run")
    return Path("run")


def test_a_run_that_was_stored_with_replay_resumes_and_repeats(run, shapes, stopped, capsys):
    content = saved(stopped / "checkpoints/last.pt")
    content["settings"]["replay_passes"] = 4
    content["training"]["engine"]["clock"].append(5)
    torch.save(content, stopped / "checkpoints/last.pt")
    with (stopped / "config.yaml").open("a") as config:
        config.write("replay_passes: 4\n")
    assert_as_if_uninterrupted(simclr.pretrain(data=shapes, out=stopped, resume=True), run)
    assert capsys.readouterr().err.count("replay_passes no longer has any effect") == 1
    again = simclr.pretrain(stopped / "config.yaml", out="again")
    assert_same_weights(again / "encoder.pt", run / "encoder.pt")


@pytest.mark.slow
def test_sigkill_at_several_points(run, shapes):
    command = ["simclr", "--data", shapes, "--out", "run", "--resume", *words(SETTINGS)]
    for point in [("step", 2), ("step", 8), ("write", 2), ("rename", 1), ("step", 5), ("write", 4)]:
        finish(start(INTERRUPTED, "SIGKILL", *point, *command), status=-9)
    finish(start("-m", *command))
    assert_as_if_uninterrupted("run", run)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_and_prints_the_way_on(number, run, shapes, monkeypatch, capsys):
    stop_after(monkeypatch, 7, number)
    command = ["--data", shapes, "--out", "run", *words(SETTINGS)]
    assert call("simclr", *command) == 128 + number
    assert capsys.readouterr().err.strip().endswith("--resume")
    assert saved("run/checkpoints/last.pt")["step"] == 7
    assert call("simclr", *command, "--resume") == 0
    assert_as_if_uninterrupted("run", run)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {
            "optimizer": "muon",
            "augment.views": 3,
            "augment.view_scale": 0.75,
            "micro_batch_size": 6,
        },
        {"optimizer": "lars", "clip_grad_norm": 0.5},
        {"optimizer": "sgd", "precision": "fp16", "batch_size": 4},
        {"optimizer": "muon", "precision": "bf16", "batch_size": 2, "model.head_width": 8},
    ],
    ids=str,
)
def test_other_optimizers_and_precisions_resume_exactly(settings, shapes, monkeypatch):
    settings = TINY | {"max_steps": 3, "monitor.enabled": False, "dataset.valid_size": 0} | settings
    whole = simclr.pretrain(settings, data=shapes)
    stop_after(monkeypatch, 2)
    with pytest.raises(StoppedError):
        simclr.pretrain(settings, data=shapes, out="run")
    scaler = saved("run/checkpoints/last.pt")["training"]["engine"]["scaler"]
    assert ("scale" in scaler) == (settings["precision"] == "fp16")
    assert_same_weights(
        simclr.pretrain(out="run", resume=True) / "encoder.pt", whole / "encoder.pt"
    )


@pytest.mark.slow
def test_one_command_serves_a_requeued_job(shapes, capsys):
    command = ["--data", shapes, "--out", "run", "--resume", *words(TINY), "max_steps=2"]
    assert call("simclr", *command) == 0 and "from the beginning" in capsys.readouterr().err
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert call("simclr", *command) == 0 and "nothing to do" in capsys.readouterr().out
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.slow
def test_a_time_budget_goes_on_with_the_time_left(shapes, monkeypatch):
    stop_after(monkeypatch, 3)
    with pytest.raises(StoppedError):
        simclr.pretrain(TINY, data=shapes, out="run", max_minutes=60)
    content = saved("run/checkpoints/last.pt")
    content["training"]["engine"]["clock"][1] = 3599.9
    torch.save(content, "run/checkpoints/last.pt")
    assert 3600 <= saved(simclr.pretrain(out="run", resume=True) / "encoder.pt")["seconds"] < 3660


def test_checkpoints_come_by_time(shapes):
    run = simclr.pretrain(TINY, data=shapes, max_steps=4, checkpoint_every_n_minutes=1e-9)
    assert saved(run / "checkpoints/previous.pt")["step"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_checkpoint_falls_back(damage, stopped, run, capsys):
    content = bytearray((stopped / "checkpoints/last.pt").read_bytes())
    content[len(content) // 2] ^= 1
    (stopped / "checkpoints/last.pt").write_bytes(content[: 999 if damage == "cut" else None])
    simclr.pretrain(out=stopped, resume=True)
    assert "damaged, so previous.pt is used" in capsys.readouterr().err
    assert_as_if_uninterrupted(stopped, run)


@pytest.mark.slow
def test_a_full_disk_leaves_the_checkpoint_whole(stopped, run, monkeypatch):
    def full(_, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space"):
        patch.setattr(torch, "save", full)
        simclr.pretrain(out=stopped, resume=True)
    assert saved(stopped / "checkpoints/last.pt")["step"] == 7
    assert_as_if_uninterrupted(simclr.pretrain(out=stopped, resume=True), run)


def test_changes_are_named(stopped, shapes):
    with pytest.raises(UserError, match="batch_size is 8, but was 16"):
        simclr.pretrain(out=stopped, resume=True, batch_size=8)
    shutil.copytree(shapes, "moved")
    shutil.rmtree("moved/train/bars")
    with pytest.raises(UserError, match="data has changed.*there are 56, and there were 84"):
        simclr.pretrain(data="moved", out=stopped, resume=True)


def test_a_live_folder_is_refused(stopped):
    with FileLock(stopped / ".lock"), pytest.raises(UserError, match="another process"):
        simclr.pretrain(out=stopped, resume=True)


def test_an_unfinished_run_is_evaluated_with_a_notice(stopped, capsys):
    simclr.load_encoder(stopped)
    assert "unfinished; using its checkpoint of step 7" in capsys.readouterr().err


def test_a_loss_that_is_not_finite_stops_the_run(shapes, monkeypatch):
    loss = SimCLR.loss
    monkeypatch.setattr(
        SimCLR, "loss", lambda *given: loss(*given) * (1 if given[2].step < 5 else float("nan"))
    )
    with pytest.raises(TrainingError, match="not finite at step 5.*learning_rate"):
        simclr.pretrain(SETTINGS, data=shapes, out="run", log_every_n_steps=50)
    assert saved("run/checkpoints/last.pt")["step"] == 3


@pytest.mark.slow
def test_a_run_goes_on_in_another_precision(stopped):
    run = simclr.pretrain(out=stopped, resume=True, precision="fp16")
    assert "scale" in saved(run / "checkpoints/last.pt")["training"]["engine"]["scaler"]
