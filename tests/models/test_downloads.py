"""Downloads from a mock hub on this machine, through the real client."""

import hashlib
import json
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import support
from tiny_models import PICTURES, assert_same, library_features, library_pixels, save_model

import simclr
from simclr.io import clock, console
from simclr.io.errors import UserError
from simclr.models import HubUnreachableError, downloads, read_weights

client = pytest.importorskip("huggingface_hub")
NAME, DEFAULT, MAIN = "hf:someone/encoder", "hf:facebook/dinov2-small", "a" * 40


class Handler(BaseHTTPRequestHandler):
    """Serves the folder `model` under every name. `server.fault` says how it misbehaves."""

    def do_GET(self):
        hub, (revision, name) = self.server, self.path.split("/")[-2:]
        hub.requests.append((revision, name))
        if hub.fault == "silent":
            hub.closing.wait()
            return
        file = hub.folder / name
        status, code = (200, "") if file.is_file() else (404, "EntryNotFound")
        status, code = hub.fault if isinstance(hub.fault, tuple) else (status, code)
        content = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", MAIN if revision == "main" else revision)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "HEAD":
            return
        for start in range(0, len(content), step := len(content) // 8 + 1):
            with suppress(OSError):
                self.wfile.write(content[start : start + step])
            if name == "model.safetensors" and hub.fault in ("slow", "stalled"):
                hub.closing.wait(0.2 if hub.fault == "slow" else None)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def use(monkeypatch, port):
    address = f"http://127.0.0.1:{port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(client.constants, "ENDPOINT", address)
    monkeypatch.setattr(client.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.model = tmp_path / "model", save_model("Dinov2Model")
    server.fault, server.requests, server.closing = None, [], threading.Event()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    use(monkeypatch, server.server_port)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(client.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(client.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(client.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(downloads, "_SHORT_PATIENCE", 0.2)
    client.close_session()
    client.get_session()  # a new one, for the proxy settings above
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()
    client.close_session()


def test_a_slow_download_shows_progress_and_costs_no_budget(hub, capsys, monkeypatch):
    hub.fault = "slow"
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 0)
    waited = time.monotonic() - clock.now()
    found = simclr.load_encoder(NAME).embed(PICTURES)
    assert time.monotonic() - clock.now() - waited > 0.9
    assert_same(found, library_features(hub.model, library_pixels("model")))
    printed = capsys.readouterr()
    assert not printed.out and f"downloading {NAME}: " in printed.err and "%" in printed.err
    assert client.constants.DOWNLOAD_CHUNK_SIZE


def test_waiting_for_another_download_of_the_same_file_is_no_stall(hub, monkeypatch):
    downloads.HubFiles("someone/encoder", "", NAME).require("config.json")
    hub.fault = "slow"
    monkeypatch.setattr(downloads, "_PATIENCE", 1.0)
    with ThreadPoolExecutor() as pool:
        files = [downloads.HubFiles("someone/encoder", "", NAME) for _ in range(2)]
        first, second = pool.map(lambda each: each.require("model.safetensors"), files)
    assert first == second and first.read_bytes() == Path("model/model.safetensors").read_bytes()


@pytest.mark.parametrize("fault", ["silent", "stalled"])
@pytest.mark.slow
def test_only_the_first_model_waits_long_for_a_dead_hub(hub, fault, monkeypatch):
    hub.fault = fault
    monkeypatch.setattr(downloads, "_PATIENCE", 0.6)
    for name, seconds in ((NAME, 1), (DEFAULT, 0)):
        with pytest.raises(HubUnreachableError, match=f"nothing arrived for {seconds} s"):
            read_weights(name)
    hub.fault = None
    monkeypatch.setattr(downloads, "_SHORT_PATIENCE", 15)
    read_weights("hf:someone/another")
    assert client.constants.ENDPOINT not in downloads._silent_hubs


def test_a_refused_connection_fails_at_once_and_a_cached_model_loads(hub, monkeypatch):
    expected = read_weights(NAME).digest()
    hub.fault = "silent"
    assert read_weights(NAME).digest() == expected
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use(monkeypatch, closed.getsockname()[1])
        assert read_weights(NAME).digest() == expected
        with pytest.raises(HubUnreachableError, match="refused"):
            read_weights(DEFAULT)


@pytest.mark.parametrize(
    ("fault", "is_final"),
    [((404, "RepoNotFound"), True), ((401, "GatedRepo"), True), ((403, ""), False)],
)
def test_an_answer_about_the_model_is_final(hub, fault, is_final):
    hub.fault = fault
    with pytest.raises(UserError) as caught:
        read_weights(NAME)
    assert isinstance(caught.value, HubUnreachableError) != is_final


def test_a_default_model_is_pinned_and_then_needs_no_request(hub):
    read_weights(DEFAULT)
    assert {x for x, name in hub.requests if "." in name} == {downloads.PINNED[DEFAULT]}
    hub.requests.clear()
    assert read_weights(DEFAULT).origin == DEFAULT and not hub.requests


@pytest.mark.slow
def test_a_new_process_loads_a_cached_model_as_its_first_act(hub, tmp_path, monkeypatch):
    read_weights(DEFAULT)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    code = f"import simclr; print(simclr.load_encoder({DEFAULT!r}).num_features)"
    assert support.finish(support.start("-c", code)).split()[-1] == "16"


def test_every_default_model_is_pinned():
    root = Path(simclr.__file__).parents[1]
    files = "feature_eval/core/settings.py", "feature_eval/search/candidates.py"
    files += "simclr/config/schema.py", "simclr/training/plan.py"
    text = "".join(
        x.read_text() for x in [*map(root.joinpath, files), *root.glob("simclr/*/*.yaml")]
    )
    assert set(re.findall(r"(?:hf:\w+/|timm:\w+\.)[\w-]+", text)) == downloads.PINNED.keys()


def test_sharded_weights_are_downloaded_whole(hub):
    expected = read_weights("model").digest()
    Path("model/model.safetensors").unlink()
    hub.model.save_pretrained("model", max_shard_size="20KB")
    index = json.loads(Path("model/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 1
    assert read_weights(NAME).digest() == expected


@pytest.mark.parametrize(
    ("card", "licence"),
    [
        ("---\nlicense: cc-by-nc-4.0\n---\nA model", "cc-by-nc-4.0"),
        ("---\nlicense: other\nlicense_name: research-only\n---\n", "research-only"),
        ("---\nlicense:\n- mit\n- gpl-3.0\n---\n", "mit, gpl-3.0"),
        ("A model", "not stated"),
        (None, "not stated"),
        ("---\nlicense: [\n---\n", "unknown"),
    ],
)
def test_the_licence_is_the_one_on_the_model_card(hub, card, licence):
    if card:
        Path("model/README.md").write_text(card)
    assert read_weights(NAME).sources == {NAME: licence}
    assert list(read_weights("model").sources.values()) == [licence]
