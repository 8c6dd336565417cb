"""Downloads a model's files from the Hugging Face hub, and gives up on a hub that is silent."""

import time
from concurrent.futures import Future, wait
from contextlib import nullcontext, suppress
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

from simclr.io.clock import waiting
from simclr.io.console import Progress, notice
from simclr.io.errors import UserError, needs_extra

# The commit that the name of each default model stands for.
PINNED = {
    "hf:facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "hf:facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "hf:google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "timm:mobilenetv3_large_100.ra_in1k": "96f46a1c52932f27492dff66c72378eb99b443a7",
    "timm:resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
}
PINNED_LICENCE = "apache-2.0"  # as the model card of each of those commits states
CARD, NOT_STATED, UNKNOWN = "README.md", "not stated", "unknown"
# The seconds to wait for the next byte. The short wait is for a hub that has already been silent,
# and for a request that a cached model can do without.
_PATIENCE, _SHORT_PATIENCE = 15.0, 2.0
_silent_hubs: set[str] = set()  # their addresses, until one delivers weights again


class HubUnreachableError(UserError):
    """A download failed, though the model may exist. A default model may then be replaced."""


def stated_licence(card: Path | None) -> str:
    """The licence in the metadata at the top of a model card."""
    from huggingface_hub import metadata_load

    stated = (card and card.is_file() and metadata_load(card)) or {}
    names = stated.get("license") or NOT_STATED
    if names == "other":
        names = stated.get("license_name") or names
    return ", ".join(map(str, names if isinstance(names, list) else [names]))


class HubFiles:
    """The files of one commit of a repository. Each is downloaded when it is first asked for."""

    def __init__(self, repository: str, revision: str, ckpt: str) -> None:
        with needs_extra("hub", ckpt):
            import huggingface_hub as hub
            from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name
        self._hub, self._repository, self._ckpt = hub, repository, ckpt
        self._is_commit = REGEX_COMMIT_HASH.fullmatch
        self._revision = PINNED.get(ckpt, revision or "main")
        name = repo_folder_name(repo_id=repository, repo_type="model")
        self._cache, self._was_cached = Path(hub.constants.HF_HUB_CACHE, name), True

    def find(self, *names: str) -> Path | None:
        """The first of these files that exists. It asks the hub what the cache cannot tell."""
        hub, repository, revision = self._hub, self._repository, self._revision
        known = {x: hub.try_to_load_from_cache(repository, x, revision=revision) for x in names}
        found = next((Path(x) for x in known.values() if isinstance(x, str)), None)
        if self._is_commit(revision):
            names = () if found else tuple(name for name in names if known[name] is None)
            with suppress(hub.errors.CachedRepoTreeNotFoundError):
                listed = {x.path for x in hub.get_cached_repo_tree(repository, revision=revision)}
                names = tuple(name for name in names if name in listed)
        for name in names:
            self._was_cached &= bool(found) or name == CARD
            try:
                found = self._download(name)
            except hub.errors.RemoteEntryNotFoundError:
                continue
            except Exception:  # whatever is wrong with the hub, a cached file is used
                if not found:
                    raise
            break
        if found:
            self._revision = found.parts[found.parts.index(self._cache.name) + 2]
        return found

    def require(self, *names: str) -> Path:
        if found := self.find(*names):
            return found
        raise UserError(
            f"the hub lacks a file that {self._ckpt} needs ({names[0]}). Check the spelling, and "
            "that it is a model of that library."
        )

    def licence(self) -> str:
        with suppress(Exception):  # a model loads even if its card cannot be fetched or parsed
            return PINNED_LICENCE if self._ckpt in PINNED else stated_licence(self.find(CARD))
        return UNKNOWN

    def _download(self, name: str) -> Path:
        """Runs the client in a thread that can be abandoned, since it retries for minutes."""
        hub, constants, result, sizes = self._hub, self._hub.constants, Future[str](), list[int]()
        # This replaces the client's progress bar, and ends the download once it is cancelled.
        bar = nullcontext(SimpleNamespace(update=lambda _: result.cancelled() and result.result()))

        def download() -> None:
            file = {"repo_id": self._repository, "filename": name, "revision": self._revision}
            try:
                with suppress(hub.errors.HfHubHTTPError):  # without a network, this fails at once
                    sizes.append(hub.get_hf_file_metadata(hub.hf_hub_url(**file)).size or 1)
                result.set_result(hub.hf_hub_download(**file, tqdm_class=lambda **_: bar))
            except Exception as error:
                if not result.cancelled():
                    result.set_exception(error)

        # Bytes must reach the disk as they arrive, or a slow download would seem to have stalled.
        usual = constants.DOWNLOAD_CHUNK_SIZE, constants.HF_HUB_DISABLE_XET
        constants.DOWNLOAD_CHUNK_SIZE, constants.HF_HUB_DISABLE_XET = None, True
        (thread := Thread(target=download, daemon=True)).start()
        try:
            return self._watch(name, result, sizes)
        finally:
            result.cancel()
            thread.join(0.2)  # after Ctrl-C, this lets it delete its partial file
            constants.DOWNLOAD_CHUNK_SIZE, constants.HF_HUB_DISABLE_XET = usual

    @waiting()
    def _watch(self, name: str, result: Future[str], sizes: list[int]) -> Path:
        """Waits while the partial file grows, which may be the work of another process."""
        address, title = self._hub.constants.ENDPOINT, f"downloading {self._ckpt}"
        is_weights, is_hurried = not name.endswith((".json", CARD)), self._was_cached
        patience = _SHORT_PATIENCE if is_hurried or address in _silent_hubs else _PATIENCE
        if is_weights and not is_hurried:
            notice(f"{title} ({name})")
        before = last = self._partial_bytes()
        moved = time.monotonic()
        with Progress(title, 1) as progress:
            while not wait([result], 0.1).done:
                if (size := self._partial_bytes()) != last:
                    last, moved = size, time.monotonic()
                    if sizes:
                        progress.move_to(
                            max(0, size - before) / sizes[0], f"{sizes[0] / 1e6:,.0f} MB"
                        )
                elif time.monotonic() - moved > patience:
                    _silent_hubs.update([] if is_hurried else [address])
                    raise TimeoutError(f"nothing arrived for {patience:.0f} s")
        if is_weights and not (is_hurried or result.exception()):
            _silent_hubs.discard(address)
        return Path(result.result())

    def _partial_bytes(self) -> int:
        with suppress(FileNotFoundError):  # a file may be finished meanwhile
            return sum(file.stat().st_size for file in self._cache.glob("blobs/*.incomplete"))
        return 0
