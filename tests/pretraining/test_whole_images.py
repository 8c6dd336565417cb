"""Default features keep what a class may depend on: left and right, and the ends of long images."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import TINY, save_image, stop_after, write_encoder
from torch import nn

import feature_eval
import simclr
from simclr.augment.views import PairedViews
from simclr.config.schema import ResolvedAugment
from simclr.io.errors import StoppedError, UserError
from simclr.models.architecture import CUSTOM, Architecture
from simclr.models.encoder import Encoder
from simclr.models.weights import Weights
from simclr.preprocessing import LONG_ASPECT, Preprocessing

SHORT = TINY | {"max_steps": 2, "monitor.enabled": False}
CROP_ONLY = {"flip_probability": 0, "jitter_probability": 0, "grey_probability": 0}


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(60, 140, (height, width, 3), np.uint8)


def write_marked(count=40, sizes=((64, 16),)):
    """Two classes, which differ only in the colour of the top eighth of each image."""
    for number in range(count):
        pixels = noise(*sizes[number // 2 % len(sizes)], seed=number)
        pixels[: len(pixels) // 8] = ((250, 220, 20), (20, 20, 160))[number % 2]
        save_image(f"data/{'ab'[number % 2]}/{number}.png", pixels)
    return "data"


def sees_the_top(encoder):
    pixels = noise(64, 16)
    marked = np.concatenate([np.full_like(pixels[:6], 255), pixels[6:]])
    return not torch.allclose(*encoder.embed([pixels, marked]), atol=1e-5)


@pytest.mark.parametrize("positives", ["views", "labels"])
@pytest.mark.slow
def test_mirror_images_are_told_apart(positives):
    for number in range(80):
        pixels = noise(16, 16, number)
        pixels[3:13, 3:13][np.tri(10, dtype=bool)] = 240
        save_image(f"data/{'ab'[number % 2]}/{number}.png", pixels[:, :: (1, -1)[number % 2]])
    run = simclr.pretrain(SHORT, data="data", out="run", loss={"positives": positives})
    assert feature_eval.linear_probe(run, out="linear", baselines=False)["top1"] == 100


def test_a_run_from_mirrored_weights_does_not_average_mirror_images(shapes):
    first = simclr.pretrain(SHORT, data=shapes, out="first", model={"readout": "root_mirrored"})
    second = simclr.pretrain(SHORT, fine_tune_from=str(first), out="second")
    pair = [noise(16, 16), noise(16, 16)[:, ::-1].copy()]
    assert torch.allclose(*simclr.load_encoder(first).embed(pair), atol=1e-4)
    assert not torch.allclose(*simclr.load_encoder(second).embed(pair), atol=1e-4)


@pytest.mark.parametrize("cache", [True, False])
def test_a_run_sees_the_ends_of_long_images(cache):
    run = simclr.pretrain(SHORT, data=write_marked(), out="run", dataset={"cache": cache})
    found = feature_eval.linear_probe(run, out="probe", baselines=False, dataset={"cache": cache})
    assert found["top1"] == 100 and sees_the_top(simclr.load_encoder("probe"))
    assert sees_the_top(simclr.load_encoder(run, input_shape=(24, 24, 3)))
    assert not sees_the_top(simclr.load_encoder(run, center_crop=1))


@pytest.mark.parametrize("crop", ["auto", 1])
@pytest.mark.slow
def test_a_resume_and_a_stored_config_keep_the_choice(crop, monkeypatch):
    arguments = {"data": write_marked(), "out": "run", "dataset": {"center_crop": crop}}
    stop_after(monkeypatch, 1)
    with pytest.raises(StoppedError):
        simclr.pretrain(SHORT, **arguments)
    runs = simclr.pretrain(out="run", resume=True), simclr.pretrain("run/config.yaml", out="again")
    assert [sees_the_top(simclr.load_encoder(run)) for run in runs] == [crop == "auto"] * 2


@pytest.mark.parametrize("stored_size", [None, (64, 16)])
def test_a_long_image_is_resized_whole(stored_size):
    cropping = {"center_crop": 0.875, "stored_size": stored_size, "squash_above": LONG_ASPECT}
    own = Preprocessing((8, 8, 3), (0.0,) * 3, (1.0,) * 3, resize_like="timm", **cropping)
    encoder = Encoder(Weights(Architecture(CUSTOM), own, {}, module=nn.Flatten()))
    image = Image.fromarray(noise(64, 16))
    expected = np.array(image.resize((8, 8), Image.Resampling.BILINEAR)).transpose(2, 0, 1) / 255
    np.testing.assert_allclose(encoder.embed(image)[0], expected.ravel(), atol=1.01 / 255)


def test_a_public_encoder_keeps_its_crop_for_photos_only(public):
    paths = [save_image(f"data/{n}.png", noise(48, width)) for n, width in enumerate((64, 72, 160))]
    published = simclr.load_encoder(public).embed(paths)
    for crop, is_same in (("auto", [True, True, False]), (0.875, [True] * 3)):
        dataset = {"center_crop": crop}
        expected = (
            published if crop == "auto" else simclr.load_encoder(public, **dataset).embed(paths)
        )
        files = feature_eval.extract_features(public, "data", out=f"out{crop}", dataset=dataset)
        close = torch.isclose(files["all"]["features"], expected, atol=1e-4).all(dim=1)
        assert close.tolist() == is_same


@pytest.mark.parametrize("kind", ["public", "foreign", "joined"])
@pytest.mark.parametrize("command", ["probe", "finetune"])
@pytest.mark.slow
def test_a_classifier_on_other_weights_sees_a_minority_of_long_images(kind, command, public):
    foreign = write_encoder(Preprocessing((16, 16, 3), (0.0,) * 3, (1.0,) * 3, center_crop=0.875))
    ckpt = {"public": str(public), "foreign": foreign, "joined": f"{public}+{foreign}"}[kind]
    data = write_marked(sizes=[(16, 16)] * 9 + [(64, 16)])
    if command == "probe":
        feature_eval.linear_probe(ckpt, data, out="out", baselines=False)
    elif kind != "joined":
        feature_eval.fine_tune(ckpt, data, out="out", max_steps=1, precision="fp32")
    assert not sees_the_top(simclr.load_encoder(ckpt))
    assert not Path("out").exists() or sees_the_top(simclr.load_encoder("out"))


def test_views_reach_the_ends_of_long_images_and_are_unchanged_for_photos():
    def views(image, squash_above):
        settings = ResolvedAugment(view_scale=1, blur_probability=0, views=64, **CROP_ONLY)
        own = Preprocessing((16, 16, 3), (0.0,), (1.0,), squash_above=squash_above)
        torch.manual_seed(0)
        return torch.stack(PairedViews.from_settings(settings, 1, own).replace()(image))

    ends = torch.zeros(3, 160, 16)
    ends[0, :20] = ends[1, -20:] = 1
    assert (views(ends, 1.0)[:, :2].amax(dim=(2, 3)) > 0.5).float().mean(dim=0).min() > 0.3
    assert views(ends, None).max() == 0
    photo = torch.rand(3, 32, 48)
    assert views(photo, 1.0).equal(views(photo, None))


def test_a_very_long_image_keeps_its_short_side():
    images = np.stack([noise(16, 512, seed) for seed in range(20)])
    run = simclr.pretrain(SHORT, data=images, out="run")
    assert simclr.load_encoder(run).preprocessing.stored_size == (16, 48)


def test_settings_that_would_have_no_effect_are_used_or_refused(shapes):
    with pytest.raises(UserError, match="head_norm"):
        simclr.pretrain(SHORT, data=shapes, out="a", model={"norm": "group", "head_norm": True})
    with pytest.raises(UserError, match="readout"):
        simclr.pretrain(SHORT | {"model.readout": "root"}, data=shapes, out="b", model=nn.Flatten())
    assert PairedViews(16).settings.blur_probability == 0
    assert PairedViews(16, blur_sigma=(1, 1)).settings.blur_probability == 0.5
