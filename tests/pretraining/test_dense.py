"""`--config backbone`: the dense loss, and exports that other tools load."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from pretend_gpu import pretend_gpu
from support import (
    TINY,
    assert_same_weights,
    call,
    metrics,
    patterns,
    refusal,
    stop_after,
)
from torch import nn
from torch.nn import functional as F
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import simclr
from simclr.augment.parameters import SHARED_PLACES
from simclr.export import export_encoder
from simclr.guided import values_at
from simclr.io.errors import StoppedError, UserError
from simclr.models import Architecture, Weights, build_backbone
from simclr.models.weights import Kind
from simclr.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Pixels, Preprocessing
from simclr.training.teacher import TeacherTargets

QUICK = {"max_steps": 2, "batch_size": 4, "precision": "fp32", "monitor.enabled": False}
QUICK |= {"dataset.valid_size": 0, "device": "cpu"}
IMAGES = patterns(range(16), side=64)
SMALL = ["backbone", QUICK, TINY, {"model.base_model": "resnet_small", "fine_tune_from": None}]


@given(st.integers(0, 1000), st.integers(2, 4))
def test_a_place_shows_the_same_pixel_in_its_image_and_in_every_view(seed, count):
    y, x = np.mgrid[:48, :64]
    ramps = torch.tensor(np.stack([y / 64, x / 64, 0 * x], axis=2)[None].repeat(3, 0)).float()
    geometry = {"crop_scale": (0.5, 0.8), "vertical_flip_probability": 0.5, "quarter_turns": True}
    views = simclr.PairedViews(32, count, s=0, grey_probability=0, **geometry)
    pixels = Pixels(ramps, torch.tensor([[0.0, 1.0]] * 3), np.array([[48, 64]] * 3))
    in_view, in_image = views.places(pixels, (seed,), 5).flatten(0, 1).chunk(2, dim=2)
    shown = values_at(views.make(pixels, (seed,), 5), in_view)
    assert (shown[..., :2] - in_image * torch.tensor([48 / 64, 1])).abs().max() < 1 / 64
    shared = shown[:, :SHARED_PLACES, :2].unflatten(0, (3, count))
    assert (shared - shared[:, :1]).abs().max() < 1 / 64 and shared.std(dim=2).min() > 0.02


def test_values_are_interpolated_as_grid_sample_does():
    torch.manual_seed(0)
    maps, places = torch.randn(2, 5, 3, 7), torch.rand(2, 30, 2) * 1.4 - 0.2
    grid = 2 * places.flip(2)[:, None] - 1
    expected = F.grid_sample(maps, grid, padding_mode="border", align_corners=False)
    torch.testing.assert_close(values_at(maps, places), expected[:, :, 0].mT)


@pytest.mark.slow
def test_the_dense_loss_falls_resumes_exactly_and_combines_with_a_teacher(run, monkeypatch):
    settings = {"data": IMAGES, "max_steps": 25, "teacher": run, "loss.teacher_weight": 2}
    whole = simclr.pretrain(SMALL, out="whole", **settings)
    losses = metrics(whole, "dense_loss")
    assert losses[25] < 0.8 * losses[1]
    similarities = metrics(whole, "teacher_similarity")
    assert similarities[25] > similarities[1] + 0.2
    stop_after(monkeypatch, 20)
    with pytest.raises(StoppedError):
        simclr.pretrain(SMALL, out="parts", **settings)
    simclr.pretrain(data=IMAGES, out="parts", resume=True)
    assert_same_weights("whole/encoder.pt", "parts/encoder.pt")
    with pretend_gpu():
        assert simclr.pretrain(SMALL, data=IMAGES, device="auto", teacher=run).exists()


def test_a_teacher_that_crops_gives_the_patches_of_whole_images(published):
    images = np.zeros((8, 64, 88, 3), np.uint8)
    images[::2, :, :8] = 255  # a central crop would cut this off
    images[:, 32, 44] = np.arange(8)[:, None]
    out = simclr.pretrain(SMALL, data=images, teacher="hf:some/model", teacher_side=128)
    targets = TeacherTargets.load(out)
    marked = torch.from_numpy(targets.rows % 2 == 0)
    change = (targets.features[marked].mean(dim=0) - targets.features[~marked].mean(dim=0)).float()
    by_column = change.norm(dim=(0, 1))
    assert len(by_column) == 4 and by_column[0] > 3 * by_column[-1]


def test_batch_norm_ends_with_the_statistics_of_whole_images():
    settings = {"input_shape": (32, 32, 3)}
    encoder = simclr.load_encoder(simclr.pretrain(SMALL, data=IMAGES, dataset=settings))
    inputs = encoder.preprocessing.normalise_(torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255)
    *before, norm, _ = encoder.backbone.stem
    variance, mean = torch.var_mean(nn.Sequential(*before)(inputs), dim=(0, 2, 3))
    torch.testing.assert_close((norm.running_mean, norm.running_var), (mean, variance))


@pytest.fixture
def published(monkeypatch):
    """A hub whose every model is an untrained ResNet-18. It lists what it is asked for."""
    architecture, asked = Architecture("resnet18"), []
    preprocessing = Preprocessing((224, 224, 3), IMAGENET_MEAN, IMAGENET_STD)
    torch.manual_seed(0)
    state = build_backbone(architecture)[0].state_dict()
    weights = Weights(architecture, preprocessing, state, kind=Kind.PUBLIC)
    monkeypatch.setattr("simclr.models.loading.read_hub", lambda x: asked.append(x) or weights)
    return asked


@pytest.mark.slow
def test_the_export_loads_whole_into_a_unet_and_a_detector(published, capsys):
    smp = pytest.importorskip("segmentation_models_pytorch")
    run = simclr.pretrain(["backbone", QUICK], data=IMAGES[..., 0], out="run")
    printed = capsys.readouterr().out
    assert published == ["timm:resnet18.a1_in1k", "hf:facebook/dinov2-small"]
    assert "torchvision, detectron2, transformers" in printed
    (line,) = (x.split()[2:] for x in printed.splitlines() if "simclr.export" in x)
    assert call(*line) == 0 and "It takes normalised images" in capsys.readouterr().out

    assert torch.load("run/backbone.pth")["bn1.running_var"].equal(torch.ones(64))  # as published
    images = torch.randn(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))
    ours = simclr.load_encoder(run).feature_maps(images)
    unet = smp.Unet("resnet18", encoder_weights=None, classes=3).eval()
    unet.encoder.load_state_dict(torch.load("run/backbone.pth"), strict=True)
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=5)
    detector = FasterRCNN(backbone, 3).eval()
    detector.backbone.body.load_state_dict(torch.load("run/backbone.pth"), strict=True)
    for theirs in (unet.encoder(images)[2:], list(detector.backbone.body(images).values())):
        torch.testing.assert_close(theirs, ours, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_from_nothing_it_is_still_a_stock_network_for_rgb_images(published, capsys):
    run = simclr.pretrain(["backbone", QUICK], data=IMAGES[..., 0], fine_tune_from=None)
    encoder = simclr.load_encoder(run)
    assert not published and encoder.backbone.conv1.weight.shape == (64, 3, 7, 7)
    assert encoder.preprocessing.mean == IMAGENET_MEAN
    simclr.pretrain(QUICK, data=IMAGES, model={"base_model": "resnet18"}, dry_run=True)
    assert "only safetensors and onnx" in capsys.readouterr().out


def test_a_backbone_of_ones_own_is_trained_in_place():
    stages = [nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.SiLU()) for a, b in [(3, 4), (4, 8)]]
    model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    before = stages[0][0].weight.clone()
    run = simclr.pretrain(["backbone", QUICK], data=IMAGES, model=model)
    assert metrics(run, "dense_loss") and not stages[0][0].weight.equal(before)
    with pytest.raises(UserError, match="set loss.dense_weight=0"):
        simclr.pretrain(["backbone", QUICK], data=IMAGES, model=model, augment=lambda x: x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "config"),
    [("resnet18", (18, 64, 1, 64)), ("resnext50_32x4d", (50, 256, 32, 4))],
)
def test_detectron2_gets_the_names_that_its_own_converter_gives(name, config, capsys):
    architecture = Architecture(name)
    state = build_backbone(architecture)[0].state_dict()
    preprocessing = Preprocessing((32, 32, 3), IMAGENET_MEAN, IMAGENET_STD)
    export_encoder(
        simclr.Encoder(Weights(architecture, preprocessing, state)), "detectron2", "r.pkl"
    )
    found = pickle.loads(Path("r.pkl").read_bytes())
    assert found["matching_heuristics"] and len(found["model"]) == len(state)
    names = {
        "conv1.weight": "stem.conv1.weight",
        "bn1.running_var": "stem.conv1.norm.running_var",
        "layer1.1.conv2.weight": "res2.1.conv2.weight",
        "layer4.1.bn2.bias": "res5.1.conv2.norm.bias",
        "layer2.0.downsample.0.weight": "res3.0.shortcut.weight",
        "layer3.0.downsample.1.running_mean": "res4.0.shortcut.norm.running_mean",
    }
    for ours, theirs in names.items():
        assert np.array_equal(found["model"][theirs], state[ours])
    lines = yaml.safe_load(capsys.readouterr().out.partition("config:\n")[2])
    assert (*lines["MODEL"]["RESNETS"].values(),) == (*config, False)
    assert lines["MODEL"]["PIXEL_MEAN"] == [123.675, 116.28, 103.53]
    assert lines["MODEL"]["PIXEL_STD"] == [58.395, 57.12, 57.375]


def test_mistakes_are_refused(run, capsys):
    words = "--config", "backbone", "model.base_model=resnet_small"
    assert "Set fine_tune_from=null" in refusal(capsys, "simclr", *words)
    words = "--ckpt", run, "--format", "detectron2", "--out", "r.pkl"
    assert "--config backbone sets these" in refusal(capsys, "simclr.export", *words)
