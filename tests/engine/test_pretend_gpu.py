"""Pretraining on a pretend CUDA device, which fails wherever devices are mixed."""

from functools import partial

import numpy as np
import pytest
import torch
from pretend_gpu import CUDA, DeviceError, pretend_gpu
from support import TINY, assert_similar_change, patterns, stop_after

import simclr
from simclr.augment.parameters import ViewParameters
from simclr.config.schema import ResolvedTraining, TrainingSettings
from simclr.engine.clock import total_steps
from simclr.engine.distributed import World
from simclr.engine.planning import Workload, resolve
from simclr.io.errors import StoppedError, UserError
from simclr.models.encoder import Encoder
from simclr.models.loading import read_weights
from simclr.training.auto import default_epochs

IMAGES = patterns(range(24)), np.arange(24) % 3
ON_CPU = TINY | {"model.base_model": "resnet_small", "max_steps": 2, "batch_size": 8}
ON_GPU = ON_CPU | {"device": "auto"}
UNMONITORED = {"monitor.enabled": False, "dataset.valid_size": 0}


@pytest.fixture
def gpu():
    with pretend_gpu() as counts:
        yield counts


def test_it_refuses_what_cuda_refuses(gpu):
    here, there = torch.ones(3), torch.ones(3, device=CUDA)
    index = torch.tensor([0, 1])
    assert (there * here[0])[index].device == CUDA and there.cpu().numpy().sum() == 3
    for mistake in (
        lambda: there.exp() + here,
        lambda: there.numpy(),
        lambda: here[index.cuda()],
        lambda: torch.nn.Linear(3, 1).to(CUDA)(here),
        lambda: torch.rand(1, device=CUDA, generator=torch.Generator()),
        lambda: torch.save({"weights": [there]}, "file.pt"),
    ):
        with pytest.raises(DeviceError):
            mistake()


def test_a_missing_move_fails_a_run(gpu, monkeypatch):
    monkeypatch.setattr(ViewParameters, "to", lambda self, device: self)
    with pytest.raises(DeviceError):
        simclr.pretrain(ON_GPU | UNMONITORED, data=IMAGES)


@pytest.mark.slow
def test_a_run_stops_resumes_and_ends_as_on_the_cpu(monkeypatch):
    plain = {"optimizer": "sgd", "dataset.valid_size": 0.2}
    with pretend_gpu() as counts:
        stop_after(monkeypatch, 1)
        with pytest.raises(StoppedError):
            simclr.pretrain(ON_GPU | plain, data=IMAGES, out="run")
        found = simclr.pretrain(ON_GPU | plain, data=IMAGES, out="run", resume=True)
        assert not simclr.load_encoder(found).cuda().embed(IMAGES[0]).is_cuda
    start = simclr.pretrain(ON_CPU | plain, data=IMAGES, learning_rate=1e-30)
    assert counts["calls"] > 100
    assert_similar_change(start, found, simclr.pretrain(ON_CPU | plain, data=IMAGES), 0.01)


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "auto", "augment.quarter_turns": True, "augment.blur_probability": 0.5},
        {"optimizer": "muon", "micro_batch_size": 4, "loss.positives": "labels"},
        {"optimizer": "lars", "clip_grad_norm": 1, "dataset.cache": False},
        {"augment": lambda x: x.flip(2), "loss": simclr.NTXentLoss()},
    ],
    ids=["views", "micro-batches", "streamed", "custom-parts"],
)
def test_each_path_keeps_to_the_device(settings, gpu):
    simclr.pretrain(ON_CPU | UNMONITORED, data=IMAGES, **{"device": "auto"} | settings)
    assert gpu["calls"] > 100


@pytest.mark.slow
def test_so_does_a_run_with_frozen_blocks(gpu):
    run = simclr.pretrain(ON_CPU | UNMONITORED, data=IMAGES, model={"readout": "last"})
    frozen = {"model.train_blocks": 1, "max_steps": 4}
    simclr.pretrain(ON_GPU | UNMONITORED | frozen, data=IMAGES, fine_tune_from=str(run))
    assert gpu["calls"] > 100


def test_a_gpu_is_not_taken_unless_gpu_ids_names_it(gpu, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(UserError, match="names 1 of the 2 GPUs.*gpu_ids=null"):
        simclr.pretrain(ON_GPU, data=IMAGES, gpu_ids=[0])


def test_fp32_is_not_rounded_to_tf32_and_the_setting_is_put_back(gpu):
    seen = set()

    def loss(z_a, z_b):
        seen.add((torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32))
        return (z_a - z_b).square().mean()

    simclr.pretrain(ON_GPU | UNMONITORED, data=IMAGES, loss=loss)
    assert seen == {(False, False)} and torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("device", "images", "batch", "steps"),
    [
        ("cuda", 1_000, 512, 1_000),
        ("cuda", 5_000, 512, 2_000),
        ("cuda", 51_200, 512, 10_000),
        ("cuda", 10**8, 256, 20_000),
        ("mps", 10_000, 128, 2_340),
        ("cpu", 100, 100, 200),
        ("cpu", 10**7, 128, 547),
    ],
)
def test_the_default_length_is_bounded_on_both_sides(device, images, batch, steps):
    epochs = partial(default_epochs, images, torch.device(device), "fp32")
    work = Workload(None, None, images, batch, 0.1, epochs)
    given = TrainingSettings(optimizer="adam", precision="fp32", micro_batch_size=8, compile=False)
    settled = resolve(ResolvedTraining, given, work, World(torch.device("cpu")))
    assert total_steps(settled, images // batch) == pytest.approx(steps, rel=0.01)


def test_a_frozen_encoder_halves_its_batch_when_memory_runs_out(run, gpu, monkeypatch):
    frozen, forward = (
        Encoder(read_weights(run)).to(CUDA).infer,
        Encoder.forward,
    )
    images, sizes = torch.randn(9, 3, 16, 16).to(CUDA), []
    expected = frozen(images).cpu()

    def in_little_memory(self, images):
        sizes.append(len(images))
        if len(images) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(self, images)

    monkeypatch.setattr(Encoder, "forward", in_little_memory)
    for _ in range(2):
        torch.testing.assert_close(frozen(images).cpu(), expected, atol=1e-4, rtol=1e-4)
    assert sizes == [9, 4, 4, 1, 4, 4, 1]
