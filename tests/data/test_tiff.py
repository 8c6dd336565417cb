"""Stacks and maps, as the programs that make them write them."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from support import open_source, unit_pixels

from simclr.data import workers
from simclr.images import tiff
from simclr.io.errors import UserError

STACK = np.random.default_rng(0).integers(256, size=(18, 20, 12), dtype=np.uint8)
PLACE = [(33550, "d", 3, (0.6, 0.6, 0), True), (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0), True)]


@pytest.fixture(autouse=True)
def _folder(_in_an_empty_folder):
    Path("data").mkdir()


def stored(**settings):
    return open_source("data", **settings).store.pixels[0]


def appended(path):
    for page in STACK:
        tifffile.imwrite(path, page, append=True)


def by_pillow(path):
    first, *rest = map(Image.fromarray, STACK)
    first.save(path, save_all=True, append_images=rest)


def in_colour(path):
    for page in STACK.reshape(6, 3, 20, 12):
        tifffile.imwrite(path, page.transpose(1, 2, 0), append=True)


def with_a_thumbnail_and_a_mask(path):
    appended(path)
    tifffile.imwrite(path, STACK[0, ::4, ::4], append=True)
    tifffile.imwrite(path, STACK[0] > 9, append=True, subfiletype=4, photometric="mask")


@pytest.mark.parametrize(
    "write",
    [
        appended,
        by_pillow,
        in_colour,
        with_a_thumbnail_and_a_mask,
        lambda path: tifffile.imwrite(path, STACK.reshape(9, 2, 20, 12), imagej=True),
        lambda path: tifffile.imwrite(path, STACK, imagej=True, truncate=True),
        lambda path: tifffile.imwrite(path, STACK, ome=True, metadata={"axes": "ZYX"}),
    ],
)
def test_every_page_is_a_band(write):
    write("data/a.tif")
    np.testing.assert_array_equal(stored(), STACK.transpose(1, 2, 0))


def test_pages_of_two_sizes_are_refused():
    for page in (STACK[0], STACK[1, 2:]):
        tifffile.imwrite("data/a.tif", page, append=True)
    with pytest.raises(UserError, match="12 x 18 pixels and some 12 x 20"):
        stored()


def test_a_stack_is_never_in_memory_whole(monkeypatch):
    pages = np.arange(100, dtype=np.uint8).repeat(400 * 400).reshape(100, 400, 400)
    tifffile.imwrite("data/a.tif", pages)
    small = {"input_shape": (4, 4, 100), "cache": False}
    digest = open_source("data", **small).store.facts["digest"]
    monkeypatch.setattr(workers, "_LARGE_FILE", 1000)
    tracemalloc.start()
    images = open_source("data", **small)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < pages.nbytes / 4 and images.store.facts["digest"] == digest
    np.testing.assert_allclose(unit_pixels(images)[0, 0, 0] * 255, range(100), atol=1e-3)


@pytest.mark.parametrize("limit", ["_MAX_VALUES", "_MAX_BYTES_AT_ONCE"])
def test_too_much_is_refused(limit, monkeypatch):
    appended("data/a.tif")
    monkeypatch.setattr(tiff, limit, 100)
    with pytest.raises(UserError, match="a.tif.*over the limit.*tiles"):
        stored()


def write_four_bands(last, tags):
    tile = np.dstack([*STACK[:3], last])
    tifffile.imwrite("data/a.tif", tile, photometric="rgb", extrasamples=[2], extratags=tags)
    return tile


def test_the_fourth_band_of_a_map_is_data():
    tile = write_four_bands(STACK[3], PLACE)
    np.testing.assert_array_equal(stored(), tile)
    with pytest.raises(UserError, match="4 bands where 3"):
        stored(input_shape=(12, 12, 3))


def test_the_outline_of_a_mosaic_is_still_transparency():
    inside = STACK[3] > 99
    tile = write_four_bands(inside * np.uint8(255), PLACE)
    np.testing.assert_array_equal(stored(), np.where(inside[..., None], tile[..., :3], 255))
    assert not any("alpha" in note.text for note in open_source("data").notes)


def test_alpha_that_is_never_clear_or_opaque_is_data():
    tile = write_four_bands(STACK[3], [])
    np.testing.assert_array_equal(stored(), tile)


def test_alpha_that_may_be_data_gets_a_notice():
    tile = write_four_bands(np.where(STACK[3] > 128, 255, STACK[3]), [])
    assert stored().shape[2] == 3
    assert any("dataset.input_shape=12,12,4" in note.text for note in open_source("data").notes)
    np.testing.assert_array_equal(stored(input_shape=(12, 12, 4), stored_size=(20, 12)), tile)
