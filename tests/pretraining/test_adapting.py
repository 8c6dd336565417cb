import shutil

import pytest
import torch
import torchvision
from support import assert_same_weights, saved, stop_after
from torch import nn

import simclr
from feature_eval import knn_probe, linear_probe
from simclr.config.schema import ResolvedTraining
from simclr.engine.optimizers import build_optimizer
from simclr.engine.step import _convert_to_sync_batch_norm
from simclr.io.errors import StoppedError, UserError
from simclr.models.blocks import freeze_all_but

QUICK = {"batch_size": 16, "precision": "fp32", "device": "cpu", "max_steps": 4}
SETTLED = {"epochs": 1, "batch_size": 4, "micro_batch_size": 4, "compile": False}
SETTLED |= {"learning_rate": 0.1, "weight_decay": 0.1, "precision": "fp32", "optimizer": "adam"}


def transformer():
    return torchvision.models.VisionTransformer(16, 4, 3, 2, 8, 8, num_classes=6)


def trained(backbone, blocks, side):
    freeze_all_but(backbone, blocks, torch.zeros(2, 3, side, side))
    return [name for name, weight in backbone.named_parameters() if weight.requires_grad]


def test_the_last_blocks_and_what_follows_them_are_trained():
    resnet = torchvision.models.resnet18()
    expected = ("layer3.1.", "layer4.", "fc.")
    assert trained(resnet, 3, 32) == [
        n for n, _ in resnet.named_parameters() if n.startswith(expected)
    ]
    vit = transformer()
    expected = ("encoder.layers.encoder_layer_2.", "encoder.ln.", "heads.")
    assert trained(vit, 1, 16) == [n for n, _ in vit.named_parameters() if n.startswith(expected)]
    plain = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.Flatten())
    assert trained(plain, 1, 4) == ["2.weight", "2.bias"]
    with pytest.raises(UserError, match="has 3 blocks"):
        trained(transformer(), 4, 16)


@pytest.mark.slow
def test_the_rest_keeps_its_weights_and_statistics_through_a_resume(run, monkeypatch):
    settings = QUICK | {"fine_tune_from": run, "model.train_blocks": 1, "micro_batch_size": 8}
    whole = simclr.pretrain(settings, out="whole")
    before, after = (saved(each / "encoder.pt")["backbone"] for each in (run, whole))
    changed = {key.split(".")[0] for key in before if not torch.equal(before[key], after[key])}
    assert changed == {"expansion"}
    stop_after(monkeypatch, 2)
    with pytest.raises(StoppedError):
        simclr.pretrain(settings, out="run")
    simclr.pretrain(out="run", resume=True)
    assert_same_weights("run/encoder.pt", "whole/encoder.pt")
    first = saved("run/encoder.pt")["start"]["changed"]
    torch.testing.assert_close(after | first, before, rtol=0, atol=0)


def test_frozen_blocks_are_out_of_the_backward_pass_and_thaw_afterwards(shapes):
    model, needed = nn.Sequential(nn.Conv2d(3, 2, 4, 4), nn.Flatten(), nn.Linear(32, 8)), set()
    model[0].register_forward_hook(lambda _, __, maps: needed.add(maps.requires_grad))
    simclr.pretrain(QUICK | {"model.train_blocks": 1}, data=shapes, model=model)
    assert needed == {False} and all(weight.requires_grad for weight in model.parameters())
    with pytest.raises(UserError, match="random weights"):
        simclr.pretrain(QUICK | {"model.train_blocks": 1}, data=shapes)


def test_frozen_statistics_stay_frozen_when_they_are_shared_between_gpus():
    network = simclr.ResNetSimCLR("resnet_small", width=8)
    network.frozen_modules = freeze_all_but(network.backbone, 1, torch.zeros(2, 3, 16, 16))
    _convert_to_sync_batch_norm(network)
    backbone = network.train().backbone
    assert (backbone.stem[2].training, backbone.expansion[2].training) == (False, True)


def test_tokens_and_positions_get_no_decay_and_no_muon():
    vit, settings = transformer(), ResolvedTraining(**SETTLED | {"optimizer": "muon"})
    matrices, others = build_optimizer([(vit, 0.1)], settings).param_groups
    names = {weight: name for name, weight in vit.named_parameters()}
    assert {names[w] for w in others["params"] if w.ndim > 1} == {
        "class_token",
        "encoder.pos_embedding",
    }
    assert (matrices["weight_decay"], others["weight_decay"], others["matrices"]) == (0.1, 0, False)


def test_an_optimizer_that_kept_them_among_the_matrices_still_loads():
    vit = transformer()
    groups = [
        {
            "params": [w for w in vit.parameters() if (w.ndim > 1) == is_matrix],
            "matrices": is_matrix,
        }
        for is_matrix in (True, False)
    ]
    earlier, now = (
        torch.optim.AdamW(groups),
        build_optimizer([(vit, 0.1)], ResolvedTraining(**SETTLED)),
    )
    for weight in vit.parameters():
        weight.grad = torch.randn_like(weight)
    earlier.step()
    now.load_state_dict(earlier.state_dict())
    assert len(now.state) == len(earlier.state) - 2
    for weight, state in now.state.items():
        assert torch.equal(state["exp_avg"], earlier.state[weight]["exp_avg"])
    now.step()


@pytest.mark.slow
def test_a_run_is_compared_with_the_weights_that_it_started_from(run, capsys):
    shutil.copytree(run, "first")
    second = simclr.pretrain(QUICK, fine_tune_from="first", out="second")
    torch.save(saved(second / "encoder.pt") | {"start": None}, "by-name.pt")  # as the first release
    expected = knn_probe("first", out="expected", baselines=False)["loss"]
    by_name = knn_probe("by-name.pt", out="by-name")
    shutil.rmtree("first")
    for found in (knn_probe(second), by_name):
        assert found["baselines"]["start"]["loss"] == pytest.approx(expected, rel=1e-5)
        assert found["loss"] != pytest.approx(expected, rel=1e-5)
    assert "starting weights" in capsys.readouterr().out
    assert "start" not in linear_probe("by-name.pt", weight_decays=1)["baselines"]
    assert "cannot be compared with the weights that it started from" in capsys.readouterr().err
