import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    assert_same_weights,
    finish,
    metrics,
    patterns,
    refusal,
    saved,
    start,
    stop_after,
    weights_of,
)
from torch import nn
from torchvision.transforms import v2

import simclr
from feature_eval import extract_features, knn_probe, linear_probe
from simclr.export import export_encoder
from simclr.io.errors import StoppedError, UserError

QUICK = {"batch_size": 15, "precision": "fp32", "device": "cpu", "max_steps": 3}
PLAIN = QUICK | {"optimizer": "sgd", "momentum": 0, "learning_rate": 0.1, "log_every_n_steps": 1}


class Network(nn.Module):
    """It relies on the usual memory layout, and has a weight that it never uses."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm = nn.Conv2d(3, 8, 3, 2, 1), nn.GroupNorm(2, 8)
        self.unused = nn.Parameter(torch.arange(3.0))

    def forward(self, images):
        maps = nn.functional.adaptive_avg_pool2d(self.norm(self.conv(images)).abs(), 2)
        return maps.view(len(maps), -1)


def distance(z_a, z_b):
    return (z_a - z_b).square().mean() - z_a.std(dim=0).mean()


def parts():
    noisy = v2.Compose([v2.RandomResizedCrop(12), lambda x: x + 0.1 * np.random.rand()])
    return {"model": Network(), "augment": noisy, "loss": distance}


# The head's BatchNorm would tell a piece of a batch from the whole.
WITHOUT_NORM = PLAIN | {"model.head_norm": False}


def test_a_step_is_that_of_a_plain_loop():
    images, model = patterns(range(15)), Network()
    settings = WITHOUT_NORM | {"max_steps": 1, "weight_decay": 0, "dataset.valid_size": 0}
    seen = []

    def augment(image):
        seen.append(image)
        return 1 - image

    def loss(z_a, z_b):
        return (z_a @ z_b.T).logsumexp(dim=1).mean()

    before = simclr.pretrain(settings, data=images, model=Network(), learning_rate=1e-30)
    run = simclr.pretrain(settings, data=images, model=model, augment=augment, loss=loss)

    twin = simclr.ResNetSimCLR(Network(), image_size=(16, 16), head_norm=False)
    twin.head.load_state_dict(saved(before / "encoder.pt")["head"])
    stated = saved(run / "encoder.pt")["preprocessing"]
    inputs = 1 - torch.from_numpy(images).permute(0, 3, 1, 2).contiguous() / 255
    z = twin(v2.functional.normalize(inputs, stated["mean"], stated["std"]))[1]
    expected = loss(z, z)
    expected.backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    assert metrics(run, "train_loss")[1] == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(model.state_dict(), twin.backbone.state_dict())
    assert all(x.shape == (3, 16, 16) and 0 <= x.min() <= x.max() <= 1 for x in seen)


def test_our_own_loss_as_a_callable_changes_nothing(shapes):
    settings = PLAIN | {"model.width": 8, "augment.views": 2}
    own = simclr.pretrain(settings, data=shapes, loss=simclr.NTXentLoss(0.3))
    stock = simclr.pretrain(settings, data=shapes, loss={"temperature": 0.3})
    for name in ("train_loss", "validation_loss"):
        assert metrics(own, name) == pytest.approx(metrics(stock, name), rel=1e-4)
    assert metrics(stock, "chance_loss") and not metrics(own, "chance_loss")


@pytest.mark.slow
def test_they_resume_exactly_and_never_without_a_part(shapes, monkeypatch):
    whole = simclr.pretrain(QUICK, data=shapes, **parts())
    assert metrics(whole, "knn_top1") and metrics(whole, "validation_loss")
    stop_after(monkeypatch, 2)
    with pytest.raises(StoppedError):
        simclr.pretrain(QUICK, data=shapes, out="run", **parts())
    with pytest.raises(UserError, match=r"Give it again, as simclr.pretrain\(model="):
        simclr.pretrain(out="run", resume=True)
    with pytest.raises(UserError, match="own_parts"):
        simclr.pretrain(out="run", resume=True, model=Network())
    with pytest.raises(UserError, match="Give it again"):
        simclr.pretrain(whole / "config.yaml")
    for _ in range(2):  # the second finds it finished
        given = parts()
        simclr.pretrain(out="run", resume=True, **given)
        torch.testing.assert_close(
            given["model"].state_dict(), saved(whole / "encoder.pt")["backbone"], rtol=0, atol=0
        )
    assert_same_weights("run/encoder.pt", whole / "encoder.pt")


@pytest.mark.parametrize(
    "split",
    [{"micro_batch_size": 4}, pytest.param({"n_gpu": 2}, marks=pytest.mark.slow)],
    ids=["passes", "processes"],
)
@pytest.mark.slow
def test_a_split_batch_trains_alike(split, shapes):
    settings, one, several = WITHOUT_NORM | {"augment.views": 3}, parts(), parts()
    runs = [
        simclr.pretrain(settings, data=shapes, **one),
        simclr.pretrain(settings | split, data=shapes, **several),
    ]
    torch.testing.assert_close(*(weights_of(run / "encoder.pt") for run in runs))
    torch.testing.assert_close(one["model"].state_dict(), several["model"].state_dict())
    assert not torch.equal(one["model"].conv.weight, Network().conv.weight)


def test_the_views_set_the_size_and_see_the_whole_image():
    wide, shapes_seen = patterns(range(20), side=48)[:, :24], set()

    def crop(image):
        shapes_seen.add(tuple(image.shape))
        return v2.RandomResizedCrop(16)(image)

    run = simclr.pretrain(QUICK, data=wide, model=Network(), augment=crop)
    assert saved(run / "encoder.pt")["preprocessing"]["input_shape"] == (16, 16, 3)
    assert (3, 24, 48) in shapes_seen
    run = simclr.pretrain(QUICK, data=wide, model=Network(), augment=v2.RandomHorizontalFlip())
    assert saved(run / "encoder.pt")["preprocessing"]["input_shape"] == (24, 24, 3)


def test_an_augment_that_normalises_is_refused(shapes):
    noisy = v2.Compose([v2.RandomResizedCrop(16), v2.GaussianNoise(clip=False)])
    simclr.pretrain(QUICK, data=shapes, model=Network(), augment=noisy, dry_run=True)
    augment = v2.Compose([noisy, v2.Normalize([0.45] * 3, [0.22] * 3)])
    with pytest.raises(ValueError, match="ends in a Normalize"):
        simclr.pretrain(QUICK, data=shapes, model=Network(), augment=augment, dry_run=True)


@pytest.mark.slow
def test_a_script_without_a_main_guard_launches_processes():
    np.save("images.npy", patterns(range(200)))
    call = f"simclr.pretrain({QUICK}, data=numpy.load('images.npy'), n_gpu=2, out='run')"
    Path("train.py").write_text(f"import numpy, simclr\n{call}\n")
    assert "x 2 processes" in finish(start("train.py"))


def with_its_own_generator():
    generator = np.random.default_rng(0)
    return lambda image: image * generator.uniform()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model": nn.Conv2d(3, 4, 3)}, r"gives \[2, 4, 14, 14\].*\[N, D\]"),
        ({"model": nn.Conv2d(5, 4, 3)}, "cannot take images of 16 x 16 x 3"),
        ({"model": Network}, "must be an nn.Module"),
        ({"augment": lambda image: [image, image]}, "gives a list, but must give one view"),
        ({"augment": lambda image: image.convert("L")}, "augment fails on a float tensor"),
        ({"augment": lambda x: x[:, : int(torch.randint(4, 16, ()))]}, "several sizes"),
        ({"augment": with_its_own_generator(), "micro_batch_size": 4}, "each view twice"),
        ({"loss": simclr.NTXentLoss}, "loss is a class"),
        ({"loss": nn.Bilinear(128, 128, 1)}, "loss has weights"),
        ({"loss": lambda z_a, z_b: z_a - z_b}, r"loss gives \[\d+, 128\].*scalar"),
        ({"loss": lambda z_a, z_b: z_a.sum().detach()}, "loss gives.*gradient"),
    ],
)
def test_an_unfit_part_is_named_before_anything_is_written(given, message, shapes):
    with pytest.raises(UserError, match=message):
        simclr.pretrain(QUICK, data=shapes, out="run", **given)
    assert not Path("run").exists()


def test_the_run_needs_its_module_and_then_evaluates_and_exports(shapes, capsys):
    model = Network()
    run = simclr.pretrain(QUICK, data=shapes, model=model)
    for name in ("knn", "extract", "report"):
        assert "load_encoder(run, model=module)" in refusal(
            capsys, f"feature_eval.{name}", "--ckpt", run
        )
    encoder = simclr.load_encoder(run, model=Network())
    torch.testing.assert_close(encoder.backbone.state_dict(), model.state_dict())
    found = extract_features(encoder)["test"]
    torch.testing.assert_close(found["features"], encoder.embed(shapes / "test"))
    assert (run / "eval/extract/test.pt").exists()
    stated = {key: getattr(encoder.preprocessing, key) for key in ("mean", "std")}
    before = knn_probe(Network(), shapes, dataset=stated, baselines=False)
    assert knn_probe(encoder)["baselines"]["start"]["loss"] == pytest.approx(before["loss"])
    export_encoder(encoder, "safetensors", "own.safetensors")
    again = simclr.load_encoder("own.safetensors", model=Network())
    torch.testing.assert_close(again.embed(shapes / "test"), found["features"])


@pytest.mark.slow
def test_a_bare_module_gets_plain_pixels_and_is_left_as_it_was():
    labels = np.arange(60) % 3
    images = patterns(labels)
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2).flatten(1) / 255
    torch.testing.assert_close(extract_features(nn.Flatten(), images)["all"]["features"], pixels)
    scaled = extract_features(nn.Flatten(), images, dataset={"mean": 0.5, "std": 0.25})
    torch.testing.assert_close(scaled["all"]["features"], 4 * pixels - 2)

    model = nn.Sequential(nn.BatchNorm2d(3), Network())
    before = copy.deepcopy(model.state_dict())
    for probe in (linear_probe, knn_probe):
        found = probe(model, (images, labels))
        assert found["n_test"] == 12 and found["baselines"]["random"]["loss"] != found["loss"]
    assert model.training and model[0].training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_modules_with_equal_weights_do_not_share_features(shapes):
    low, high = (
        extract_features(nn.Sequential(pool(4), nn.Flatten()), shapes)["test"]["features"]
        for pool in (nn.AvgPool2d, nn.MaxPool2d)
    )
    assert (high > low).all()


@pytest.mark.parametrize("options", [{}, {"image_size": (16, 16)}])
def test_the_simclr_network_takes_a_module(options):
    backbone, images = Network(), torch.randn(4, 3, 16, 16)
    model = simclr.ResNetSimCLR(backbone, out_dim=5, **options)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    features, projections = model(images)
    assert torch.equal(features, backbone(images)) and projections.shape == (4, 5)
    before = model.head[0].weight.clone()
    projections.square().sum().backward()
    optimizer.step()
    assert not torch.equal(model.head[0].weight, before)
