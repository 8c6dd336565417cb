"""The preprocessing inside ONNX files and joined encoders, against that of decoded files."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from simclr.exporters.exporter import write_export
from simclr.models.architecture import CUSTOM, Architecture
from simclr.models.encoder import Encoder
from simclr.models.resampling import Preprocess
from simclr.models.weights import Weights
from simclr.preprocessing import Preprocessing

TIMM = {"resize_like": "timm", "center_crop": 0.875, "interpolation": "bicubic"}
WAYS = {
    "whole": {},
    "cropped": {"center_crop": 0.8, "input_shape": (12, 20, 3)},
    "stored": TIMM | {"stored_size": (24, 32)},
    "grey": {"input_shape": (16, 12, 1), "stored_size": (20, 20)},
    "timm": TIMM,
    "timm, not square": TIMM | {"input_shape": (12, 20, 3)},
    "padded": TIMM | {"center_crop": 1.15},
    "border": TIMM | {"crop_mode": "border"},
    "transformers": TIMM | {"resize_like": "transformers"},
    "squash": {"resize_like": "transformers", "crop_mode": "squash", "center_crop": 0.9},
    "long ones whole": TIMM | {"squash_above": 1.6},
    "long ones whole, stored": TIMM | {"squash_above": 1.6, "stored_size": (24, 32)},
    "all whole": {"squash_above": 1.0, "input_shape": (12, 20, 3)},
    "border, not squashed": TIMM | {"squash_above": 1.6, "crop_mode": "border"},
    **{name: TIMM | {"interpolation": name} for name in ("nearest", "box", "hamming", "lanczos")},
}
SIZES = [(7, 11), (17, 17), (53, 31), (29, 83), (5, 397)]


def pixels_as_features(input_shape=(16, 16, 3), **options):
    bands = input_shape[2]
    preprocessing = Preprocessing(input_shape, (0.4,) * bands, (0.5,) * bands, **options)
    return Weights(Architecture(CUSTOM, bands), preprocessing, {}, module=nn.Flatten())


def noise(size, bands=3):
    return np.random.default_rng(0).random((2, bands, *size), np.float32)


@pytest.mark.parametrize("way", WAYS)
def test_it_resizes_and_crops_as_decoding_does(way):
    encoder = Encoder(pixels_as_features(**WAYS[way]))
    for size in SIZES:
        images = torch.from_numpy(noise(size))
        found = Preprocess(encoder.preprocessing)(images).flatten(1)
        torch.testing.assert_close(found, encoder.embed(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize("way", ["stored", "grey", "timm", "border"])
def test_an_8_bit_image_is_rounded_and_clipped_as_pillow_does(way):
    encoder = Encoder(pixels_as_features(**WAYS[way]))
    pixels = (noise((13, 19))[0] > 0.5) * np.uint8(255)
    found = Preprocess(encoder.preprocessing)(torch.from_numpy(pixels)[None] / 255).flatten(1)
    levels = (found - encoder.embed(Image.fromarray(pixels.transpose(1, 2, 0)))).abs() * 0.5 * 255
    assert levels.max() < 1.01 and levels.mean() < 0.1


class LargeValue(nn.Module):
    def forward(self, features):
        return {"value": features[:, :1].double() + torch.tensor(1.7e9 + 1, dtype=torch.float64)}


@pytest.mark.slow
def test_onnx_takes_any_size_in_grey_or_colour_for_each_member():
    runtime = pytest.importorskip("onnxruntime")
    ways = "long ones whole, stored", "border", "long ones whole"
    weights = Weights.joined([pixels_as_features(**WAYS[way]) for way in ways])
    write_export(weights, "onnx", Path("out.onnx"), LargeValue())
    session = runtime.InferenceSession("out.onnx")
    for size, bands in zip([*SIZES, (32, 32)], [3, 1] * 3, strict=True):
        features, value = session.run(None, {"images": noise(size, bands)})
        np.testing.assert_allclose(features, Encoder(weights).embed(noise(size, bands)), atol=1e-5)
        np.testing.assert_allclose(value - 1.7e9 - 1, features[:, :1], atol=1e-6)
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"images": noise((9, 9), bands=4)})
    stated = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    assert "interpolation" not in stated
    assert [part["interpolation"] for part in stated["parts"]] == ["bilinear", *["bicubic"] * 2]


@pytest.mark.slow
def test_onnx_picks_bands_at_each_members_scale_and_can_keep_its_weights_apart(monkeypatch):
    runtime = pytest.importorskip("onnxruntime")
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)
    colour = pixels_as_features(bands=(4, 3, 2), uint16_range=(1000, 30000))
    grey = pixels_as_features((8, 8, 1), bands=(6,), uint16_range=(0, 60000))
    grey.module = nn.Sequential(nn.Flatten(), nn.Linear(64, 64))
    grey.backbone = grey.module.state_dict()
    weights, tiles = Weights.joined([colour, grey]), (noise((23, 31), 7) * 60000).astype(np.uint16)
    write_export(weights, "onnx", Path("made/out.onnx"))
    Path("made").rename("moved")
    assert {file.name for file in Path("moved").iterdir()} == {"out.onnx", "out.onnx.data"}
    session = runtime.InferenceSession("moved/out.onnx")
    (found,) = session.run(None, {"images": tiles / np.float32(60000)})
    np.testing.assert_allclose(found, Encoder(weights).embed(tiles), atol=1e-4)
