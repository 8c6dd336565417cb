"""Each CUDA path against the CPU, or against an uninterrupted run."""

from functools import partial

import numpy as np
import pytest
import torch
from support import (
    TINY,
    assert_same_weights,
    assert_similar_change,
    metrics,
    open_source,
    patterns,
    stop_after,
)

import feature_eval
import simclr
from simclr.augment.views import PairedViews
from simclr.config.schema import ResolvedAugment
from simclr.data import store
from simclr.engine.step import Step
from simclr.io.errors import StoppedError

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)
STEADY = TINY | {"max_steps": 4, "log_every_n_steps": 1, "optimizer": "sgd", "learning_rate": 0.01}


@pytest.mark.parametrize("place", ["resident", "pinned", "streamed"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_views(place, dtype):
    images = open_source(patterns(range(12), side=40).astype(dtype), cache=place != "streamed")
    if place == "resident":
        images.store.keep_on(CUDA)
    settings = ResolvedAugment(quarter_turns=True, blur_probability=0.5, view_scale=1)
    views, rows = (
        PairedViews.from_settings(settings, 1, images.preprocessing),
        np.array([5, 1, 9, 3]),
    )
    found, expected = (
        views.make(images.pixels(rows, CUDA), (0,)),
        views.make(images.pixels(rows), (0,)),
    )
    torch.testing.assert_close(found.cpu(), expected, atol=2e-3, rtol=0)


def test_the_tiled_loss():
    z = torch.randn(2, 5000, 16, generator=torch.Generator().manual_seed(0)).requires_grad_()
    found, expected = (simclr.NTXentLoss(0.1)(*z.to(device)).cpu() for device in (CUDA, "cpu"))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, z) for loss in (found, expected)))


# Each tolerance is two or three times what other kernels or that precision change on a CPU.
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({}, 0.03),
        ({"precision": "auto"}, 0.2),
        ({"precision": "fp16", "micro_batch_size": 6, "model.norm": "group"}, 0.15),
        ({"optimizer": "muon", "augment.views": 4}, 0.03),
        ({"optimizer": "muon", "precision": "auto"}, 0.25),
        ({"optimizer": "lars"}, 0.03),
        ({"optimizer": "adam", "learning_rate": 1e-4, "compile": True}, 0.03),
    ],
    ids=str,
)
def test_training_follows_the_cpu(settings, tolerance, shapes, monkeypatch):
    monkeypatch.setattr(store, "_DEVICE_SHARE", 0.25 * ("optimizer" in settings))
    # At its usual first scale, fp16 would skip these few steps.
    monkeypatch.setattr(torch.amp, "GradScaler", partial(torch.amp.GradScaler, init_scale=64))
    found = simclr.pretrain(STEADY | settings, data=shapes, device="cuda")
    on_cpu = STEADY | settings | {"precision": "fp32", "compile": False}
    start = simclr.pretrain(on_cpu, data=shapes, learning_rate=1e-30)
    expected = simclr.pretrain(on_cpu, data=shapes)
    for name, share in (("train_loss", 0.002), ("gradient_norm", 0.02)):
        assert metrics(found, name)[1] == pytest.approx(metrics(expected, name)[1], rel=share)
    assert_similar_change(start, found, expected, tolerance)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_steps_that_log_nothing_never_wait_for_the_device(optimizer, shapes, monkeypatch):
    train, watched = Step.__call__, []

    def strictly(self, batch, factor, measured):
        watched.append(not measured)
        torch.cuda.set_sync_debug_mode("default" if measured else "error")
        try:
            return train(self, batch, factor, measured)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Step, "__call__", strictly)
    settings = {"optimizer": optimizer, "precision": "fp16", "log_every_n_steps": 100}
    simclr.pretrain(STEADY | settings, data=shapes, device="cuda")
    assert sum(watched) == 2


def test_a_deterministic_run_resumes_exactly(monkeypatch):
    settings = {"device": "cuda", "deterministic": True, "max_steps": 6, "batch_size": 64}
    whole = simclr.pretrain(settings)
    stop_after(monkeypatch, 3)
    with pytest.raises(StoppedError):
        simclr.pretrain(settings, out="run")
    assert_same_weights(
        simclr.pretrain(settings, out="run", resume=True) / "encoder.pt", whole / "encoder.pt"
    )


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_with_synchronised_batch_norm(shapes):
    one, two = (simclr.pretrain(STEADY, data=shapes, device="cuda", n_gpu=n) for n in (1, 2))
    start = simclr.pretrain(STEADY, data=shapes, learning_rate=1e-30)
    assert_similar_change(start, two, one, 0.03)


@pytest.mark.parametrize(
    ("evaluate", "settings"),
    [
        ("linear_probe", {}),
        ("linear_probe", {"solver": "sgd"}),
        ("knn_probe", {}),
        ("fine_tune", {"epochs": 20}),
    ],
)
def test_evaluation_follows_the_cpu(evaluate, settings, run):
    scores = (
        getattr(feature_eval, evaluate)(run, out=name, device=name, **settings)
        for name in ("cuda", "cpu")
    )
    assert next(scores)["top1"] == pytest.approx(next(scores)["top1"], abs=3.1)  # one image
