"""16-bit and float images get a range where one is stored, and are otherwise right or refused."""

import struct
import zlib
from dataclasses import replace
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from support import open_source, patterns, saved, unit_pixels, write_encoder

import simclr
from simclr.config.dataset import DatasetSettings
from simclr.data.ranges import fit_value_ranges
from simclr.io.errors import UserError
from simclr.models.encoder import Encoder
from simclr.models.loading import adjusted, read_weights
from simclr.models.weights import Weights
from simclr.preprocessing import Preprocessing
from simclr.training.inputs import DataSource

BYTES = patterns([0, 1] * 5)
BYTES[:, 4:8, 4:8] = 255
PHOTOS = Preprocessing((16, 16, 3), (0.5,) * 3, (0.25,) * 3)


def of_bits(bits, hot=None):
    pixels = (BYTES * ((2**bits - 1) / 255)).round().astype(np.uint16)
    if hot:
        pixels[:, 0, 0] = hot
    return pixels


def fitted_on(pixels, **settings):
    source = DataSource(DatasetSettings(**settings), pixels)
    weights = adjusted(read_weights(write_encoder(PHOTOS)), source.settings)
    return Encoder(source.sized(weights, source.manifest(), torch.device("cpu"), fitting=True))


@pytest.mark.parametrize(
    ("pixels", "key"),
    [
        (of_bits(10), "uint16_range=0,1023"),
        (of_bits(12, hot=65535), "uint16_range=0,4095"),
        (of_bits(14)[:1], "uint16_range=0,16383"),
        ([*of_bits(16), *of_bits(12)[:3]], "uint16_range"),
        (BYTES.astype(np.float32), "float_range=0,255"),
        (BYTES / 127.5 - 1.5, "float_range"),
        (of_bits(12) / 65535, "float_range"),
    ],
)
def test_an_encoder_of_photos_refuses_other_ranges_in_silence(pixels, key, capsys):
    with pytest.raises(UserError, match=f"dataset.{key}"):
        simclr.load_encoder(write_encoder(PHOTOS)).embed(pixels)
    assert capsys.readouterr() == ("", "")


def test_full_ranges_blank_images_and_stated_ranges_pass():
    encoder = simclr.load_encoder(name := write_encoder(PHOTOS))
    for pixels in (of_bits(16), BYTES / 255):
        torch.testing.assert_close(encoder.embed(pixels), encoder.embed(BYTES))
        torch.testing.assert_close(encoder.embed(pixels * 0), encoder.embed(BYTES * 0))
    assert len(simclr.load_encoder(name, uint16_range=(0, 65535)).embed(of_bits(12))) == 10


def test_a_dark_image_passes_if_it_shows_that_it_has_sixteen_bits():
    encoder, dark = simclr.load_encoder(write_encoder(PHOTOS)), BYTES[0] // 6
    torch.testing.assert_close(encoder.embed(dark * np.uint16(257)), encoder.embed(dark))
    night = np.random.default_rng(0).integers(100, 9000, (64, 64, 3), np.uint16)
    with pytest.raises(UserError, match="state 0,65535"):
        encoder.embed(night)
    night[9:12, 9:12] = 50000  # a lamp
    torch.testing.assert_close(encoder.embed(night), encoder.embed(night / 65535))


def test_a_range_that_was_stated_or_stored_earlier_vouches_for_no_later_images():
    content = saved(write_encoder(replace(PHOTOS, uint16_range=(0, 4095))))
    del content["preprocessing"]["uint16_seen"]
    torch.save(content, "earlier.pt")
    for encoder in (
        fitted_on(of_bits(12), uint16_range=(0, 4095)),
        simclr.load_encoder("earlier.pt"),
    ):
        assert len(encoder.embed(of_bits(12))) == 10
        with pytest.raises(UserError, match="uint16_range=0,65535"):
            encoder.embed(of_bits(16))


@pytest.mark.parametrize(("bits", "hot"), [(10, None), (12, 65535), (12, 20000), (16, None)])
def test_fitting_measures_a_range_that_hot_pixels_do_not_set(bits, hot):
    pixels, expected = of_bits(bits, hot), (0, 2**bits - 1)
    assert fitted_on(pixels).preprocessing.uint16_range == expected
    assert open_source(pixels).preprocessing.uint16_range == expected


def test_a_measured_range_is_returned_as_a_note_and_not_printed(capsys):
    facts = open_source(of_bits(12)).store.facts
    capsys.readouterr()
    preprocessing, (note,) = fit_value_ranges(PHOTOS, facts)
    assert "dataset.uint16_range=0,4095" in note.text and capsys.readouterr() == ("", "")
    assert fit_value_ranges(preprocessing, facts) == (preprocessing, [])


