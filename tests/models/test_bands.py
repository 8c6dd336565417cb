"""Picked bands, and RGB weights that start a network of more."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from support import (
    TINY,
    call,
    open_source,
    patterns,
    refusal,
    saved,
    stop_after,
    unit_pixels,
    words,
)
from tiny_models import assert_same, save_model
from torch.nn import functional as F

import simclr
from simclr.config.dataset import DatasetSettings
from simclr.io.errors import UserError
from simclr.models.architecture import Architecture
from simclr.models.backbones import build_backbone
from simclr.models.encoder import Encoder
from simclr.models.inspection import state_of
from simclr.models.loading import adjusted
from simclr.models.weights import Weights
from simclr.preprocessing import Preprocessing
from simclr.training.inputs import DataSource, EncoderSource

RGB, SIX = [3, 2, 1], (4, 3, 2, 1, 8, 13)
# Reflectances up to 3,060, as Sentinel-2 stores them.
TILES = patterns([0, 1] * 8, side=32, bands=13).astype(np.uint16) * 12
SCALE = {"uint16_range": (0, 4095)}


def write_tiles():
    for number, tile in enumerate(TILES):
        Path(f"tiles/{number % 2}").mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(f"tiles/{number % 2}/{number:02}.tif", tile, planarconfig="contig")


def write_weights(base_model="resnet_small", bands=3, name="rgb.pt", **options):
    width = 8 if base_model == "resnet_small" else None
    architecture = Architecture(base_model, bands, width=width, **options)
    mean, std = (tuple(np.linspace(low, 0.5, bands).tolist()) for low in (0.3, 0.2))
    state = state_of(build_backbone(architecture)[0])
    weights = Weights(architecture, Preprocessing((32, 32, bands), mean, std), state)
    torch.save(weights.to_content(), name)
    return name


def test_each_choice_of_bands_has_its_own_pixels_in_the_cache():
    write_tiles()
    in_order = np.concatenate([TILES[::2], TILES[1::2]])
    for bands in ([4, 3, 2], [2, 3, 4], [13]):
        found = unit_pixels(open_source("tiles", bands=bands))
        np.testing.assert_allclose(found, in_order[..., np.subtract(bands, 1)] / 4095, atol=1e-6)
    with pytest.raises(UserError, match="has 13 bands, and the encoder reads band 14"):
        open_source("tiles", bands=[14])


def test_alpha_is_transparency_unless_it_is_picked():
    Path("d").mkdir()
    Image.new("RGBA", (4, 4), (10, 20, 30, 0)).save("d/a.png")
    for bands, expected in [([3, 1], [255, 255]), ([4, 1], [0, 10])]:
        pixel = unit_pixels(open_source("d", bands=bands))[0, 0, 0]
        assert (255 * pixel).round().tolist() == expected


def timm_vit():
    pytest.importorskip("timm")
    return write_weights("test_vit", image_size=(32, 32))


def from_transformers(name):
    save_model(name)
    return "model"


@pytest.mark.parametrize(
    "make",
    [
        write_weights,
        pytest.param(lambda: write_weights("resnet18"), marks=pytest.mark.slow),
        pytest.param(timm_vit, marks=pytest.mark.slow),
        pytest.param(lambda: from_transformers("Dinov2Model"), marks=pytest.mark.slow),
        pytest.param(lambda: from_transformers("ResNetModel"), marks=pytest.mark.slow),
    ],
)
def test_more_bands_start_from_the_features_of_red_green_and_blue(make):
    ckpt, tiles = make(), TILES[:2]
    expected = simclr.load_encoder(ckpt, **SCALE).embed(tiles[..., RGB])
    for bands in (SIX[:3], SIX):
        encoder = simclr.load_encoder(ckpt, bands=bands, **SCALE)
        assert encoder.preprocessing.input_shape[2] == len(bands)
        assert_same(encoder.embed(tiles), expected)


def test_bands_that_weights_already_read_keep_their_filters():
    picked = simclr.load_encoder(write_weights(), bands=(4, 3, 2), **SCALE)
    wide = Encoder(adjusted(picked.current_weights(), DatasetSettings(bands=[1, 2, 3, 4, 5])))
    assert_same(wide.embed(TILES[0]), picked.embed(TILES[:1]))


def test_a_frozen_encoder_gets_a_scale_that_a_glint_does_not_set():
    tiles = TILES.copy()
    tiles[0, 0, 0] = 28_000
    settings = DatasetSettings(bands=[4, 3, 2])
    source, origin = DataSource(settings, tiles), EncoderSource.open(write_weights(), settings)
    weights = source.sized(origin.weights, source.manifest(), torch.device("cpu"), fitting=True)
    assert weights.preprocessing.uint16_range == (0, 4095)


def test_a_join_gives_each_member_its_own_bands_and_scale():
    write_weights(), write_weights(bands=13, name="all.pt")
    with pytest.raises(UserError, match=r"3 and 13 bands .* dataset\.bands=4,3,2"):
        simclr.load_encoder("all.pt+rgb.pt")
    members = [
        simclr.load_encoder("rgb.pt", bands=(4, 3, 2), **SCALE),
        simclr.load_encoder("all.pt", uint16_range=(0, 8191)),
    ]
    expected = torch.cat([F.normalize(each.embed(TILES)) for each in members], dim=1)
    joined = Encoder(Weights.joined([each.current_weights() for each in members]))
    assert_same(joined.embed(TILES), expected)
    assert_same(joined(torch.from_numpy(TILES / np.float32(8191)).permute(0, 3, 1, 2)), expected)
    named = simclr.load_encoder("rgb.pt+all.pt", bands=(4, 3, 2), **SCALE).embed(TILES)
    assert_same(named[:, :1024], expected[:, :1024])


@pytest.mark.slow
def test_new_filters_are_trained_and_the_bands_travel(capsys, monkeypatch):
    write_tiles()
    start = ["--data", "tiles", *words(TINY), f"fine_tune_from={write_weights()}", "epochs=3"]
    error = refusal(capsys, "simclr", *start)
    assert "dataset.bands=4,3,2." in error and "dataset.bands=4,3,2,1,5,6" in error

    stop_after(monkeypatch, 1)
    call("simclr", *start, "--out", "run", "dataset.bands=4,3,2,1,8,13", "model.train_blocks=1")
    assert call("simclr", "--out", "run", "--resume") == 0
    first, trained = (saved(path)["backbone"] for path in ("rgb.pt", "run/encoder.pt"))
    assert trained["stem.0.weight"][:, 3:].abs().amax(dim=(0, 2, 3)).all()
    assert trained["layer1.0.weight"].equal(first["layer1.0.weight"])

    assert call("feature_eval.linear", "--ckpt", "run", "--out", "probe") == 0
    assert call("simclr.export", "--ckpt", "probe", "--format=safetensors", "--out=e") == 0
    encoder = simclr.load_encoder("e")
    assert (encoder.preprocessing.bands, encoder.preprocessing.uint16_range) == (SIX, (0, 4095))
    assert_same(encoder.embed(TILES), simclr.load_encoder("run").embed(TILES))
