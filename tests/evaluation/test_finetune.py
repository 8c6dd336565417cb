import copy
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from support import (
    CLASSES,
    assert_same_weights,
    call,
    events,
    finish,
    metrics,
    patterns,
    results,
    rows_in,
    save_image,
    saved,
    stop_after,
    torchrun,
    words,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import simclr
from feature_eval import fine_tune, linear_probe
from feature_eval.core.settings import FinetuneSettings
from feature_eval.core.tasks import TASKS
from feature_eval.core.tasks.kinds import Classification
from feature_eval.train.feeds import ImageFeed
from feature_eval.train.finetune import recipe
from simclr.io.errors import StoppedError, UserError
from simclr.io.run_folder import RunFolder
from simclr.models.loading import read_weights

QUICK = {"batch_size": 16, "precision": "fp32", "device": "cpu", "max_steps": 30}

RUINOUS = {"optimizer": "sgd", "learning_rate": 30.0, "head_learning_rate": 1e-30, "max_steps": 4}
LAST_STEP = {"dataset": {"valid_size": 0}}


def noisy(count, seed, signal=0.1):
    """Images whose class shows so faintly that a probe makes mistakes."""
    labels = np.arange(count) % 3
    noise = np.random.default_rng(seed).integers(0, 256, patterns(labels).shape)
    return (signal * patterns(labels) + (1 - signal) * noise).astype(np.uint8), labels


@pytest.fixture(scope="module")
def hard():
    return {"train": noisy(150, 0), "test": noisy(60, 1)}


def logits(folder, images):
    head = saved(f"{folder}/model.pt")["predictor"]
    return (
        simclr.load_encoder(folder).embed(images).double() @ head["weight"].T.double()
        + head["bias"]
    )


@pytest.fixture
def trained_on(monkeypatch):
    names, load = [], ImageFeed.load

    def recording(self, batches):
        batches, copies = itertools.tee(batches)
        for pixels, rows in zip(load(self, batches), copies, strict=True):
            names.extend(self.manifest.names[row] for row in rows)
            yield pixels

    monkeypatch.setattr(ImageFeed, "load", recording)
    return names


def test_it_learns_keeps_the_best_step_and_scores_again(run):
    found = fine_tune(run, out="out", from_scratch=True, eval_every_n_epochs=1, **QUICK)
    top1, loss = metrics("out", "validation_top1"), metrics("out", "validation_loss")
    best = max(top1, key=lambda step: (top1[step], -loss[step]))
    assert found["top1"] > 85 and found["selected"] == {"step": best}
    assert "probe" not in found and list(found["baselines"]) == ["majority"]
    assert (found["n_train"], found["n_validation"], found["n_test"]) == (81, 9, 33)
    assert_same_weights("out/model.pt", "out/checkpoints/best.pt")
    assert saved("out/model.pt")["predictor"]["classes"] == CLASSES
    assert {"train_loss", "train_top1", "validation_top1"} <= set(events("out").Tags()["scalars"])
    again = fine_tune("out", score_only=True)
    assert (again["top1"], again["loss"]) == pytest.approx((found["top1"], found["loss"]), abs=1e-4)


@pytest.mark.parametrize("budget", [{}, {"labels_per_class": 20}], ids=str)
@pytest.mark.slow
def test_a_ruinous_rate_leaves_what_the_linear_command_gives(budget, run, capsys):
    hard = {"train": noisy(150, 0, signal=0.4), "test": noisy(60, 1, signal=0.4)}
    found = fine_tune(run, hard, out="out", **QUICK | RUINOUS | budget)
    assert "so the probe is kept" in capsys.readouterr().out
    linear = linear_probe(run, hard, out="linear", baselines=False, repeats=1, **budget)
    assert found["selected"] == {"step": 0} and found["probe"]["n_train"] == linear["n_train"]
    assert found["confusion"] == linear["confusion"] and found["probe"]["top1"] == linear["top1"]
    images = hard["test"][0]
    torch.testing.assert_close(logits("out", images), logits("linear", images), atol=0.01, rtol=0)


@pytest.mark.parametrize("aim", [{"balanced": True}, {"loss": nn.CrossEntropyLoss()}], ids=str)
@pytest.mark.slow
def test_the_probe_does_not_compete_with_another_aim(aim, run):
    assert fine_tune(run, out="out", **QUICK | {"max_steps": 1} | aim)["selected"] == {"step": 1}


@pytest.mark.parametrize(
    ("stated", "crops", "augmented"),
    [
        ({}, [1, 1], True),
        ({"from_scratch": True}, [0.6, 1], True),
        ({"dataset": {"input_shape": (48, 48, 3)}}, [0.6, 1], True),
        ({"task": "regression"}, [1, 1], False),
        ({"task": "regression", "augment": {"crop_scale": (0.6, 1)}}, [0.6, 1], False),
        ({"task": "regression", "augment": {"crop_scale": (0.8, 1)}}, [0.8, 1], True),
    ],
    ids=str,
)
@pytest.mark.slow
def test_only_tiny_images_of_a_trained_network_stay_whole(stated, crops, augmented, run):
    fine_tune(run, noisy(90, 0, signal=1), out="out", **QUICK | {"max_steps": 1} | stated)
    used = yaml.safe_load(Path("out/config.yaml").read_text())
    assert (used["augment"]["crop_scale"], used["augmented"]) == (crops, augmented)


@pytest.mark.slow
def test_the_probe_still_competes_after_a_resume(run, hard, monkeypatch):
    stop_after(monkeypatch, 2)
    with pytest.raises(StoppedError):
        fine_tune(run, hard, out="out", **QUICK | RUINOUS)
    found = fine_tune(run, hard, out="out", resume=True)
    assert found["selected"] == {"step": 0} and list(metrics("out", "validation_top1")) == [0, 4]
    assert found["top1"] == found["probe"]["top1"]


@pytest.mark.slow
def test_step_0_is_not_fitted_on_the_images_that_judge_it(run, hard):
    images, labels = hard["train"]
    settings = QUICK | {"max_steps": 1, "dataset": {"valid_size": 0.4, "test_size": 0}}
    found = fine_tune(run, (images, labels), out="out", **settings)
    held = np.isin(np.arange(150), list(map(int, RunFolder(Path("out")).recorded("validation"))))
    data = {"train": (images[~held], labels[~held]), "test": (images[held], labels[held])}
    decay = found["probe"]["selected"]["weight_decay"]
    linear = linear_probe(run, data, out="linear", weight_decays=decay, baselines=False)
    assert metrics("out", "validation_loss")[0] == pytest.approx(linear["loss"], rel=1e-3)
    assert held.sum() == 60 and "top1" not in found["probe"]


@pytest.mark.slow
def test_it_beats_the_probe_and_is_calibrated_on_validation(run, capsys):
    valid = noisy(90, 3, signal=0.25)
    data = {"train": noisy(150, 0, signal=0.25), "val": valid, "test": noisy(600, 1, signal=0.25)}
    found = fine_tune(run, data, out="out", **QUICK | {"max_steps": 100})
    gain = found["top1"] - found["probe"]["top1"]
    assert gain > 0 and f"{gain:+.1f} points on test" in capsys.readouterr().out
    assert found["validation"]["top1"] > found["probe"]["validation"]["top1"]
    again = Classification(CLASSES).calibration(logits("out", valid[0]), valid[1])
    assert again.scale == pytest.approx(1, abs=0.01)
    assert found["calibration_error"] >= 0 and found["n_test_near_copies"] == 0


@pytest.mark.parametrize("task", ["classification", "regression", "multilabel"])
@pytest.mark.slow
def test_the_first_weights_are_the_probes(task, run, hard):
    targets = {"classification": np.arange(3), "regression": np.array([500.5, 900, 700])}
    targets["multilabel"] = np.array([[1, 0], [1, 1], [0, 1]])
    data = {split: (images, targets[task][labels]) for split, (images, labels) in hard.items()}
    data["val"] = data.pop("test")
    settings = QUICK | {"max_steps": 1, "task": task, "dataset": {"test_size": 0}}
    found = fine_tune(run, data, out="out", **settings)
    first = saved("out/checkpoints/previous.pt")
    head, (images, truth) = first["predictor"], data["val"]
    assert (first["step"], head["task"]) == (0, task)
    encoder = simclr.load_encoder(run)
    assert first["architecture"]["readout"] == encoder.backbone.readout
    outputs = encoder.embed(images) @ head["weight"].T + head["bias"]
    loss = TASKS[task](head["classes"]).selection_metrics(outputs, truth)["loss"]
    assert loss == pytest.approx(found["probe"]["validation"]["loss"], rel=1e-3)


def test_early_layers_learn_more_slowly():
    backbone, head = nn.Sequential(*(nn.Linear(2, 2) for _ in range(6))), nn.Linear(2, 2)
    groups = [{"params": backbone.parameters()}, {"params": head.parameters(), "lr": 10}]
    recipe.slow_early_layers(optimizer := torch.optim.SGD(groups, 1), backbone)
    rates = {w: group["lr"] for group in optimizer.param_groups for w in group["params"]}
    found = [rates[layer.weight] for layer in (*backbone, head)]
    assert found == pytest.approx([0.6**5, 0.6**4, 0.6**3, 0.6**2, 0.6, 1, 10])


@pytest.mark.parametrize(
    ("given", "optimizer"),
    [({}, "muon"), ({"learning_rate": 1e-3}, "adam"), ({"coupled_weight_decay": True}, "adam")],
)
def test_settings_that_were_meant_for_adam_get_it(given, optimizer, run):
    settings = recipe.with_optimizer(FinetuneSettings(**given), read_weights(str(run)), 100)
    assert settings.optimizer == optimizer


@pytest.mark.parametrize("from_scratch", [False, True])
@pytest.mark.slow
def test_the_head_has_its_own_rate(from_scratch, run):
    rates = {"learning_rate": 1e-30, "head_learning_rate": 0.01} | LAST_STEP
    assert fine_tune(run, out="out", from_scratch=from_scratch, **QUICK | rates)["top1"] > 50
    found, given = (
        saved(path)["backbone"]["stem.0.weight"] for path in ("out/model.pt", run / "encoder.pt")
    )
    assert torch.equal(found, given) != from_scratch


@pytest.mark.parametrize(
    ("budget", "count"),
    [({"label_fraction": 0.5}, 45), ({"max_samples": 30}, 30), ({"labels_per_class": 4}, 12)],
)
@pytest.mark.slow
def test_validation_comes_out_of_the_label_budget(budget, count, run, trained_on):
    found = fine_tune(run, out="out", **QUICK | budget | {"max_steps": 12})
    assert found["n_train"] + found["n_validation"] == count
    assert len(set(trained_on)) == found["n_train"] and all(
        name.startswith("train/") for name in trained_on
    )


@pytest.mark.slow
def test_balanced_sampling(run, trained_on):
    labels = np.repeat([0, 1], [90, 10])
    fine_tune(run, (patterns(labels), labels), out="out", balanced=True, **QUICK)
    assert np.mean([int(name) >= 90 for name in trained_on]) == pytest.approx(0.5, abs=0.08)


@pytest.mark.slow
def test_regression_predicts_in_the_targets_units(run):
    pixels = patterns(range(120))
    values = 5000 + 10 * pixels[..., 0].mean(axis=(1, 2))
    data = {"train": (pixels[:100], values[:100]), "test": (pixels[100:], values[100:])}
    found = fine_tune(run, data, out="out", task="regression", **QUICK | {"max_steps": 80})
    head = saved("out/model.pt")["predictor"]
    predicted = simclr.load_encoder("out").embed(pixels[100:]) @ head["weight"][0] + head["bias"]
    assert found["r2"] > 0.5
    assert np.abs(predicted.numpy() - values[100:]).mean() == pytest.approx(found["mae"], rel=1e-3)


@pytest.mark.slow
def test_it_resumes_exactly(run, monkeypatch):
    settings = QUICK | {"max_steps": 12, "balanced": True, "eval_every_n_epochs": 1}
    whole = fine_tune(run, out="whole", **settings)
    stop_after(monkeypatch, 7)
    with pytest.raises(StoppedError):
        fine_tune(run, out="out", **settings)
    for _ in range(2):  # the second finds it finished
        assert fine_tune(run, out="out", resume=True, **settings) == whole | {"out": "out"}
    for name in ("model.pt", "checkpoints/last.pt"):
        assert_same_weights(f"out/{name}", f"whole/{name}")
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
        "dataset.valid_size=0",
        "--out",
    )
    finish(torchrun(2, "-m", "feature_eval.finetune", *arguments, "two"))
    assert call("feature_eval.finetune", *arguments, "one") == 0
    assert results("two")["confusion"] == results("one")["confusion"]
    assert results("two")["loss"] == pytest.approx(results("one")["loss"], rel=1e-4)
    assert len(list(Path("two").glob("events*"))) == 1


