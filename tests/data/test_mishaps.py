"""Full disks, abandoned locks, and images that vanish."""

import os
import resource
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from filelock import SoftFileLock
from support import open_source, patterns, write_classes

from simclr.config.dataset import DatasetSettings
from simclr.io import cache
from simclr.io.errors import UserError


@pytest.mark.parametrize("can_allocate", [True, False])
def test_a_scratch_matrix_has_its_space_before_it_is_written(monkeypatch, can_allocate):
    if not can_allocate:
        monkeypatch.delattr(os, "posix_fallocate", raising=False)
    sizes, memmap = [], np.memmap

    def mapped(file, *given, **options):
        sizes.append(512 * os.fstat(file.fileno()).st_blocks)
        return memmap(file, *given, **options)

    monkeypatch.setattr(np, "memmap", mapped)
    np.testing.assert_array_equal(cache.scratch_matrix(100, 300), np.zeros((100, 300)))
    assert sizes[0] >= 120_000


def test_a_write_that_fails_names_the_folder_to_change():
    folder, limits = write_classes("data", 8), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(UserError, match="TMPDIR"):
            cache.scratch_matrix(100, 300)
        with pytest.raises(UserError, match="TMPDIR"):
            open_source(patterns([0] * 24))
        with pytest.raises(UserError, match="XDG_CACHE_HOME"):
            open_source(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(open_source(folder).store.pixels) == 24


@pytest.mark.parametrize("is_cached", [True, False])
def test_an_image_that_is_deleted_while_in_use_is_named(is_cached):
    images = open_source(write_classes("data", 10), cache=is_cached)
    Path("data/checks/003.png").unlink()
    with pytest.raises(UserError, match="checks/003.png.*No such file"):
        images.pixels(np.arange(30))
        spec = replace(images.store.spec, shape=(8, 8, 3))
        images.store.decoded_as(spec, DatasetSettings(source="data"))


def test_a_second_encoder_decodes_only_the_images_that_it_sees():
    images = open_source(write_classes("data", 10))
    cropped = replace(images.preprocessing, input_shape=(8, 8, 1), stored_size=None, center_crop=1)
    cropped = replace(cropped, mean=(0.5,), std=(0.2,))
    Path("data/checks/003.png").unlink()
    others = images.seen_as(cropped, DatasetSettings(source="data"))
    assert others.pixels(np.arange(3)).values.shape == (3, 8, 8, 1)
    with pytest.raises(UserError, match="checks/003.png.*No such file"):
        others.pixels(np.arange(30))


@pytest.mark.slow
def test_locks_of_a_job_that_was_killed_on_another_host(monkeypatch):
    monkeypatch.setattr(cache, "FileLock", SoftFileLock)  # as on a file system without flock
    monkeypatch.setattr(cache, "_IDLE_HOLDER_SECONDS", 0.05)
    with cache.CacheEntry("features", "old", 1) as old:
        old.path.write_bytes(bytes(1000))
    root, long_ago = old.path.parent.parent, time.time() - 1e7
    for marker in (root / "lock", root / "holds" / "old.1"):
        marker.write_text("1234\nanother-host\n")
        os.utime(marker, (long_ago, long_ago))
    with cache.CacheEntry("features", "new", 1e-6) as new:
        new.make_room(1000)
    assert not old.path.exists()
