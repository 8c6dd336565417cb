import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from support import TINY, patterns, saved
from torch import nn

import simclr
from simclr.io.errors import UserError
from simclr.models.encoder import embed_readable


@cache
def reference():
    torch.manual_seed(0)
    model = torchvision.models.resnet18()
    model.fc = nn.Identity()
    with torch.no_grad():
        model(torch.rand(4, 3, 40, 40))  # moves the running statistics off their defaults
    return model.eval()


def legacy(model):
    features = nn.Sequential(*list(model.children())[:-1])
    parts = {"features": features, "l1": nn.Linear(512, 512), "l2": nn.Linear(512, 256)}
    return nn.ModuleDict(parts).state_dict()


def test_another_tools_file_gives_the_reference_features(capsys):
    torch.save({"epoch": 3, "net": reference().state_dict(prefix="module.")}, "model.pth")
    images = torch.rand(2, 3, 64, 64)
    with torch.no_grad():
        torch.testing.assert_close(
            simclr.load_encoder("model.pth")(images), reference()(images), atol=1e-3, rtol=1e-3
        )
    assert "this is assumed" in capsys.readouterr().err


def test_a_legacy_run_takes_its_size_from_the_config_beside_it():
    Path("runs/old/checkpoints").mkdir(parents=True)
    torch.save(legacy(reference()), "runs/old/checkpoints/model.pth")
    Path("runs/old/checkpoints/config.yaml").write_text("dataset:\n  input_shape: (96,96,3)\n")
    preprocessing = simclr.load_encoder("old").preprocessing
    assert (preprocessing.input_shape, preprocessing.mean, preprocessing.std) == (
        (96, 96, 3),
        (0,) * 3,
        (1,) * 3,
    )
    assert simclr.load_encoder("old", mean=0.5).preprocessing.mean == (0.5,) * 3


def test_a_missing_backbone_key_is_an_error():
    weights = reference().state_dict()
    del weights["layer3.1.conv2.weight"]
    torch.save(weights, "model.pth")
    with pytest.raises(UserError, match="missing: layer3.1.conv2.weight"):
        simclr.load_encoder("model.pth")


def test_pickled_code_never_runs():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"state_dict": Payload()}, "model.pth")
    with pytest.raises(UserError, match="could run code|damaged"):
        simclr.load_encoder("model.pth")
    assert not Path("ran").exists()


@pytest.mark.parametrize("core", [b"numpy.core", b"numpy._core"])
def test_a_checkpoint_may_hold_numbers_of_numpy_1_or_2(core):
    beside = {"best_acc": np.float64(0.9), "epoch": np.int32(3), "curve": np.ones(2, np.float32)}
    content = beside | {"names": np.array(["a", "b"]), "state_dict": reference().state_dict()}
    torch.save(content, "model.pth", _use_new_zipfile_serialization=False)
    written = Path("model.pth").read_bytes().replace(b"cnumpy.core.", b"cnumpy._core.")
    Path("model.pth").write_bytes(written.replace(b"cnumpy._core", b"c" + core))
    found = simclr.load_encoder("model.pth").backbone.conv1.weight
    assert torch.equal(found, reference().conv1.weight)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    ("value", "name"), [(nn.ReLU(), "activation.ReLU"), (np.array([{}]), "ObjectDType")]
)
def test_a_pickled_object_is_named(value, name, is_zip):
    torch.save({"best": np.float32(1), "x": value}, "x.pth", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(UserError, match=rf"pickled object \([\w.]+{name}\)"):
        simclr.load_encoder("x.pth")


def test_a_later_format_asks_for_an_upgrade(run):
    torch.save(saved(run / "encoder.pt") | {"format_version": 2}, "later.pt")
    with pytest.raises(UserError, match="Upgrade"):
        simclr.load_encoder("later.pt")


def test_embed_takes_paths_pictures_and_arrays(run, shapes):
    encoder, paths = simclr.load_encoder(run), sorted(shapes.rglob("*.png"))[:3]
    pictures = [Image.open(path) for path in paths]
    array, stated = np.stack(pictures), encoder.preprocessing
    batch = torch.from_numpy(array).permute(0, 3, 1, 2) / 255
    assert not encoder.training
    with torch.no_grad():
        expected = encoder(torchvision.transforms.Normalize(stated.mean, stated.std)(batch))
    for images in (paths, pictures, array, batch):
        torch.testing.assert_close(encoder.embed(images), expected)
        torch.testing.assert_close(encoder.embed(images[0]), expected[:1])
    with pytest.raises(UserError, match="absent.png"):
        encoder.embed(["absent.png"])


def test_the_scale_of_deep_images_travels_with_the_weights():
    deep = patterns(range(20), bands=13).astype(np.uint16) * 16
    encoder = simclr.load_encoder(simclr.pretrain(TINY, data=deep, max_steps=1))
    assert encoder.preprocessing.uint16_range == (0, 4095)
    torch.testing.assert_close(encoder.embed(deep), encoder.embed((deep / 4095).astype(np.float32)))


@pytest.mark.slow
def test_a_hub_model_gives_timms_features():
    timm = pytest.importorskip("timm")
    try:
        stock = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    except pytest.importorskip("huggingface_hub.errors").LocalEntryNotFoundError as error:
        pytest.skip(f"the hub is out of reach: {error}")
    images = torch.rand(2, 3, 224, 224)
    encoder = simclr.load_encoder("timm:resnet18.a1_in1k@main")
    with torch.no_grad():
        torch.testing.assert_close(encoder(images), stock(images), atol=1e-4, rtol=1e-4)
    assert encoder.preprocessing.mean == stock.pretrained_cfg["mean"]


def test_unreadable_images_keep_their_names_and_places(run):
    encoder, pixels = simclr.load_encoder(run), patterns(range(2))
    Path("images").mkdir()
    Image.fromarray(pixels[0]).save("images/b.png")
    Path("images/a.png").write_text("no image")
    found = embed_readable(encoder, ["images/a.png", "images/b.png", b"x", pixels[1]])
    assert (found.names, list(found.errors)) == (["images/a.png", "images/b.png", "2", "3"], [0, 2])
    torch.testing.assert_close(found.features, encoder.embed(pixels))
    assert embed_readable(encoder, "images").names == ["a.png", "b.png"]
    assert embed_readable(encoder, b"x").features.shape == (0, encoder.num_features)
    with pytest.raises(UserError, match="cannot embed image a.png"):
        encoder.embed("images")


def test_threads_load_and_embed_at_once_and_change_nothing(run):
    shared, pixels = simclr.load_encoder(run), patterns(range(6))
    expected, generator, filters = shared.embed(pixels), torch.get_rng_state(), warnings.filters[:]

    def embed(number):
        return (shared if number % 2 else simclr.load_encoder(run)).embed(pixels)

    with ThreadPoolExecutor(6) as threads:
        for found in threads.map(embed, range(24)):
            torch.testing.assert_close(found, expected)
    assert torch.equal(torch.get_rng_state(), generator) and warnings.filters == filters
