"""Other people's processes and machines."""

import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
from support import TINY, assert_same_weights, finish, metrics, saved, start, stop_after, weights_of

import simclr
from feature_eval import fine_tune, linear_probe
from simclr.engine import devices, distributed, planning
from simclr.engine.step import Step
from simclr.io import clock
from simclr.io.console import command
from simclr.io.errors import StoppedError, UserError
from simclr.io.files import refuse_existing

SHORT = TINY | {"max_steps": 4, "monitor.enabled": False}


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.slow
def test_a_resume_reads_the_optimizers_state_in_any_memory_format(optimizer, shapes, monkeypatch):
    stop_after(monkeypatch, 2)
    with pytest.raises(StoppedError):
        simclr.pretrain(SHORT, data=shapes, out="run", optimizer=optimizer)
    content = saved("run/checkpoints/last.pt")
    states = content["training"]["engine"]["optimizer"]["state"].values()
    assert not all(value.is_contiguous() for state in states for value in state.values())
    for state in states:
        state.update({key: value.contiguous() for key, value in state.items()})
    torch.save(content, "run/checkpoints/last.pt")
    whole = simclr.pretrain(SHORT, data=shapes, optimizer=optimizer)
    assert_same_weights(
        simclr.pretrain(out="run", resume=True) / "encoder.pt", whole / "encoder.pt"
    )


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
@pytest.mark.slow
def test_the_callers_modes_change_no_result(mode, shapes):
    def work():
        run = simclr.pretrain(SHORT, data=shapes)
        tuned = fine_tune(run, max_steps=2, precision="fp32")
        return weights_of(run / "encoder.pt"), tuned["loss"]

    with mode():
        found = work()
    torch.testing.assert_close(found, work(), rtol=0, atol=0)


def test_bf16_steps_use_the_newest_weights_inside_a_callers_autocast(shapes):
    settings = SHORT | {"precision": "bf16", "batch_size": 2, "max_steps": 3}
    with torch.autocast("cpu"):
        inside = simclr.pretrain(settings, data=shapes)
    assert_same_weights(
        inside / "encoder.pt", simclr.pretrain(settings, data=shapes) / "encoder.pt"
    )


def test_the_callers_random_numbers_are_left_alone(shapes):
    torch.manual_seed(5)
    before = torch.get_rng_state()
    linear_probe(simclr.pretrain(SHORT, data=shapes), weight_decays=0.1)
    assert torch.equal(torch.get_rng_state(), before)


def test_compiling_takes_nothing_from_the_time_limit(shapes, monkeypatch):
    seconds, train = [0.0], Step.__call__

    def slow_at_first(self, batch, is_logged):
        seconds[0] += 500 if batch.step == 1 else 10
        return train(self, batch, is_logged)

    monkeypatch.setattr(Step, "__call__", slow_at_first)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(planning, "_obstacle_to_compiling", lambda _: None)
    monkeypatch.setattr(time, "monotonic", lambda: seconds[0])
    monkeypatch.setattr(clock._thread, "seconds_waited", 0.0, raising=False)
    run = simclr.pretrain(TINY, data=shapes, max_minutes=1, compile=True, log_every_n_steps=1)
    assert list(metrics(run, "train_loss")) == list(range(1, 9))


def test_nested_waits_stop_the_clock_once(monkeypatch):
    seconds = [100.0]
    monkeypatch.setattr(time, "monotonic", lambda: seconds[0])
    monkeypatch.setattr(clock._thread, "seconds_waited", 0.0, raising=False)
    with clock.waiting():
        seconds[0] += 1
        with clock.waiting():
            seconds[0] += 2
    seconds[0] += 4
    assert clock.now() == 104


@pytest.mark.slow
def test_a_backbone_that_names_published_weights_starts_from_them(public, shapes):
    settings = {"data": shapes, "max_steps": 1, "batch_size": 8, "precision": "fp32"}
    named = simclr.pretrain(model={"base_model": f"hf:{public}"}, out="named", **settings)
    expected = simclr.pretrain(fine_tune_from=f"hf:{public}", **settings)
    assert_same_weights(named / "encoder.pt", expected / "encoder.pt")
    for name in ("timm:resnet18.a1_in1", "resnet18.a1_in1"):
        with pytest.raises(UserError, match="Did you mean timm:resnet18.a1_in1k"):
            simclr.pretrain(model={"base_model": name}, **settings)
        with pytest.raises(UserError, match="starts from random"):
            simclr.ResNetSimCLR(name)


def test_a_torch_without_cuda_is_named_as_the_cause(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    assert devices.choose_device("auto").type == "cpu"
    assert "built without CUDA" in capsys.readouterr().err
    with pytest.raises(UserError, match="built without CUDA"):
        devices.choose_device("cuda")


def test_a_gpu_without_kernels_or_nccl_is_refused(monkeypatch):
    def without_kernels(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available")

    for name, answer in {"is_available": True, "device_count": 1, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch, "ones", without_kernels)
    with pytest.raises(UserError, match="no kernel image.*device=cpu"):
        devices.choose_device("auto")
    monkeypatch.setattr(distributed.dist, "is_nccl_available", lambda: False)
    with pytest.raises(UserError, match="NCCL"), distributed._process_group(torch.device("cuda")):
        pass


def test_a_printed_command_is_quoted_for_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    found = command("run.py", "--out", "runs\\x", "--data", "my images\\", "a&b", "s=0.2,1")
    assert found == 'run.py --out runs\\x --data "my images\\\\" "a&b" "s=0.2,1"'


def test_the_next_command_deletes_a_killed_ones_draft_and_no_other():
    drafts = [Path(name) for name in (".x[1].pt.77.partial", ".y.pt.77.partial")]
    for draft in drafts:
        draft.touch()
    refuse_existing(Path("x[1].pt"))
    assert [draft.exists() for draft in drafts] == [False, True]


@pytest.mark.slow
def test_a_command_does_not_import_tensorflow(shapes):
    Path("tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    words = ("max_steps=1", "model.width=8", "--data", shapes, "--out", "run")
    assert "Trained for 1 step" in finish(start("-m", "simclr", *words))
