import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support import finish, open_source, patterns, save_image, start, unit_pixels, write_classes

from simclr._data import workers
from simclr._errors import UserError

pytestmark = pytest.mark.usefixtures("own_cache")


def assert_current(images):
    on_disk = [np.asarray(Image.open(path)) for path in sorted(Path("data").rglob("*.png"))]
    np.testing.assert_allclose(unit_pixels(images) * 255, on_disk, atol=1e-3)


def test_only_what_changed_is_decoded_again(monkeypatch, own_cache):
    open_source(write_classes("data", 4))
    decoded, decode = [], workers.decode
    monkeypatch.setattr(workers, "decode", lambda *given: decoded.append(1) or decode(*given))
    assert_current(open_source("data"))
    assert not decoded

    changed = Path("data/bars/001.png")
    times = changed.stat()
    save_image(changed, patterns([2], seed=7)[0])
    os.utime(changed, ns=(times.st_atime_ns, times.st_mtime_ns))
    save_image("data/bars/000a.png", patterns([1], seed=8)[0])
    Path("data/checks/000.png").unlink()
    assert_current(open_source("data"))
    assert len(decoded) == 2 and len(list(own_cache.rglob("*.pixels"))) == 1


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


def test_a_small_disk_streams_and_small_shared_memory_is_explained(monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5000))
    assert_current(open_source(write_classes("data", 4)))
    assert "streaming, since" in capsys.readouterr().err
    with pytest.raises(UserError, match="XDG_CACHE_HOME"):
        open_source("data", cache=True)
    if Path("/dev/shm").is_dir():
        with pytest.raises(UserError, match="--shm-size"):
            open_source("data", num_workers=2)


@pytest.mark.slow
def test_killed_and_simultaneous_builds_leave_a_right_cache():
    write_classes("data", 100)
    Path("dying.py").write_text(
        "import itertools, os, support\n"
        "from simclr._data import workers\n"
        "decode, calls = workers.decode, itertools.count()\n"
        "workers.decode = lambda *a: os.kill(os.getpid(), 9) if next(calls) > 270 else decode(*a)\n"
        "support.open_source('data')\n"
    )
    finish(start("dying.py"), status=-9)
    for process in [start("-c", "import support; support.open_source('data')") for _ in range(2)]:
        finish(process)
    assert_current(open_source("data"))


@pytest.mark.slow
def test_workers_under_spawn():
    shutil.make_archive("data", "zip", write_classes("data", 4))
    Path("spawning.py").write_text(
        "import multiprocessing, numpy, support\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.set_start_method('spawn')\n"
        "    images = support.open_source('data.zip', cache=False, num_workers=1, mean=0, std=1)\n"
        "    numpy.save('pixels.npy', support.unit_pixels(images))\n"
    )
    finish(start("spawning.py"))
    np.testing.assert_array_equal(np.load("pixels.npy"), unit_pixels(open_source("data")))
