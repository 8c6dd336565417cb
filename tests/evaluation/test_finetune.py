import copy
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    CLASSES,
    assert_same_weights,
    call,
    events,
    finish,
    metrics,
    patterns,
    results,
    saved,
    stop_after,
    torchrun,
    words,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import simclr
from feature_eval import fine_tune
from feature_eval._finetuning.feeds import ImageFeed
from simclr._errors import StoppedError, UserError

QUICK = {"batch_size": 16, "precision": "fp32", "device": "cpu", "max_steps": 30}


@pytest.fixture
def trained_on(monkeypatch):
    names, load = [], ImageFeed.load

    def recording(self, batches):
        batches, copies = itertools.tee(batches)
        for pixels, rows in zip(load(self, batches), copies, strict=True):
            names.extend(self.catalog.names[row] for row in rows)
            yield pixels

    monkeypatch.setattr(ImageFeed, "load", recording)
    return names


def test_it_learns_keeps_the_best_step_and_scores_again(run):
    found = fine_tune(run, out="out", **QUICK)
    top1, loss = metrics("out", "validation_top1"), metrics("out", "validation_loss")
    best = max(top1, key=lambda step: (top1[step], -loss[step]))
    assert found["top1"] > 85 and found["selected"] == {"step": best} and "baselines" not in found
    assert (found["n_train"], found["n_validation"], found["n_test"]) == (81, 9, 33)
    assert_same_weights("out/model.pt", "out/checkpoints/best.pt")
    assert saved("out/model.pt")["predictor"]["classes"] == CLASSES
    assert {"train_loss", "train_top1", "validation_top1"} <= set(events("out").Tags()["scalars"])
    again = fine_tune("out", score_only=True)
    assert (again["top1"], again["loss"]) == pytest.approx((found["top1"], found["loss"]), abs=1e-4)


@pytest.mark.parametrize("from_scratch", [False, True])
def test_the_head_has_its_own_rate(from_scratch, run):
    rates = {"learning_rate": 1e-30, "head_learning_rate": 0.01}
    assert fine_tune(run, out="out", from_scratch=from_scratch, **QUICK | rates)["top1"] > 50
    found, given = (
        saved(path)["backbone"]["stem.0.weight"] for path in ("out/model.pt", run / "encoder.pt")
    )
    assert torch.equal(found, given) != from_scratch


@pytest.mark.parametrize(
    ("budget", "count"),
    [({"label_fraction": 0.5}, 45), ({"max_samples": 30}, 30), ({"labels_per_class": 4}, 12)],
)
def test_validation_comes_out_of_the_label_budget(budget, count, run, trained_on):
    found = fine_tune(run, out="out", **QUICK | budget | {"max_steps": 12})
    assert found["n_train"] + found["n_validation"] == count
    assert len(set(trained_on)) == found["n_train"] and all(
        name.startswith("train/") for name in trained_on
    )


def test_balanced_sampling(run, trained_on):
    labels = np.repeat([0, 1], [90, 10])
    fine_tune(run, (patterns(labels), labels), out="out", balanced=True, **QUICK)
    assert np.mean([int(name) >= 90 for name in trained_on]) == pytest.approx(0.5, abs=0.08)


def test_regression_predicts_in_the_targets_units(run):
    pixels = patterns(range(120))
    values = 5000 + 10 * pixels[..., 0].mean(axis=(1, 2))
    data = {"train": (pixels[:100], values[:100]), "test": (pixels[100:], values[100:])}
    found = fine_tune(run, data, out="out", task="regression", **QUICK | {"max_steps": 80})
    head = saved("out/model.pt")["predictor"]
    predicted = simclr.load_encoder("out").embed(pixels[100:]) @ head["weight"][0] + head["bias"]
    assert found["r2"] > 0.5
    assert np.abs(predicted.numpy() - values[100:]).mean() == pytest.approx(found["mae"], rel=1e-3)


