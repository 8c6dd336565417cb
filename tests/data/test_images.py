"""Each form of image against its clean twin."""

import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from support import (
    class_names,
    linear_profile,
    open_source,
    patterns,
    save_image,
    srgb_of_linear,
    unit_pixels,
    write_classes,
)

from simclr.data.workers import decode_chunks
from simclr.images.decoding import decode
from simclr.images.spec import DecodeSpec
from simclr.io.errors import UserError

CLEAN = patterns([0], noise=0)[0]


@pytest.fixture(autouse=True)
def _folder(_in_an_empty_folder):
    Path("data").mkdir()


def seen(**settings):
    return unit_pixels(open_source("data", **settings))


@pytest.mark.parametrize(
    ("name", "mode", "options", "tolerance"),
    [
        ("a.PNG", "RGB", {}, 0),
        ("a.Bmp", "RGB", {}, 0),
        ("a.TIFF", "RGB", {"compression": "tiff_lzw"}, 0),
        ("a.webp", "RGB", {"lossless": True}, 0),
        ("a.JPEG", "RGB", {"quality": 100, "subsampling": 0}, 4),
        ("a.jpg", "CMYK", {"quality": 100, "subsampling": 0}, 4),
        ("a.tif", "CMYK", {}, 0),
        ("a.gif", "P", {}, 0),
        ("a.png", "P", {}, 0),
        ("a.tif", "P", {}, 0),
    ],
)
def test_formats_and_modes(name, mode, options, tolerance):
    image = Image.fromarray(CLEAN).convert(mode, palette=Image.Palette.ADAPTIVE)
    save_image(f"data/{name}", image, **options)
    np.testing.assert_allclose(seen()[0] * 255, CLEAN, atol=tolerance + 1e-3)


