"""The step as a GPU would take it. The meta device holds no values, so reading one fails."""

from functools import partial

import numpy as np
import pytest
import torch
from support import TINY, assert_similar_change

import simclr
from feature_eval.core.tasks.kinds import Classification
from feature_eval.core.tasks.task import TargetScale
from feature_eval.train.supervised import Supervised
from simclr.augment.views import PairedViews
from simclr.config.schema import (
    PretrainSettings,
    ResolvedAugment,
    ResolvedTraining,
    TrainingSettings,
)
from simclr.engine import devices, planning, precision
from simclr.engine.distributed import World
from simclr.engine.method import Batch
from simclr.engine.optimizers import build_optimizer
from simclr.engine.step import Step
from simclr.engine.training import Training, memory_format
from simclr.io.errors import UserError
from simclr.preprocessing import Pixels, Preprocessing
from simclr.training.custom_parts import CustomParts
from simclr.training.plan import make_views

META, IMAGES = torch.device("meta"), 6
SETTLED = {"epochs": 1, "batch_size": IMAGES, "micro_batch_size": IMAGES, "compile": False}
SETTLED |= {"learning_rate": 0.1, "weight_decay": 0.1, "precision": "fp32", "optimizer": "adam"}


@pytest.fixture
def step_on_meta(monkeypatch):
    monkeypatch.setattr(precision, "autocast", lambda *_: torch.autocast("cpu", enabled=False))

    def take(method, views=2, **settings):
        settings = ResolvedTraining(**SETTLED | settings)
        augment = ResolvedAugment(
            views=views, view_scale=0.75, blur_probability=0.5, quarter_turns=1
        )
        maker = PairedViews.from_settings(
            augment, 1, Preprocessing((16, 16, 3), (0.5,) * 3, (0.2,) * 3)
        )
        optimizer = build_optimizer([(method.to(META), 0.1)], settings)
        values = torch.empty(IMAGES, 20, 20, 3, dtype=torch.uint8, device=META)
        pixels = Pixels(values, torch.empty(IMAGES, 2, device=META), np.full((IMAGES, 2), 20))
        labels = torch.empty(IMAGES, dtype=torch.int64, device=META)
        one = isinstance(method, Supervised)
        views = maker.make if one else partial(make_views, [maker])
        step = Step(Training(settings, method, optimizer, None, views, dict, {}), World(META))
        return step(Batch(1, pixels, labels, slice(0, IMAGES)), is_logged=False)

    return take


def contrastive(pair_loss=None, **settings):
    network = simclr.ResNetSimCLR("resnet_small", stem="small", width=8)
    return CustomParts(loss=pair_loss).build_method(network, PretrainSettings(loss=settings))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer": "sgd", "clip_grad_norm": 1},
        {"optimizer": "lars"},
        {"optimizer": "muon", "micro_batch_size": 4},
    ],
    ids=str,
)
def test_a_step_reads_no_value_and_has_fixed_shapes(settings, step_on_meta):
    assert step_on_meta(contrastive(), **settings)["train_loss"].is_meta


def test_nor_does_the_tiled_loss_or_a_fine_tune(step_on_meta, monkeypatch):
    monkeypatch.setattr("simclr.loss._GPU_TILE", 30)
    assert step_on_meta(contrastive(positives="labels"))["train_loss"].is_meta
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(432, 2))
    method = Supervised(network, Classification(["a", "b"]), TargetScale(), None)
    assert step_on_meta(method, views=1)["train_loss"].is_meta


@pytest.mark.parametrize(
    "loss", [lambda a, b: a.sum() * b.sum().item(), lambda a, b: a[b > 0].sum()]
)
def test_a_read_or_a_shape_that_depends_on_values_would_fail_there(loss, step_on_meta):
    with pytest.raises((RuntimeError, NotImplementedError), match="(?i)meta|data-dependent"):
        step_on_meta(contrastive(loss))