@pytest.mark.slow
def test_a_resume_remembers_its_data(run, shapes, monkeypatch):
    stop_after(monkeypatch, 2)
    with pytest.raises(StoppedError):
        fine_tune(run, shapes / "test", out="out", **QUICK | {"max_steps": 4})
    assert fine_tune(run, out="out", resume=True)["n_test"] == 6


@pytest.mark.parametrize(
    ("task", "column", "cells"),
    [
        ("classification", "label", ["a", "b", "c"]),
        ("regression", "target", ["0.123456789", "1e6", "-3"]),
        ("multilabel", "label", ["a", "b", "a|b"]),
    ],
)
@pytest.mark.slow
def test_it_resumes_exactly_from_its_dataset_csv(task, column, cells, run, monkeypatch):
    files = [save_image(f"{at}.png", image) for at, image in enumerate(patterns(range(45)))]
    lines = (f"{file},{cells[at % 3]}\n" for at, file in enumerate(files))
    Path("list.csv").write_text(f"path,{column}\n" + "".join(lines))
    settings = QUICK | {"max_steps": 4, "task": task, "from_scratch": True}
    whole = fine_tune(run, "list.csv", out="whole", **settings)
    stop_after(monkeypatch, 2)
    with pytest.raises(StoppedError):
        fine_tune(run, "list.csv", out="out", **settings)
    assert [row["split"] for row in rows_in("out/dataset.csv")].count("test") == whole["n_test"]
    assert fine_tune(run, out="out", resume=True) == whole | {"out": "out"}
    assert_same_weights("out/model.pt", "whole/model.pt")


@pytest.mark.slow
def test_it_launches_processes_itself_and_can_be_reported_on(run):
    assert fine_tune(run, out="out", n_gpu=2, **QUICK)["top1"] > 85
    assert call("feature_eval.report", "--ckpt", "out", "public=none") == 0