def test_mixed_modes_and_sizes():
    grey = CLEAN[:, :, 0]
    save_image("data/a.png", CLEAN)
    save_image("data/b.png", grey)
    save_image("data/c.png", np.full((40, 90, 3), (10, 20, 30), np.uint8))
    expected = [CLEAN, np.dstack([grey] * 3), np.full_like(CLEAN, (10, 20, 30))]
    np.testing.assert_allclose(seen() * 255, expected, atol=1e-3)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize(
    ("settings", "behind"), [({}, 255), ({"background": (0, 90, 200)}, (0, 90, 200))]
)
def test_transparency_is_laid_over_the_background(name, settings, behind):
    alpha = np.tile(np.arange(16, dtype=np.uint8) * 17, (16, 1))[:, :, None]
    save_image(f"data/{name}", np.dstack([CLEAN, alpha]), lossless=True)
    expected = CLEAN * (alpha / 255) + np.array(behind) * (1 - alpha / 255)
    np.testing.assert_allclose(seen(**settings)[0] * 255, expected, atol=0.51)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, CLEAN[:, ::-1]),
        (3, np.rot90(CLEAN, 2)),
        (5, CLEAN.swapaxes(0, 1)),
        (6, np.rot90(CLEAN)),
        (8, np.rot90(CLEAN, 3)),
    ],
)
def test_exif_orientation(name, orientation, stored):
    exif = Image.Exif()
    exif[274] = orientation
    options = {"quality": 100, "subsampling": 0} if "jpg" in name else {}
    save_image(f"data/{name}", stored, exif=exif, **options)
    np.testing.assert_allclose(seen()[0] * 255, CLEAN, atol=4)


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_twelve_bits_in_sixteen_share_one_scale(bands, suffix):
    bright = np.random.default_rng(0).integers(4096, size=(16, 16, bands)).astype(np.uint16)
    for name, pixels in {"a": bright, "b": bright // 8}.items():
        imagecodecs.imwrite(f"data/{name}.{suffix}", pixels.squeeze())
    np.testing.assert_allclose(seen() * 4095, [bright, bright // 8], atol=1e-2)


def test_each_depth_has_its_own_scale():
    grey = CLEAN[:, :, 0]
    save_image("data/a.png", grey)
    save_image("data/b.png", grey.astype(np.uint16) * 257)
    tifffile.imwrite("data/c.tif", (grey / 255).astype(np.float32))
    np.testing.assert_allclose(seen()[..., 0], [grey / 255] * 3, atol=1e-6)


@pytest.mark.parametrize("layout", ["contig", "separate", "pages"])
def test_thirteen_bands(layout):
    tile = np.random.default_rng(0).integers(16384, size=(16, 16, 13)).astype(np.uint16)
    options = {} if layout == "pages" else {"planarconfig": layout}
    stored = tile if layout == "contig" else tile.transpose(2, 0, 1)
    tifffile.imwrite("data/a.tif", stored, photometric="minisblack", **options)
    np.testing.assert_allclose(seen()[0] * 16383, tile, atol=1e-2)


def test_unreadable_images_are_named_and_labels_stay_aligned():
    clean = open_source(write_classes("data", 25), test_size=0)
    expected = dict(zip(clean.manifest.names, unit_pixels(clean), strict=True))
    whole = save_image("data/bars/cut.jpg", patterns([0], side=64)[0]).read_bytes()
    Path("data/bars/cut.jpg").write_bytes(whole[: len(whole) // 2])
    Path("data/bars/000a.png").touch()
    Path("data/checks/text.png").write_text("not an image")
    images = open_source("data", test_size=0)
    rows, warning = images.splits.train, " ".join(n.text for n in images.notes if n.is_warning)
    assert all(name in warning for name in ("cut.jpg", "000a.png", "text.png"))
    assert images.names(rows) == list(expected)
    np.testing.assert_array_equal(unit_pixels(images, rows), list(expected.values()))
    assert [class_names(images)[row] for row in rows] == class_names(clean)
    with pytest.raises(UserError, match="cannot be read.*max_unreadable"):
        open_source("data", max_unreadable=0.02)


def test_an_enormous_image_is_refused_from_its_header():
    content = bytearray(save_image("data/a.png", CLEAN).read_bytes())
    content[16:24] = struct.pack(">2I", 40_000, 40_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("data/a.png").write_bytes(content)
    with pytest.raises(UserError, match="a.png.*40000 x 40000.*tiles"):
        open_source("data")


@pytest.mark.parametrize("bands", [1, 3, 4])
def test_one_picture_has_one_pixel_digest_in_any_form(bands):
    picture = patterns([0], bands=bands)[0].squeeze()
    other = picture.copy()
    other[5, 7] ^= 1
    files = [save_image(f"a.{kind}", picture).read_bytes() for kind in ("png", "tif")]
    forms = [*files, Image.fromarray(picture), picture, other, picture.reshape(8, 32, -1)]
    spec = DecodeSpec((8, 8, bands), (255, 255, 255), "auto")
    (chunk,) = decode_chunks(forms, spec, [np.arange(6)])
    assert not chunk.errors
    assert len(set(chunk.facts["pixels"][:4])) == 1 and len(set(chunk.facts["pixels"])) == 3


@pytest.mark.parametrize(("side", "is_noted"), [(64, False), (65, True)])
def test_shrinking_more_than_eight_times_gets_a_notice(side, is_noted):
    save_image("data/a.png", patterns([0], side=side)[0])
    notes = open_source("data", input_shape=(8, 8, 3)).notes
    assert any(f"from {side} x {side} to 8 x 8" in note.text for note in notes) == is_noted


@pytest.mark.parametrize(("name", "space"), [("a.png", "rgb"), ("a.tif", "rgb"), ("a.png", "gray")])
def test_colours_become_srgb(name, space):
    pixels = CLEAN if space == "rgb" else CLEAN[:, :, 0]
    save_image(f"data/{name}", pixels, icc_profile=linear_profile(space))
    np.testing.assert_allclose(seen().squeeze() * 255, srgb_of_linear(pixels), atol=2)
    np.testing.assert_allclose(seen(use_metadata=False).squeeze() * 255, pixels, atol=1e-3)


def test_sixteen_bit_colours_become_srgb():
    pixels = CLEAN * np.uint16(257)
    tifffile.imwrite("data/a.tif", pixels, iccprofile=linear_profile())
    np.testing.assert_allclose(seen()[0] * 255, srgb_of_linear(pixels), atol=2)


@pytest.mark.parametrize("length", [None, 100])
def test_an_srgb_or_damaged_profile_changes_nothing(length):
    save_image("data/a.png", CLEAN, icc_profile=imagecodecs.cms_profile("srgb")[:length])
    np.testing.assert_allclose(seen()[0] * 255, CLEAN, atol=1e-3)


def test_a_deep_pgm_file_spans_its_stated_maximum():
    pixels = CLEAN[:, :, 0].astype(np.uint16) * 16
    content = b"P5 16 16 4095\n" + pixels.astype(">u2").tobytes()
    values, _ = decode(content, DecodeSpec((16, 16, 1), (255, 255, 255), "auto"))
    assert values.dtype == np.uint16
    np.testing.assert_allclose(values[:, :, 0] / 65535, pixels / 4095, atol=1e-4)