def test_a_measured_range_serves_a_dark_image_alone_but_not_another_sensor():
    for bits, other in [(12, 16), (16, 12)]:
        encoder, pixels = fitted_on(of_bits(bits)), of_bits(bits)
        pixels[0] //= 30
        torch.testing.assert_close(encoder.embed(pixels[0]), encoder.embed(pixels)[:1])
        with pytest.raises(UserError, match=f"uint16_range=0,{2**other - 1}"):
            encoder.embed(of_bits(other))


def test_a_join_on_tensors_converts_the_range_that_all_its_members_have_met():
    pixels, weights = (BYTES * 7.3).astype(np.float32), read_weights(write_encoder(PHOTOS))
    ranges = [{"float_range": (0, 4095), "uint16_range": (0, 1023)}, {"float_range": (0, 2047)}]
    members = [replace(weights, preprocessing=replace(PHOTOS, **each)) for each in ranges]
    both = Encoder(Weights.joined(members))
    found = both(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 4095)
    torch.testing.assert_close(found, both.embed(pixels), atol=1e-4, rtol=0)


def test_a_join_of_picked_bands_leaves_the_check_of_ranges_to_its_members():
    weights = read_weights(write_encoder(PHOTOS))
    bright = replace(PHOTOS, bands=(3, 2, 1), uint16_range=(0, 4095), uint16_seen=(0, 1))
    dim = replace(PHOTOS, uint16_seen=(0, 1 / 16))
    both = Weights.joined([replace(weights, preprocessing=each) for each in (bright, dim)])
    source = DataSource(DatasetSettings(), of_bits(12))
    assert len(source.images(source.manifest(), both.preprocessing).splits.train) == 10


def test_temperatures_are_stretched_and_their_zero_borders_must_be_declared():
    pixels = BYTES.astype(np.uint16) * 8 + 29000
    low, high = fitted_on(pixels).preprocessing.uint16_range
    assert 28000 < low < 29500 and 31000 < high < 32000
    pixels[:5, :4] = 0
    for opening in (fitted_on, open_source):
        with pytest.raises(UserError, match="dataset.nodata=0"):
            opening(pixels)
    assert open_source(pixels, nodata=0).preprocessing.std[0] < 0.03
    assert open_source(pixels, nodata="none").preprocessing.std[0] > 0.2


def test_zero_borders_stay_black_and_count_in_no_measure():
    pixels = np.random.default_rng(0).integers(900, 4000, (6, 16, 16, 3), np.uint16)
    pixels[:2], pixels[2:4, :9] = 0, 0
    images, data = open_source(pixels), pixels[pixels.any(axis=3)] / 4095
    np.testing.assert_allclose(unit_pixels(images), pixels / 4095, atol=1e-6)
    np.testing.assert_allclose(images.preprocessing.mean, data.mean(axis=0), rtol=1e-3)
    np.testing.assert_allclose(images.preprocessing.std, data.std(axis=0), rtol=1e-3)


def test_an_area_of_65535_is_refused_where_it_would_set_the_range():
    pixels = of_bits(12)
    pixels[0, :4] = 65535
    with pytest.raises(UserError, match="dataset.nodata=65535"):
        open_source(pixels)
    assert open_source((BYTES > 128) * np.uint16(65535)).preprocessing.uint16_range == (0, 65535)


def write_png_of_twelve_bits(name, pixels):
    png, chunk = imagecodecs.png_encode(pixels), b"sBIT\x0c\x0c\x0c"
    chunk = struct.pack(">I7sI", 3, chunk, zlib.crc32(chunk))
    Path(name).write_bytes(png[:33] + chunk + png[33:])


@pytest.mark.parametrize(
    "write",
    [
        write_png_of_twelve_bits,
        lambda *it: tifffile.imwrite(*it, extratags=[(281, "H", 3, (4095,) * 3)]),
        lambda *it: tifffile.imwrite(*it, ome=True, metadata={"SignificantBits": 12}),
    ],
)
def test_a_file_may_state_its_significant_bits(write):
    write("a", of_bits(12)[0])
    encoder = simclr.load_encoder(write_encoder(PHOTOS))
    torch.testing.assert_close(encoder.embed("a"), encoder.embed(BYTES[0]), atol=1e-2, rtol=0)


def test_an_earlier_model_of_dark_images_still_takes_them_as_it_was_trained():
    content = saved(write_encoder(replace(PHOTOS, mean=(0.03,) * 3, std=(0.02,) * 3)))
    for key in ("use_metadata", "uint16_seen", "float_seen"):
        del content["preprocessing"][key]
    torch.save(content, "earlier.pt")
    write_png_of_twelve_bits("a", of_bits(12)[0])
    encoder = simclr.load_encoder("earlier.pt")
    torch.testing.assert_close(encoder.embed("a"), encoder.embed(of_bits(12)[0] / 65535))


@pytest.mark.parametrize("convert", [lambda x: x / np.float32(255), np.float32, np.int64])
def test_dark_images_in_another_type_get_the_features_of_their_bytes(convert):
    encoder = fitted_on(convert(dark := BYTES // 6))
    torch.testing.assert_close(encoder.embed(convert(dark)), encoder.embed(dark))
