"""Low-rank adapters, and the readout from four depths."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import patterns, saved
from torch.nn import functional as F

import simclr
from feature_eval import fine_tune, linear_probe
from simclr.models.blocks import Adapters
from simclr.models.loading import read_weights


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_merged_adapters_give_what_they_gave_beside_the_layers(kind, run, public):
    weights, images = read_weights(run if kind == "resnet" else public), torch.randn(3, 3, 32, 32)
    backbone = weights.build()[0].eval()
    before, adapters = backbone(images), Adapters(backbone, 4, images)
    assert torch.equal(backbone(images), before)
    for weight in adapters.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    merged = replace(weights, backbone=adapters.merged_into(backbone)).build()[0].eval()
    torch.testing.assert_close(merged(images), backbone(images), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(merged(images), before, atol=1e-3)
    assert not any(weight.requires_grad for weight in backbone.parameters())


@torch.no_grad()
def test_depths_are_the_pooled_hidden_states_in_every_thread(public):
    from transformers import AutoModel

    images = torch.randn(8, 3, 32, 32)
    output = AutoModel.from_pretrained(public)(images, output_hidden_states=True)
    patches = [F.layer_norm(each[:, 1:], [16]) for each in output.hidden_states[1:]]
    parts = [output.pooler_output, *(x for each in patches for x in (each.mean(1), each.amax(1)))]
    backbone, width = read_weights(public).with_readout("depths").build()
    with ThreadPoolExecutor(4) as threads:
        found = torch.cat(list(threads.map(backbone.eval(), images.split(1))))
    assert width == 5 * 16
    torch.testing.assert_close(found, torch.cat([F.normalize(x) for x in parts], dim=1))


def test_a_backbone_that_reads_depths_is_freed_without_the_garbage_collector(public):
    backbone = read_weights(public).with_readout("depths").build()[0]
    reference = weakref.ref(backbone)
    del backbone
    assert reference() is None


@pytest.mark.slow
def test_a_fine_tune_of_a_public_encoder_trains_adapters_and_saves_them_merged(public):
    data = patterns(range(90), side=32), np.arange(90) % 3
    settings = {"max_steps": 30, "precision": "fp32", "dataset": {"valid_size": 0}}
    found = fine_tune(public, data, out="tuned", **settings)
    content, first = saved("tuned/model.pt"), read_weights(public).backbone
    changed = [key for key, tensor in content["backbone"].items() if not tensor.equal(first[key])]
    assert content["settings"]["adapter_rank"] == 8 and "novelty" in content
    assert changed and all(".layer." in key and first[key].ndim == 2 for key in changed)
    again = linear_probe("tuned", data, out="again", score_only=True)
    assert again["loss"] == pytest.approx(found["loss"], abs=1e-3)


@pytest.mark.slow
def test_an_adapted_run_is_compared_with_its_start_at_the_size_of_its_makers(public):
    data = patterns(range(90), side=32), np.arange(90) % 3
    small = {"max_steps": 1, "batch_size": 8, "dataset": {"input_shape": (16, 16, 3)}}
    run = simclr.pretrain(data=data, out="run", fine_tune_from=public, precision="fp32", **small)
    start = linear_probe(run, data, out="ours", weight_decays=0.1)["baselines"]["start"]
    alone = linear_probe(public, data, out="theirs", weight_decays=0.1, baselines=False)
    assert start["name"].endswith("at 32 px") and start["loss"] == pytest.approx(alone["loss"])