@pytest.mark.parametrize("name", ["adam", "sgd", "lars", "muon"])
def test_an_overflow_in_fp16_is_skipped_without_a_read(name, monkeypatch):
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(4, 3), torch.randn(5, 4)
    optimizer = build_optimizer(
        [(model, 0.1)], ResolvedTraining(**SETTLED | {"optimizer": name, "precision": "fp16"})
    )
    scaling = precision.Precision(optimizer, torch.device("cpu"), "fp16")
    monkeypatch.setattr(torch.amp.GradScaler, "_maybe_opt_step", None)  # which reads
    for factor in (float("inf"), 1, float("nan"), 1):
        before = [weight.clone() for weight in model.parameters()]
        optimizer.zero_grad()
        scaling.backward(factor * model(inputs).square().mean(), is_last=True)
        scaling.step()
        for old, new in zip(before, model.parameters(), strict=True):
            assert new.isfinite().all() and torch.equal(old, new) == (factor != 1)


def test_the_run_reads_values_only_on_the_steps_that_it_logs(shapes, monkeypatch):
    reads = []
    for name in ("item", "__float__", "__int__", "__bool__"):
        stock = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, f=stock: reads.append(1) or f(self))

    def count(steps):
        reads.clear()
        rarely = {"log_every_n_steps": 100, "eval_every_n_epochs": 100}
        # An Adam that is not fused reads its count of steps, which it keeps on the host.
        simclr.pretrain(TINY, data=shapes, max_steps=steps, optimizer="adam", **rarely)
        return len(reads)

    count(1)  # fills the image cache, which reads a seed
    assert count(3) == count(9)


def test_the_comparison_with_a_cpu_notices_a_run_that_never_steps(shapes, monkeypatch):
    settings = TINY | {"max_steps": 2, "monitor.enabled": False}
    start, end = (simclr.pretrain(settings, data=shapes, learning_rate=x) for x in (1e-30, 0.01))
    assert_similar_change(start, end, end, 0.5)
    monkeypatch.setattr(precision.Precision, "step", lambda _: None)
    with pytest.raises(AssertionError):
        assert_similar_change(start, simclr.pretrain(settings, data=shapes), end, 0.5)


@pytest.mark.parametrize("theirs", ["none", "ieee", "tf32"])
def test_full_float32_agrees_with_a_program_that_uses_the_newer_switch(theirs):
    convolutions = torch.backends.cudnn.conv
    before, convolutions.fp32_precision = convolutions.fp32_precision, theirs
    try:
        with devices.full_float32():
            assert convolutions.fp32_precision != "tf32"
        assert convolutions.fp32_precision == theirs
    finally:
        convolutions.fp32_precision = before


def test_mps_keeps_the_usual_layout():
    layouts = [memory_format(torch.device(name), False) for name in ("mps", "cuda")]
    assert layouts == [torch.contiguous_format, torch.channels_last]


def test_a_machine_that_cannot_compile_says_so_before_the_run(shapes, monkeypatch, capsys):
    def without_a_compiler(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch, "compile", without_a_compiler)
    with pytest.raises(UserError, match="C compiler.*compile=false"):
        simclr.pretrain(TINY, data=shapes, compile=True)
    long_run = TrainingSettings(epochs=None, max_minutes=60)
    assert not planning._is_compiled(long_run, None, World(torch.device("cuda")))
    assert "so the run is not compiled" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("processor", "has_instructions", "has_amx", "chosen"),
    [
        ("AuthenticAMD", True, False, "bf16"),
        ("AuthenticAMD", False, False, "fp32"),
        ("GenuineIntel", True, True, "bf16"),
        ("GenuineIntel", True, False, "fp32"),
    ],
)
def test_a_cpu_gets_bf16_only_where_it_is_faster(
    processor, has_instructions, has_amx, chosen, monkeypatch
):
    monkeypatch.setattr(devices, "_processor", lambda: processor)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_instructions)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: has_amx)
    assert devices.choose_precision("auto", torch.device("cpu")) == chosen
