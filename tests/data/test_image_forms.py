"""An image is recognised by its content, and gives the same features in any form."""

import io
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from support import linear_profile, open_source, save_image, write_encoder

import simclr
from simclr.images import file_content, is_image_file, open_image
from simclr.preprocessing import Preprocessing

PHOTO = load_sample_images().images[0]
SMALL = Preprocessing((16, 16, 3), (0.5,) * 3, (0.25,) * 3, stored_size=(24, 36))


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    return exif.tobytes()


def pixels_of(source):
    with open_image(source, "auto", None) as opened:
        return np.asarray(opened.blocks[0])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "GIF", "BMP", "PPM", "JPEG2000"])
def test_a_file_without_an_extension(kind):
    path = save_image("1.2.840.113619.2", PHOTO[:20, :30], format=kind)
    assert is_image_file(path) and is_image_file(path.read_bytes())
    assert pixels_of(path).shape == (20, 30, 3)


@pytest.mark.parametrize("content", [b"", b"BMW,Audi,Opel\n", b"P5 is sick", b"\0\0\0 ftypisom"])
def test_other_files_are_not_images(content):
    Path("LICENSE").write_bytes(content)
    assert not any(map(is_image_file, ["LICENSE", "absent", "."]))


def test_a_heic_photo_is_turned_once_and_registers_no_plugin():
    photo = np.asarray(Image.fromarray(PHOTO).resize((96, 64)))
    pillow_heif.from_pillow(Image.fromarray(photo)).save("IMG_1", quality=95, exif=turned())
    assert is_image_file("IMG_1")
    assert np.abs(pixels_of("IMG_1") - np.rot90(photo, -1).astype(int)).mean() < 4
    assert "HEIF" not in Image.OPEN


def test_an_open_file_is_read_whole_and_keeps_its_position():
    file = io.BytesIO(content := save_image("a.png", PHOTO[:20, :30]).read_bytes())
    file.seek(7)
    np.testing.assert_array_equal(pixels_of(file), PHOTO[:20, :30])
    assert file_content(file) == content and file.tell() == 7


@pytest.mark.parametrize("options", [{}, {"exif": turned()}, {"icc_profile": linear_profile()}])
def test_a_jpeg_has_the_same_features_as_a_pillow_image(options):
    encoder, path = simclr.load_encoder(write_encoder(SMALL)), save_image("a.jpg", PHOTO, **options)
    expected, image = encoder.embed(path), Image.open(path)
    for form in (image, image, path.read_bytes(), Image.open(io.BytesIO(path.read_bytes()))):
        assert torch.equal(encoder.embed(form), expected)
    np.testing.assert_array_equal(image, Image.open(path))  # it still has its full size
    image.paste(0, (0, 0, 400, 400))
    assert not torch.allclose(encoder.embed(image), expected, rtol=0.01)


def test_a_new_model_sees_a_jpeg_as_its_loaded_image_and_its_array():
    paths = [save_image(f"data/{n}.jpg", np.roll(PHOTO, 99 * n, axis=1)) for n in range(4)]
    encoder = simclr.load_encoder(write_encoder(open_source("data").preprocessing))
    loaded = Image.open(paths[0]).convert("RGB")
    for form in (loaded, np.asarray(loaded)):
        assert torch.equal(encoder.embed(form), encoder.embed(paths[0]))
