from itertools import islice

import numpy as np
import pytest
import timm
import torch
import torchvision
from support import TINY, assert_same_weights, assert_similar_change, stop_after
from torch import nn

import simclr
from simclr.engine.batches import Batches, Sampler
from simclr.engine.clock import Clock, Schedule
from simclr.engine.distributed import World
from simclr.engine.replay import Replay
from simclr.engine.step import Step
from simclr.io.errors import StoppedError, UserError
from simclr.models.blocks import Cut

IMAGES = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))
REPLAYED = {key: TINY[key] for key in ("batch_size", "precision", "device")}
REPLAYED |= {"model.train_blocks": 1, "replay_passes": 3, "max_steps": 9, "monitor.enabled": False}


@pytest.fixture(scope="module")
def run(tmp_path_factory, shapes):
    """Its features come through its last layer alone, so it can be cut."""
    out = tmp_path_factory.mktemp("runs") / "last"
    return simclr.pretrain(TINY, data=shapes, out=out, max_steps=5, model={"readout": "last"})


def vit(pool):
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 8, "depth": 2, "num_heads": 2}
    return timm.models.VisionTransformer(**sizes, num_classes=0, global_pool=pool, init_values=1e-9)


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 4, 4, 4), nn.Conv2d(4, 4, 1)

    def forward(self, images):
        maps = self.first(images)
        return (self.last(maps) + maps).flatten(1)


def test_two_halves_give_the_whole_unless_something_passes_the_cut():
    for backbone in (vit("token"), torchvision.models.resnet18()):
        cut = Cut.before_last(1, backbone.eval(), IMAGES[:2])
        torch.testing.assert_close(cut.back(cut.front(IMAGES)), backbone(IMAGES))
    assert Cut.before_last(1, Skipping(), IMAGES[:2]) is None


def test_each_view_is_made_once_and_trained_on_in_every_pass(run, monkeypatch):
    batches, train = [], Step.__call__

    def noting(self, batch, *arguments):
        batches.append([tuple(row.ravel()[::7].tolist()) for row in batch.images.values])
        return train(self, batch, *arguments)

    monkeypatch.setattr(Step, "__call__", noting)
    simclr.pretrain(REPLAYED, fine_tune_from=run)
    first, *later = (sum(batches[at : at + 3], []) for at in (0, 3, 6))
    assert len(set(first)) == 48 and all(sorted(lap) == sorted(first) for lap in later)
    assert len({frozenset(batch) for batch in batches}) == 9


def test_no_image_meets_itself_in_a_replayed_batch():
    rows, world = torch.arange(8.0), World(torch.device("cpu"))
    fresh = Batches(Sampler(np.arange(8), 4, 0), lambda order: (rows[at] for at in order), rows)
    schedule = Schedule(24, None, fresh_fraction=0.25)
    clock, batches = Clock(schedule, torch.optim.SGD([torch.zeros(1)])), []
    for batch in islice(Replay(fresh, lambda images, *_: images, schedule, 99).after(0, world), 24):
        clock.tick(0)
        batches.append(batch)
    assert all(len(set(batch.labels.tolist())) == 4 for batch in batches)
    assert all(batch.images.values.ravel().tolist() == batch.labels.tolist() for batch in batches)


def test_a_first_pass_trains_as_a_run_without_replay_does(run):
    settings = REPLAYED | {"fine_tune_from": run, "optimizer": "sgd", "max_steps": 1}
    settings |= {"warmup_epochs": 0.1}
    found, expected = (
        simclr.pretrain(settings, replay_passes=passes, out=str(passes)) for passes in (2, 1)
    )
    assert_similar_change(run, found, expected, 0.1)


@pytest.mark.slow
def test_a_replay_resumes_exactly_in_either_part(run, monkeypatch):
    settings = REPLAYED | {"fine_tune_from": run, "micro_batch_size": 8}
    simclr.pretrain(settings, out="whole")
    for step in (2, 5):
        stop_after(monkeypatch, step)
        with pytest.raises(StoppedError):
            simclr.pretrain(settings, out="run", resume=True)
    simclr.pretrain(out="run", resume=True)
    assert_same_weights("run/encoder.pt", "whole/encoder.pt")


def test_a_time_budget_gives_the_fresh_steps_their_share():
    schedule = Schedule(None, 100, fresh_fraction=0.25, fresh_time_fraction=0.8)
    assert [schedule.progress(1, at) for at in (40, 80, 90, 100, 120)] == [0.125, 0.25, 0.625, 1, 1]


def test_what_cannot_be_replayed_is_refused(shapes):
    with pytest.raises(UserError, match="no block is frozen"):
        simclr.pretrain(TINY, data=shapes, replay_passes=2)
    with pytest.raises(UserError, match="Set replay_passes=1"):
        simclr.pretrain(REPLAYED, data=shapes, model=Skipping())
