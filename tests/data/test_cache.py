import os
import shutil
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from listed import said
from PIL import Image
from support import finish, open_source, patterns, save_image, start, unit_pixels, write_classes

from simclr.data import workers
from simclr.io.cache import CacheEntry, cache_folder
from simclr.io.errors import UserError

pytestmark = pytest.mark.usefixtures("own_cache")


def assert_current(images):
    on_disk = [np.asarray(Image.open(path)) for path in sorted(Path("data").rglob("*.png"))]
    np.testing.assert_allclose(unit_pixels(images) * 255, on_disk, atol=1e-3)


def test_only_what_changed_is_decoded_again(monkeypatch, own_cache):
    open_source(write_classes("data", 4))
    decoded, decode = [], workers.decode
    monkeypatch.setattr(
        workers, "decode", lambda *given: decoded.append(given[1]) or decode(*given)
    )
    assert_current(open_source("data"))
    assert not decoded

    changed = Path("data/bars/001.png")
    times = changed.stat()
    save_image(changed, patterns([2], seed=7)[0])
    os.utime(changed, ns=(times.st_atime_ns, times.st_mtime_ns))
    save_image("data/bars/000a.png", patterns([1], seed=8)[0])
    Path("data/checks/000.png").unlink()
    assert_current(open_source("data"))
    # The other passes look for copies and related images.
    stored = [spec for spec in decoded if spec.digest_pixels and not spec.has_signatures]
    assert len(stored) == 2 and len(list(own_cache.rglob("*.pixels"))) == 1


@pytest.mark.parametrize("pattern", ["index.npz", "*.pixels"])
def test_a_damaged_cache_is_built_again(pattern, own_cache):
    open_source(write_classes("data", 4))
    os.truncate(next(own_cache.rglob(pattern)), 100)
    assert_current(open_source("data"))


@pytest.mark.parametrize("count", [0, 2])
def test_streaming_gives_the_pixels_of_the_cache(count):
    for number, image in enumerate(patterns(range(6), side=200)):
        save_image(f"data/{number}.jpg", image[: 120 + 10 * number])
    cached = open_source("data", input_shape=(24, 24, 3))
    streamed = open_source("data", input_shape=(24, 24, 3), cache=False, num_workers=count)
    assert streamed.store.pixels is None and streamed.preprocessing == cached.preprocessing
    np.testing.assert_array_equal(unit_pixels(streamed, [4, 0, 2]), unit_pixels(cached, [4, 0, 2]))


def test_a_small_disk_streams(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5000))
    assert_current(images := open_source(write_classes("data", 4)))
    assert "streaming, since" in said(images)
    with pytest.raises(UserError, match="XDG_CACHE_HOME"):
        open_source("data", cache=True)


@pytest.mark.slow
def test_killed_and_simultaneous_builds_leave_a_right_cache():
    write_classes("data", 100)
    Path("dying.py").write_text(
        "import itertools, os, support\n"
        "from simclr.data import workers\n"
        "decode, calls = workers.decode, itertools.count()\n"
        "workers.decode = lambda *a: os.kill(os.getpid(), 9) if next(calls) > 270 else decode(*a)\n"
        "support.open_source('data')\n"
    )
    finish(start("dying.py"), status=-9)
    for process in [start("-c", "import support; support.open_source('data')") for _ in range(2)]:
        finish(process)
    assert_current(open_source("data"))


@pytest.mark.slow
def test_decoders_end_when_their_parent_is_killed():
    Path("script.py").write_text(
        "import multiprocessing, numpy, os\n"
        "from simclr.data.workers import DecodeSpec, decode_rows\n"
        "multiprocessing.set_start_method('fork')\n"
        "images, spec = [numpy.zeros((8, 8))], DecodeSpec((512, 512, 1), (0, 0, 0), 'auto')\n"
        "chunks = decode_rows(images, spec, numpy.zeros(999, int), 2)\n"
        "next(chunks), next(chunks), os.kill(os.getpid(), 9)\n"
    )
    process = start("script.py", start_new_session=True)
    try:
        assert process.wait(120) == -9
        process.communicate(timeout=10)  # the output ends once no decoder has it open
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, 9)
        raise


def keep(name, kind="features", limit=3500):
    """Uses an entry of 1,000 bytes."""
    time.sleep(0.02)  # a file system's clock is coarse
    with CacheEntry(kind, name, limit / 1e9) as entry:
        if not entry.path.exists():
            entry.make_room(1000)
            entry.path.write_bytes(bytes(1000))


def kept():
    return {
        path.name for kind in ("features", "baselines") for path in cache_folder(kind).glob("*")
    }


def test_what_was_used_longest_ago_is_dropped_and_downloads_stay():
    download = save_image(cache_folder("datasets") / "a.bmp", patterns([0], side=64)[0])
    keep("a"), keep("b", "baselines"), keep("c"), keep("a"), keep("d")
    assert kept() == {"a", "c", "d"} and download.exists()


def test_an_entry_stays_while_a_tensor_maps_it():
    keep("a")
    with CacheEntry("features", "a", 1) as entry:
        mapped = np.memmap(entry.path, np.uint8, "c")
        entry.hold_for(mapped)
    view = torch.from_numpy(mapped)[5:]
    del mapped
    keep("b"), keep("c", limit=2500)
    assert kept() == {"a", "c"}
    del view
    keep("c", limit=1500)
    assert kept() == {"c"}


@pytest.mark.slow
def test_an_entry_stays_while_another_process_has_it_open(own_cache):
    write_classes("data", 4)
    code = "import support; x = support.open_source('data'); print('open', flush=True); input()"
    process = start("-c", code, stdin=subprocess.PIPE)
    try:
        assert process.stdout.readline() == "open\n"
        keep("a")
        assert list(own_cache.rglob("*.pixels"))
    finally:
        process.kill()
        process.communicate()
    keep("a")
    assert not list(own_cache.rglob("*.pixels"))


def test_a_source_over_the_limit_is_kept_while_open_and_displaces_nothing(own_cache):
    keep("a")
    images = open_source(write_classes("data", 4), cache_gb=5e-6)
    assert "dataset.cache_gb" in said(images) and list(own_cache.rglob("*.pixels"))
    assert_current(images)
    del images
    assert kept() == {"a"} and not list(own_cache.rglob("*.pixels"))


def test_old_pixels_that_cannot_be_removed_yet_go_later(monkeypatch, own_cache):
    def unlink_as_on_windows(path, missing_ok=False, unlink=Path.unlink):
        if path.suffix == ".pixels":
            raise PermissionError(13, "in use")
        unlink(path, missing_ok)

    open_source(write_classes("data", 4))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", unlink_as_on_windows)
        assert_current(open_source(write_classes("data", 5)))
    assert_current(open_source("data"))
    assert len(list(own_cache.rglob("*.pixels"))) == 1


@pytest.mark.parametrize("exists", [False, True])
def test_only_the_owner_can_enter_the_cache(own_cache, exists):
    if exists:
        own_cache.mkdir(parents=True)
        own_cache.chmod(0o755)
    with CacheEntry("features", "a", 1):
        assert own_cache.stat().st_mode & 0o777 == 0o700
