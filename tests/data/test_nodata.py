"""Pixels that hold no data are left out of every measure, and filled."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from support import TINY, open_source, unit_pixels

import simclr
from simclr.data.ranges import check_images
from simclr.io.errors import UserError
from simclr.preprocessing import Preprocessing

LOWEST = float(np.finfo(np.float32).min)


def write_tiles(marker, dtype="f4", tag=None, top=0.6, side=16, count=6):
    """Gives the tiles, with NaN in their holes. One tile is whole, and one is all hole."""
    Path("data").mkdir()
    tiles = np.random.default_rng(0).uniform(top / 2, top, (count, side, side, 5))
    tiles = (tiles * np.linspace(0.5, 1, count)[:, None, None, None]).astype(dtype).astype(float)
    for number, tile in enumerate(tiles):
        tile[: side * number // (count - 1)] = np.nan
        tifffile.imwrite(
            f"data/{number}.tif",
            np.where(np.isnan(tile), marker, tile).astype(dtype),
            photometric="minisblack",
            planarconfig="contig",
            extratags=[(42113, "s", 0, tag, True)] if tag else [],
        )
    return tiles


@pytest.mark.parametrize(
    ("marker", "dtype", "tag", "setting", "top", "white"),
    [
        (-9999, "f4", "-9999", "auto", 0.6, 1),
        (-9999.9, "f4", None, -9999.9, 0.6, 1),
        (np.nan, "f4", "nan", "auto", 0.6, 1),
        (np.nan, "f4", None, "nan", 0.6, 1),
        (LOWEST, "f4", "-3.40282346638529e+38", "auto", 0.6, 1),
        (LOWEST, "f4", None, -3.4e38, 0.6, 1),
        (np.finfo(float).min, "f8", "-1.7976931348623157e+308", "auto", 0.6, 1),
        (-32768, "i2", "-32768", "auto", 4000, 4095),
        (65535, "u2", "65535", "auto", 4000, 4095),
        (0, "u2", None, 0, 4000, 4095),
        (255, "u1", "255", "auto", 200, 255),
    ],
)
def test_holes_are_left_out_and_filled(marker, dtype, tag, setting, top, white):
    tiles = write_tiles(marker, dtype, tag, top) / white
    images = open_source("data", nodata=setting)
    np.testing.assert_allclose(images.preprocessing.mean, np.nanmean(tiles, (0, 1, 2)), rtol=1e-3)
    np.testing.assert_allclose(images.preprocessing.std, np.nanstd(tiles, (0, 1, 2)), rtol=1e-3)
    means = np.nanmean(tiles[:-1], (1, 2), keepdims=True)
    filled = [*np.where(np.isnan(tiles[:-1]), means, tiles[:-1]), np.zeros_like(tiles[0])]
    np.testing.assert_allclose(unit_pixels(images), filled, atol=1e-5 if top < 1 else 0.51 / white)


def test_neither_marker_nor_fill_bleeds_into_a_neighbour():
    tile = np.full((60, 60), 0.2, np.float32)
    tile[40:], tile[np.r_[:7, 11:13]] = 0.8, -9999
    size = {"input_shape": (12, 12, 1), "stored_size": (12, 12)}
    seen = unit_pixels(open_source(np.stack([tile] * 2), nodata=-9999, **size))
    np.testing.assert_allclose(seen[0, 0], tile[tile > 0].mean(), atol=1e-6)
    np.testing.assert_allclose(seen[0, 1:6], 0.2, atol=1e-6)


def test_in_eight_bits_a_hole_has_the_marker_in_all_bands():
    tile = np.full((8, 8, 3), (200, 0, 0), np.uint8)
    tile[:2], tile[2:5] = 0, (100, 50, 0)
    expected = np.where(tile.any(2, keepdims=True), tile, (150, 25, 0))
    np.testing.assert_allclose(unit_pixels(open_source(tile[None], nodata=0))[0] * 255, expected)


@pytest.mark.parametrize(
    ("marker", "named"), [(-9999, "-9999"), (LOWEST, r"-3.40282e\+38"), (np.nan, "nan")]
)
def test_an_undeclared_marker_is_named_with_the_setting(marker, named):
    write_tiles(marker)
    with pytest.raises(UserError, match=f"dataset.nodata={named}"):
        open_source("data")


def test_an_undeclared_marker_is_named_under_an_encoders_own_scale():
    write_tiles(-9999)
    facts = open_source("data", float_range=(-9999, 1)).store.facts
    with pytest.raises(UserError, match="dataset.nodata=-9999"):
        check_images(facts, Preprocessing((16, 16, 5), (0,) * 5, (1,) * 5))


def test_data_that_reaches_a_usual_marker_is_data():
    scans = np.random.default_rng(0).integers(-999, 2000, (4, 16, 16)).astype(np.int16)
    scans[:, 0, 0], scans[:, 0, 1] = -999, 2000
    assert open_source(scans).preprocessing.float_range == (-999, 2000)


@pytest.mark.slow
def test_the_marker_and_the_band_axis_travel_with_the_weights():
    tiles = np.random.default_rng(0).uniform(size=(8, 12, 8, 10)).astype(np.float32)
    tiles[:, :, :2] = np.nan
    dataset = {"nodata": "nan", "band_axis": "first", "valid_size": 0}
    run = simclr.pretrain(TINY, data=tiles, max_steps=1, dataset=dataset, **{"monitor.enabled": 0})
    filled = np.where(np.isnan(tiles), np.nanmean(tiles, (2, 3), keepdims=True), tiles)
    expected = simclr.load_encoder(run, band_axis="last").embed(filled.transpose(0, 2, 3, 1))
    torch.testing.assert_close(simclr.load_encoder(run).embed(tiles), expected, atol=1e-4, rtol=0)


def test_a_tag_that_all_files_share_becomes_the_encoders():
    write_tiles(-9999, tag="-9999")
    assert open_source("data").preprocessing.nodata == -9999
