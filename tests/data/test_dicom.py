"""DICOM files against the formulas of the standard."""

import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from pydicom import Dataset, encaps, uid

from simclr.images.decoding import open_image
from simclr.images.dicom import patient_id
from simclr.io.errors import UserError

STORED = np.random.default_rng(0).integers(0, 4096, (12, 10), np.uint16)
RESCALED = {"RescaleSlope": 2, "RescaleIntercept": -1024}
WINDOW = {"WindowCenter": [1000.5, 40], "WindowWidth": [2001, 80]}


def write(pixels=STORED, model="MONOCHROME2", bits=12, encoded=None, **tags):
    dataset = Dataset()
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels, model, bits)
    dataset.update(tags)
    if encoded:
        dataset.file_meta.TransferSyntaxUID = encoded[0]
        dataset.PixelData = encaps.encapsulate([encoded[1]])
    dataset.save_as("a.dcm", enforce_file_format=True)
    return "a.dcm"


def shown(file):
    with open_image(file, "auto", None) as opened:
        return opened.blocks[0].squeeze()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, STORED / 4095),
        (RESCALED, STORED / 4095),
        ({"model": "MONOCHROME1"}, 1 - STORED / 4095),
        (RESCALED | WINDOW, ((2.0 * STORED - 1024) / 2000).clip(0, 1)),
        ({"model": "MONOCHROME1"} | WINDOW, 1 - (STORED / 2000).clip(0, 1)),
        ({"pixels": STORED.astype(np.int16) - 2048}, STORED / 4095),
        ({"bits": 16}, (STORED - STORED.min()) / np.ptp(STORED)),
    ],
)
def test_rescale_window_and_inversion(options, expected):
    np.testing.assert_allclose(shown(write(**options)), expected, atol=3e-3)


def test_a_lookup_table_stands_for_the_window():
    table = Dataset()
    table.add_new("LUTDescriptor", "US", [4096, 0, 10])
    table.add_new("LUTData", "US", (np.arange(4096) // 8).tolist())
    np.testing.assert_allclose(shown(write(VOILUTSequence=[table])), STORED // 8 / 1023, atol=1e-6)


def test_colour_and_lossless_compression():
    colour = np.dstack([STORED // 16, STORED // 32, STORED // 64]).astype(np.uint8)
    np.testing.assert_array_equal(shown(write(colour, "RGB", 8)), colour)
    jpeg = imagecodecs.jpeg8_encode(STORED, lossless=True, bitspersample=12)
    jpeg_ls = imagecodecs.jpegls_encode(STORED)
    for encoded in [(uid.JPEGLosslessSV1, jpeg), (uid.JPEGLSLossless, jpeg_ls)]:
        np.testing.assert_allclose(shown(write(encoded=encoded)), STORED / 4095, atol=1e-6)


def test_a_volume_is_refused():
    with pytest.raises(ValueError, match="volume of 3 frames"):
        shown(write(np.stack([STORED] * 3)))


def test_the_patient_and_the_extra(monkeypatch):
    file = write(PatientID="p7")
    assert patient_id(file) == patient_id(Path(file).read_bytes()) == "p7"
    assert patient_id(b"damaged") == ""
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(UserError, match=r"\[dicom\]"):
        shown(file)
