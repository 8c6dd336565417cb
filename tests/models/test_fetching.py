"""The hub's client is real here, and its transport is a mock."""

import pytest

import simclr
from simclr._errors import UserError

pytestmark = pytest.mark.slow
NAMES = ["hf:someone/encoder", "timm:test_resnet.r160_in1k"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Sets the answer to every request."""
    client = pytest.importorskip("huggingface_hub")
    from huggingface_hub.utils import _http, httpx

    def answer(status, code):
        transport = httpx.MockTransport(
            lambda request: httpx.Response(status, headers={"X-Error-Code": code})
        )
        client.set_client_factory(lambda: httpx.Client(transport=transport))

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
