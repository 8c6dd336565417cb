"""Public weights get the pixels that their own library would give them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support import patterns, save_image

import simclr
from simclr.data.workers import decode_chunks
from simclr.models.hub import timm_preprocessing
from simclr.preprocessing import Preprocessing

SIZES = [(32, 32), (301, 200), (97, 260), (20, 27), (35, 38), (150, 150)]


@pytest.fixture
def files():
    picture = patterns([1], side=301)[0]
    return [
        save_image(f"{height}x{width}.{kind}", picture[:height, :width])
        for height, width in SIZES
        for kind in ("png", "jpg")
    ]


def ours(files, preprocessing):
    spec = preprocessing.decode_spec()
    (chunk,) = decode_chunks(files, spec, [np.arange(len(files))])
    return preprocessing.normalise_(torch.from_numpy(chunk.values).permute(0, 3, 1, 2) / 255)


@pytest.mark.parametrize("size", [(32, 32), (24, 40)])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize(
    ("interpolation", "crop_pct"), [("bicubic", 0.9), ("bilinear", 1), ("bicubic", 1.15)]
)
def test_timms_pixels(files, size, crop_mode, interpolation, crop_pct):
    data, model = pytest.importorskip("timm.data"), torch.nn.Identity()
    model.pretrained_cfg = {
        "crop_mode": crop_mode,
        "interpolation": interpolation,
        "crop_pct": crop_pct,
    }
    config = data.resolve_data_config({"input_size": (3, *size)}, model=model)
    expected = [data.create_transform(**config)(Image.open(path)) for path in files]
    found = ours(files, replace(timm_preprocessing(model), input_shape=(*size, 3)))
    torch.testing.assert_close(found, torch.stack(expected), atol=1e-5, rtol=0)


def test_a_long_strip_gets_timms_pixels_to_rounding():
    data = pytest.importorskip("timm.data")
    path = save_image("a.png", np.tile(patterns([1])[0], (1, 90, 1)))
    expected = data.create_transform(32, interpolation="bicubic")(Image.open(path))
    stated = replace(timm_preprocessing(torch.nn.Identity()), input_shape=(32, 32, 3))
    torch.testing.assert_close(ours([path], stated)[0], expected, atol=0.04, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("crop_mode", "size", "resample"),
    [("center", {"shortest_edge": 49}, 3), ("squash", {"height": 49, "width": 49}, 2)],
)
def test_transformers_pixels(files, crop_mode, size, resample):
    processor = pytest.importorskip("transformers").BitImageProcessor(
        size=size, crop_size={"height": 30, "width": 30}, resample=resample, do_normalize=False
    )
    expected = processor([Image.open(path) for path in files], return_tensors="pt").pixel_values
    stated = Preprocessing(
        *((30, 30, 3), (0,) * 3, (1,) * 3),
        center_crop=30 / 49,
        resize_like="transformers",
        crop_mode=crop_mode,
        interpolation=Image.Resampling(resample).name.lower(),
    )
    # It resizes with torch, which rounds a little otherwise than Pillow.
    torch.testing.assert_close(ours(files, stated), expected, atol=2.1 / 255, rtol=0)


@pytest.mark.slow
def test_a_hub_model_gives_timms_features_for_a_file(files):
    timm = pytest.importorskip("timm")
    try:
        stock = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    except Exception as error:
        pytest.skip(f"the hub is out of reach: {error}")
    files = [*files[2:6], save_image("large.jpg", patterns([1], side=1100)[0, :1001])]
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=stock))
    with torch.no_grad():
        expected = stock(torch.stack([transform(Image.open(path)) for path in files]))
    found = simclr.load_encoder("timm:resnet18.a1_in1k").embed(files)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