def test_it_resumes_exactly(run, monkeypatch):
    settings = QUICK | {"max_steps": 12, "balanced": True}
    whole = fine_tune(run, out="whole", **settings)
    stop_after(monkeypatch, 7)
    with pytest.raises(StoppedError):
        fine_tune(run, out="out", **settings)
    for _ in range(2):  # the second finds it finished
        assert fine_tune(run, out="out", resume=True, **settings) == whole | {"out": "out"}
    assert_same_weights("out/model.pt", "whole/model.pt")
    assert metrics("out", "validation_loss") == metrics("whole", "validation_loss")


def test_own_model_loss_and_optimizer_follow_a_plain_loop():
    torch.manual_seed(0)
    inputs, model = torch.randn(20, 5), nn.Linear(5, 1)
    targets, twin = inputs.sum(dim=1), copy.deepcopy(model)
    found = fine_tune(
        data=torch.utils.data.TensorDataset(inputs, targets),
        model=model,
        loss=nn.L1Loss(),
        optimizer=(optimizer := torch.optim.SGD(model.parameters(), 0.1)),
        task="regression",
        dataset={"valid_size": 0, "test_size": 0},
        **QUICK | {"batch_size": 20, "max_steps": 5, "warmup_epochs": 0},
    )
    for step in range(5):
        twin.zero_grad()
        nn.L1Loss()(twin(inputs)[:, 0], targets).backward()
        torch.optim.SGD(twin.parameters(), 0.05 * (1 + np.cos(np.pi * step / 4))).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert (found["n_validation"], found["n_test"]) == (0, 0)
    assert optimizer.param_groups[0]["lr"] == 0.1


def test_an_own_model_on_tensors_and_on_a_folder(shapes):
    inputs = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
    data = (inputs, (inputs[:, 0] > 0).long())
    found = fine_tune(data=data, model=nn.Linear(4, 2), learning_rate=0.2, **QUICK)
    assert found["top1"] > 85 and found["auroc"] > 0.9
    flat = nn.Sequential(nn.Flatten(), nn.Linear(768, 3))
    assert fine_tune(data=shapes, model=flat, **QUICK)["classes"] == CLASSES
    with pytest.raises(UserError, match=r"needs a tensor \[N, 2\]"):
        fine_tune(data=data, model=nn.Linear(4, 3), **QUICK)


def test_an_own_model_may_flatten_by_view_and_recompute():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv2d(16, 4, 3, padding=1, bias=False), nn.Linear(64, 2)

        def forward(self, maps):
            maps = checkpoint(self.conv, maps, use_reentrant=False)
            return self.head(maps.view(len(maps), -1))

    torch.manual_seed(0)
    labels = torch.arange(200) % 2
    data = (torch.randn(200, 16, 4, 4) + 2 * labels.view(-1, 1, 1, 1) - 1, labels)
    settings = QUICK | {"batch_size": 32, "learning_rate": 0.01}
    assert fine_tune(data=data, model=Network(), **settings)["top1"] > 85


@pytest.mark.slow
def test_two_ranks_give_one_processs_metrics(shapes):
    run = simclr.pretrain(QUICK, data=shapes, max_steps=1, model={"width": 8, "norm": "group"})
    arguments = (
        "--ckpt",
        run,
        *words(
            QUICK | {"max_steps": 6, "batch_size": 15, "optimizer": "sgd", "learning_rate": 0.01}
        ),
        "--out",
    )
    finish(torchrun(2, "-m", "feature_eval.finetune", *arguments, "two"))
    assert call("feature_eval.finetune", *arguments, "one") == 0
    assert results("two")["confusion"] == results("one")["confusion"]
    assert results("two")["loss"] == pytest.approx(results("one")["loss"], rel=1e-4)
    assert len(list(Path("two").glob("events*"))) == 1


def test_a_resume_remembers_its_data(run, shapes, monkeypatch):
    stop_after(monkeypatch, 2)
    with pytest.raises(StoppedError):
        fine_tune(run, shapes / "test", out="out", **QUICK | {"max_steps": 4})
    assert fine_tune(run, out="out", resume=True)["n_test"] == 6


@pytest.mark.slow
def test_it_launches_processes_itself_and_can_be_reported_on(run):
    assert fine_tune(run, out="out", n_gpu=2, **QUICK)["top1"] > 85
    assert call("feature_eval.report", "--ckpt", "out", "public=none") == 0
