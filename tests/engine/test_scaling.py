"""Many processes and many passes, against one of each."""

import copy
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from support import (
    INTERRUPTED,
    TINY,
    assert_same_weights,
    finish,
    free_port,
    metrics,
    saved,
    start,
    stop_after,
    torchrun,
    weights_of,
    words,
)
from torch import nn

import simclr
from simclr.config.schema import TrainingSettings
from simclr.engine import devices
from simclr.engine.distributed import World
from simclr.engine.gradient_cache import GradientCache
from simclr.engine.precision import Precision
from simclr.engine.step import _convert_to_sync_batch_norm
from simclr.engine.training import Training
from simclr.io.errors import StoppedError, UserError

# After a step of plain SGD, the weights differ exactly as the gradients do.
PLAIN = TINY | {"batch_size": 15, "model.norm": "group", "optimizer": "sgd", "momentum": 0}
PLAIN |= {"learning_rate": 0.1, "max_steps": 3, "log_every_n_steps": 1}
FAST = {"optimizer": "muon", "learning_rate": 0.002, "augment.views": 3, "augment.view_scale": 0.75}
SUPERVISED = {"loss.positives": "labels"}
CPU = torch.device("cpu")


def assert_same_training(found, expected):
    for name in ("train_loss", "gradient_norm", "validation_loss"):
        assert metrics(found, name) == pytest.approx(metrics(expected, name), rel=1e-3)
    torch.testing.assert_close(
        *(weights_of(Path(run, "encoder.pt")) for run in (found, expected)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    "extra",
    [{}, FAST, {"clip_grad_norm": 0.1}, SUPERVISED],
    ids=["plain", "fast", "clipped", "supervised"],
)
@pytest.mark.slow
def test_micro_batches_give_one_passs_gradients(extra, shapes):
    runs = (simclr.pretrain(PLAIN | extra, data=shapes, micro_batch_size=size) for size in (4, 15))
    assert_same_training(*runs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "extra",
    [{}, FAST | {"micro_batch_size": 3}, {"augment.views": 5}, SUPERVISED],
    ids=["plain", "fast-in-passes", "enough-views-for-winograd", "supervised"],
)
def test_two_ranks_give_one_processs_gradients(extra, shapes):
    output = finish(
        torchrun(2, "-m", "simclr", "--data", shapes, "--out", "two", *words(PLAIN | extra))
    )
    assert output.count("Plan") == 1 and len(list(Path("two").glob("events*"))) == 1
    assert_same_training("two", simclr.pretrain(PLAIN | extra, data=shapes, micro_batch_size=15))


@pytest.mark.slow
def test_two_nodes_on_loopback(shapes):
    command, port = ["-m", "simclr", "--data", shapes, "--out", "two", *words(PLAIN)], free_port()
    nodes = [
        torchrun(1, *command, port=port, options=["--nnodes=2", f"--node-rank={n}"]) for n in (0, 1)
    ]
    assert [finish(node).count("x 2 processes") for node in nodes] == [1, 0]
    assert_same_training("two", simclr.pretrain(PLAIN, data=shapes))


@pytest.mark.slow
def test_a_run_resumes_with_more_processes_that_it_launches_itself(shapes, monkeypatch):
    stop_after(monkeypatch, 1)
    with pytest.raises(StoppedError):
        simclr.pretrain(PLAIN, data=shapes, out="run")
    simclr.pretrain(out="run", resume=True, device="cpu", n_gpu=2)
    assert "x 2 processes" in Path("run/train.log").read_text()
    assert_same_training("run", simclr.pretrain(PLAIN, data=shapes))


@pytest.mark.slow
def test_a_dead_rank_ends_the_job_and_the_resume_is_exact(shapes):
    settings = words(TINY | FAST | {"max_steps": 8, "checkpoint_every_n_steps": 3})
    settings.append("eval_every_n_epochs=100")  # a best evaluation would save a checkpoint too
    command = ["simclr", "--data", shapes, *settings, "--resume", "--out"]
    finish(torchrun(2, INTERRUPTED, "SIGKILL", "step", 5, *command, "run"), status=1)
    assert saved("run/checkpoints/last.pt")["step"] == 3
    for out in ("run", "whole"):
        finish(torchrun(2, "-m", *command, out))
    assert_same_weights("run/encoder.pt", "whole/encoder.pt")


def test_the_second_pass_repeats_dropout_and_updates_batch_norm_once():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.5), nn.Linear(3, 2))
    twin, inputs, pieces = (
        copy.deepcopy(model),
        torch.randn(10, 3) + 4,
        [slice(0, 3), slice(3, 6), slice(6, 10)],
    )

    def forward(piece, network=model):
        torch.manual_seed(piece.start)
        return network(inputs[piece])

    def loss_of(outputs):
        return (outputs @ outputs.T).logsumexp(1).mean()

    optimizer = torch.optim.SGD(model.parameters())
    training = Training(TrainingSettings(compile=False), model, optimizer, None, None, dict, {})
    cache = GradientCache(training, Precision(optimizer, CPU, "fp32"), World(CPU))
    cache.backpropagate(pieces, forward, loss_of)
    loss_of(torch.cat([forward(piece, twin) for piece in pieces])).backward()
    torch.testing.assert_close(*([w.grad for w in each.parameters()] for each in (model, twin)))
    torch.testing.assert_close(model[0].running_mean, 0.1 * inputs.mean(dim=0))
    assert model[0].num_batches_tracked == 1


