import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from safetensors import safe_open
from support import ROOT, call, patterns, refusal, saved
from torch import nn

import simclr
from feature_eval import linear_probe
from feature_eval.core.classifier import OnnxHead
from feature_eval.core.head import Head, TileScores
from feature_eval.core.tasks import TASKS
from simclr.export import export_encoder
from simclr.models.loading import read_weights

STORED_PROBE = ROOT / "tests/project/format-1/probe"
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
@pytest.mark.parametrize("form", ["torchvision", "safetensors", "transformers", "onnx"])
def test_an_export_holds_nothing_private(stock, run, form):
    content = saved(stock / "encoder.pt")
    content["settings"] |= {"dataset.source": "/secret/ward", "a_later_setting": "secret"}
    torch.save(content, "secret.pt")
    export(
        f"secret.pt+{run}" if form in ("safetensors", "onnx") else "secret.pt", form, "out/e.pth"
    )
    written = b"".join(file.read_bytes() for file in Path("out").rglob("*") if file.is_file())
    places = [Path.cwd().parent, ROOT, Path(torch.__file__).parent]
    digests = content["history"]["pretrained_on"][:16]
    for private in ("secret", 'File "', "pretrained_on", digests, *map(str, places)):
        assert private.encode() not in written
    if form != "onnx":
        assert read_weights("out/e.pth").settings["max_steps"] == 2


def test_safetensors(run):
    export(run, "safetensors", "out.safetensors")
    with safe_open("out.safetensors", "pt") as file:
        assert json.loads(file.metadata()["architecture"])["base_model"] == "resnet_small"
    found, expected = (simclr.load_encoder(ckpt).embed(PIXELS) for ckpt in ("out.safetensors", run))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def predicted(ckpt, pixels, *settings):
    np.save("new.npy", pixels)
    words = ("--ckpt", ckpt, "--data", "new.npy", "--out", "out.csv", *settings)
    assert call("feature_eval.predict", *words) == 0
    return list(csv.DictReader(Path("out.csv").read_text().splitlines()))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_onnx_agrees_with_predict_at_two_batch_sizes(task, stock):
    runtime, ckpt = pytest.importorskip("onnxruntime"), STORED_PROBE
    if task == "regression":
        data, ckpt = (patterns(range(12), side=40), np.arange(12) % 3 * 100 + 1.7e9), "probe"
        linear_probe(stock, data, out=ckpt, task=task, baselines=False, weight_decays=0.1)
    export(ckpt, "onnx", "out.onnx")
    session, encoder = runtime.InferenceSession("out.onnx"), simclr.load_encoder(ckpt)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert classes == (["0", "1", "2"] if task == "classification" else [])
    names = [output.name for output in session.get_outputs()]
    assert names == ["features", "probabilities" if classes else "value"]
    pixels = patterns(range(7), side=encoder.preprocessing.stored_size[0])
    columns = [f"score_{name}" for name in classes] or ["value"]
    rows = predicted(ckpt, pixels, f"all_scores={bool(classes)}")
    expected = np.array([[row[column] for column in columns] for row in rows], float)
    for count in (1, 7):
        images = pixels[:count].transpose(0, 3, 1, 2) / np.float32(255)
        features, shown = session.run(None, {"images": images})
        np.testing.assert_allclose(features, encoder.embed(pixels[:count]), atol=1e-4)
        np.testing.assert_allclose(shown, expected[:count], atol=1e-4 if classes else 0.1, rtol=0)


@pytest.mark.parametrize(
    ("task", "output", "activate"),
    [
        ("classification", "probabilities", nn.Softmax(dim=1)),
        ("multilabel", "probabilities", nn.Sigmoid()),
        ("regression", "value", nn.Identity()),
    ],
)
def test_the_onnx_head_of_each_task_for_images_and_for_a_group(task, output, activate):
    weight, features, query = torch.randn(3, 2, 4, generator=torch.Generator().manual_seed(0))
    head = Head(TASKS[task](["a", "b"] * (task != "regression")), weight, torch.tensor([0.5, -1]))
    expected = activate(features @ weight.T + head.bias)
    torch.testing.assert_close(
        OnnxHead(head, None)(features), {output: expected}, check_dtype=False
    )
    head = replace(head, query=query[:1])
    expected = activate(TileScores.of(head, [features]).pooled([np.arange(2)]))
    torch.testing.assert_close(OnnxHead(head, None)(features), {f"group_{output}": expected})


def test_scores_from_an_exported_fine_tune_carry_a_caveat(run, shapes):
    export(STORED_PROBE.with_name("finetune"), "safetensors", "tuned")
    for ckpt, is_warned in ((f"{run}+tuned", True), (run, False)):
        found = linear_probe(ckpt, shapes, out=f"{is_warned}", baselines=False, weight_decays=1)
        assert any("does not list" in caveat for caveat in found["caveats"]) == is_warned


def test_a_classifier_that_is_left_out_is_named(run, capsys):
    export(run, "safetensors", "plain")
    assert "classifier" not in capsys.readouterr().err
    loaded, joined = simclr.load_encoder(STORED_PROBE), f"{run}+{STORED_PROBE}"
    for number, ckpt in enumerate([STORED_PROBE, loaded, joined]):
        export_encoder(ckpt, "safetensors", f"out-{number}")
        assert f"classifier in {STORED_PROBE / 'model.pt'} is left out" in capsys.readouterr().err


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


@pytest.mark.slow
def test_refusals_name_the_settings_that_would_fit(run, stock, capsys):
    def refused(ckpt, form):
        return refusal(
            capsys, "simclr.export", "--ckpt", ckpt, "--format", form, "--out", "out.pth"
        )

    assert "not a stock torchvision model" in refused(run, "torchvision")
    assert "fine_tune_from=hf:NAME" in refused(run, "transformers")
    assert "dataset.mean=0, dataset.std=1" in refused(stock, "legacy")
    assert not list(Path().iterdir())
    Path("out.pth").write_text("mine")
    assert (
        "already exists" in refused(stock, "safetensors") and Path("out.pth").read_text() == "mine"
    )


def test_an_export_that_differs_is_not_kept(run, monkeypatch, capsys):
    from simclr.exporters.exporter import WRITERS

    def faulty(weights, draft, write=WRITERS["safetensors"]):
        reloaded = write(weights, draft)
        return lambda images: reloaded(images * 0.9)

    monkeypatch.setitem(WRITERS, "safetensors", faulty)
    assert call("simclr.export", "--ckpt", run, "--format", "safetensors", "--out", "out") == 1
    assert "differ" in capsys.readouterr().err and not list(Path().iterdir())
