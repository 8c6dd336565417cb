import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from safetensors import safe_open
from support import call, patterns, refusal, saved
from torch import nn

import simclr
from simclr._models.loading import read_weights

PIXELS = patterns(range(5), side=40)
UNIT = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255


def stock_run(folder, config=None, **settings):
    small = {"dataset.input_shape": (40, 40, 3), "monitor.enabled": False, "device": "cpu"}
    return simclr.pretrain(
        [config or {}, small, settings],
        data=patterns(range(8), side=40),
        out=folder,
        max_steps=2,
        batch_size=4,
    )


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return stock_run(
        tmp_path_factory.mktemp("stock"), model={"base_model": "resnet18", "stem": "imagenet"}
    )


def export(run, form, out):
    assert call("simclr.export", "--ckpt", run, "--format", form, "--out", out) == 0


@pytest.mark.slow
def test_torchvision(stock):
    export(stock, "torchvision", "out.pth")
    model, stated = torchvision.models.resnet18().eval(), json.loads(Path("out.json").read_text())
    missing, unexpected = model.load_state_dict(saved("out.pth"), strict=False)
    assert (missing, unexpected) == (["fc.weight", "fc.bias"], [])
    model.fc = nn.Identity()
    normalise = torchvision.transforms.Normalize(*map(stated["preprocessing"].get, ("mean", "std")))
    expected = simclr.load_encoder(stock).embed(PIXELS)
    torch.testing.assert_close(model(normalise(UNIT)), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(simclr.load_encoder("out.pth").embed(PIXELS), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", ["torchvision", "safetensors", pytest.param("transformers", marks=pytest.mark.slow)]
)
def test_an_export_keeps_its_settings_and_the_images_that_it_has_seen(stock, form):
    export(stock, form, "out.pth")
    found, expected = (read_weights(ckpt).description() for ckpt in ("out.pth", stock))
    assert found["history"] == expected["history"] and any(found["history"].values())
    assert found["settings"]["max_steps"] == 2


def test_safetensors(run):
    export(run, "safetensors", "out.safetensors")
    with safe_open("out.safetensors", "pt") as file:
        assert json.loads(file.metadata()["architecture"])["base_model"] == "resnet_small"
    found, expected = (simclr.load_encoder(ckpt).embed(PIXELS) for ckpt in ("out.safetensors", run))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run", "stock"])
def test_onnx_at_two_batch_sizes(name, request):
    runtime, ckpt = pytest.importorskip("onnxruntime"), request.getfixturevalue(name)
    export(ckpt, "onnx", "out.onnx")
    session, encoder = runtime.InferenceSession("out.onnx"), simclr.load_encoder(ckpt)
    for count in (1, 7):
        pixels = patterns(range(count), side=encoder.preprocessing.input_shape[0])
        (found,) = session.run(None, {"images": pixels.transpose(0, 3, 1, 2) / np.float32(255)})
        np.testing.assert_allclose(found, encoder.embed(pixels), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "norm", "head_norm"),
    [("classic", nn.BatchNorm2d, True), ("dsmil", nn.InstanceNorm2d, False)],
)
def test_legacy_loads_in_order_into_the_classic_model(recipe, norm, head_norm):
    run = stock_run("run", recipe, model={"head_norm": head_norm})
    export(run, "legacy", "model.pth")
    features = nn.Sequential(*list(torchvision.models.resnet18(norm_layer=norm).children())[:-1])
    classic = nn.ModuleDict(
        {"features": features, "l1": nn.Linear(512, 512), "l2": nn.Linear(512, 256)}
    )
    assert list(saved("model.pth")) == list(classic.state_dict())
    classic.eval().load_state_dict(saved("model.pth"))
    found = features(UNIT).flatten(1)
    torch.testing.assert_close(found, simclr.load_encoder(run).embed(PIXELS), atol=1e-3, rtol=1e-3)
    head = simclr.ResNetSimCLR("resnet18", 256, head_norm=head_norm).head.eval()
    head.load_state_dict(saved(run / "encoder.pt")["head"])
    torch.testing.assert_close(
        classic.l2(classic.l1(found).relu()), head(found), atol=1e-4, rtol=1e-4
    )


def test_refusals_name_the_settings_that_would_fit(run, stock, capsys):
    def refused(ckpt, form):
        return refusal(
            capsys, "simclr.export", "--ckpt", ckpt, "--format", form, "--out", "out.pth"
        )

    assert "no stock twin" in refused(run, "torchvision")
    assert "fine_tune_from=hf:NAME" in refused(run, "transformers")
    assert "dataset.mean=0, dataset.std=1" in refused(stock, "legacy")
    assert not list(Path().iterdir())
    Path("out.pth").write_text("mine")
    assert (
        "already exists" in refused(stock, "safetensors") and Path("out.pth").read_text() == "mine"
    )


def test_an_export_that_differs_is_not_kept(run, monkeypatch, capsys):
    from simclr._export.formats import WRITERS

    def faulty(weights, draft, write=WRITERS["safetensors"]):
        reloaded = write(weights, draft)
        return lambda images: reloaded(images * 0.9)

    monkeypatch.setitem(WRITERS, "safetensors", faulty)
    assert call("simclr.export", "--ckpt", run, "--format", "safetensors", "--out", "out") == 1
    assert "differ" in capsys.readouterr().err and not list(Path().iterdir())