def test_clipping_bounds_the_step(shapes):
    def after(rate):
        settings = PLAIN | {"max_steps": 1, "weight_decay": 0, "learning_rate": rate}
        run = simclr.pretrain(settings, data=shapes, clip_grad_norm=0.01)
        return torch.cat([w.flatten() for w in weights_of(run / "encoder.pt").values()])

    assert (after(2) - after(1)).norm().item() == pytest.approx(0.01, rel=1e-2)


def test_auto_splits_a_batch_that_would_not_fit(shapes, monkeypatch, capsys):
    monkeypatch.setattr(devices, "_memory_for_activations", lambda _: 2e6)
    run = simclr.pretrain(PLAIN, data=shapes)
    assert "would not fit in memory" in capsys.readouterr().err
    assert 1 < saved(run / "encoder.pt")["settings"]["micro_batch_size"] < 15


def test_running_out_of_memory_halves_the_micro_batch_and_goes_on(shapes, monkeypatch, capsys):
    expected, backward, passes = simclr.pretrain(PLAIN, data=shapes), GradientCache._backward, []

    def in_little_memory(self, outputs, gradient, is_last):
        passes.append(len(outputs))
        if len(passes) > 1 and len(outputs) > 7:  # in step 2, and again after a pass of 7
            raise torch.OutOfMemoryError("CUDA out of memory")
        backward(self, outputs, gradient, is_last)

    monkeypatch.setattr(GradientCache, "_backward", in_little_memory)
    assert_same_training(simclr.pretrain(PLAIN, data=shapes), expected)
    assert passes == [15, 15, 7, 8, *[3, 4, 4, 4] * 2]
    assert "a micro-batch now has up to 4 images" in capsys.readouterr().err


def test_where_halving_does_not_help_it_says_what_to_set(shapes, monkeypatch):
    monkeypatch.setattr(GradientCache, "backpropagate", lambda *_: torch.empty(2**50))
    with pytest.raises(UserError, match="out of memory with 2 images.*dataset.input_shape"):
        simclr.pretrain(PLAIN, data=shapes)


def test_shared_batch_norm_keeps_timms_activations():
    model = pytest.importorskip("timm").create_model("mobilenetv3_small_050").eval()
    for norm in (part for part in model.modules() if isinstance(part, nn.BatchNorm2d)):
        nn.init.normal_(norm.bias)
    images = torch.randn(2, 3, 32, 32)
    expected = model(images)
    _convert_to_sync_batch_norm(model)
    shared = model.eval()
    assert any(isinstance(part, nn.SyncBatchNorm) for part in shared.modules())
    torch.testing.assert_close(shared(images), expected)


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--signals-to-handle=SIGTERM,SIGUSR1"]])
def test_sigusr1_to_torchrun_saves(options, shapes):
    settings = words(TINY | {"max_minutes": 4, "monitor.enabled": False})
    job = torchrun(2, "-m", "simclr", "--data", shapes, "--out", "run", *settings, options=options)
    assert any("Training in" in line for line in job.stdout)
    while not Path("run/metrics.jsonl").exists():
        time.sleep(0.1)
    job.send_signal(signal.SIGUSR1)
    output = job.communicate(timeout=100)[0]
    assert f"saved at step {saved('run/checkpoints/last.pt')['step']:,}" in output
    assert "FutureWarning" not in output


@pytest.mark.slow
def test_processes_end_with_their_killed_launcher(shapes):
    settings = words(TINY | {"n_gpu": 2, "max_minutes": 4})
    launcher = start("-m", "simclr", "--data", shapes, "--out", "run", *settings)
    assert any("Training in" in line for line in launcher.stdout)
    launcher.kill()
    with FileLock("run/.lock", timeout=30):
        finish(launcher, status=-9)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="compiling needs a C++ compiler")
def test_compiled_views_model_and_loss_train_alike(shapes):
    one_shape = PLAIN | {"monitor.enabled": False, "dataset.valid_size": 0}  # each is compiled anew
    runs = (simclr.pretrain(one_shape, data=shapes, compile=on) for on in (True, False))
    assert_same_training(*runs)
