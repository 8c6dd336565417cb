"""The hub's client is real here, and its transport is a mock."""

import hashlib
import json
from pathlib import Path

import pytest
import torch
from support import patterns
from tiny_models import PICTURES, assert_same, save_model

import simclr
from simclr.export import export_encoder
from simclr.io.errors import UserError

pytestmark = pytest.mark.slow
NAMES = ["hf:someone/encoder", "timm:test_resnet.r160_in1k", "timm:hf-hub:someone/encoder"]
COMMIT = "a" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Sets the answer to every request, but for those that name a file of `folder`."""
    client = pytest.importorskip("huggingface_hub")
    from huggingface_hub.utils import _http, httpx

    def answer(status, code, folder=None):
        def respond(request):
            if status is None:
                raise client.errors.OfflineModeIsEnabled
            file, commit = (
                Path(folder or "", Path(request.url.path).name),
                {"X-Repo-Commit": COMMIT},
            )
            if not (folder and file.is_file()):
                return httpx.Response(status, headers={"X-Error-Code": code, **commit})
            content = file.read_bytes()
            headers = {"ETag": hashlib.sha1(content).hexdigest(), **commit}
            return httpx.Response(200, headers=headers, content=content)

        client.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(respond)))

    monkeypatch.setattr(client.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    yield answer
    client.set_client_factory(_http.default_client_factory)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "GatedRepo", "is gated"),
        (401, "RepoNotFound", "no model called"),
        (404, "RevisionNotFound", "names a revision"),
        (404, "EntryNotFound", "lacks a file"),
        (403, "", "did not give.*403"),
    ],
)
def test_each_refusal_has_its_own_message(hub, name, status, code, message):
    hub(status, code)
    with pytest.raises(UserError, match=message):
        simclr.load_encoder(f"{name}@v2")


@pytest.mark.parametrize("name", NAMES)
def test_offline(hub, name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="out of reach"):
        simclr.load_encoder(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm:resnet18.a1_in1", "Did you mean timm:resnet18.a1_in1k"),
        ("timm:resnett18", "Did you mean resnet18"),
        ("hf:", "no model called"),
        ("hf:https://huggingface.co/someone/encoder", "no model called"),
    ],
)
def test_a_name_that_cannot_be_right_needs_no_hub(hub, name, message):
    hub(403, "")
    with pytest.raises(UserError, match=message):
        simclr.load_encoder(name)


def test_offline_a_processor_file_is_absent_only_if_the_hub_has_said_so(hub):
    save_model("Dinov2Model")
    Path("model/preprocessor_config.json").unlink()
    hub(404, "EntryNotFound", "model")
    expected = simclr.load_encoder("hf:someone/encoder").embed(PICTURES)
    hub(None, "")
    assert_same(simclr.load_encoder("hf:someone/encoder").embed(PICTURES), expected)
    next(Path("hub").glob("*/.no_exist/*/preprocessor_config.json")).unlink()
    with pytest.raises(UserError, match="preprocessing is not known"):
        simclr.load_encoder("hf:someone/encoder")


def timm_repository(stated, **unstated):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_vit", num_classes=3, **stated, **unstated).eval()
    timm.models._hub.save_for_hf(model, "model", safe_serialization=True)
    config = json.loads(Path("model/config.json").read_text())
    config["pretrained_cfg"]["input_size"] = [3, 32, 32]
    Path("model/config.json").write_text(json.dumps(config | {"model_args": stated}))
    return model


def test_a_timm_repository_keeps_its_arguments_and_its_layer_scale(hub):
    stated = {"img_size": 32, "patch_size": 8, "depth": 2, "global_pool": "avg"}
    model, images = timm_repository(stated, init_values=0.3), torch.randn(2, 3, 32, 32)
    expected = model.forward_head(model.forward_features(images), pre_logits=True)
    hub(404, "EntryNotFound", "model")
    export_encoder("timm:hf-hub:someone/encoder@main", "transformers", "out")
    for ckpt in ("timm:hf-hub:someone/encoder", "hf:someone/encoder", "model", "out"):
        assert_same(simclr.load_encoder(ckpt)(images), expected)
    quick = {"max_steps": 1, "batch_size": 4, "monitor.enabled": False, "augment.view_scale": 0.5}
    run = simclr.pretrain(quick, data=patterns(range(8), side=32), fine_tune_from="model")
    assert simclr.load_encoder(run).backbone.blocks[1].ls1.gamma.mean() > 0.2


def test_a_timm_repository_whose_weights_do_not_fit_is_refused():
    timm_repository({"img_size": 32, "depth": 1}, qk_norm=True)
    with pytest.raises(UserError, match="do not fit"):
        simclr.load_encoder("timm:local-dir:model")
