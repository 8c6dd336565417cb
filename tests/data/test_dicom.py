"""DICOM files against the formulas of the standard."""

import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from pydicom import Dataset, dcmread, encaps, uid

from simclr.images.decoding import open_image
from simclr.images.dicom import patient_ids
from simclr.images.formats import is_image_file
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


def test_the_extra_is_named(monkeypatch):
    file = write()
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(UserError, match=r"\[dicom\]"):
        shown(file)


def table_of(entries, first=0, bits=16, vr="US", dtype="<u2"):
    table = Dataset()
    table.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries) % 2**16, first, bits])
    data = entries.tolist() if vr == "US" else entries.astype(dtype).tobytes()
    table.add_new("LUTData", vr, data)
    return [table]


RAMP, SIGNED = np.arange(4096), {"pixels": STORED.astype(np.int16) - 2048}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"VOILUTSequence": table_of(RAMP // 16, bits=8)}, STORED // 16 / 255),
        ({"VOILUTSequence": table_of(RAMP // 16, 0, 8, "OW")}, STORED // 16 / 255),
        ({"VOILUTSequence": table_of(RAMP // 16, 0, 8, "OW", "u1")}, STORED // 16 / 255),
        ({"VOILUTSequence": table_of(RAMP)}, STORED / 4095),
        ({"VOILUTSequence": table_of(RAMP * 16 + 15, bits=12)}, (STORED * 16 + 15) / 65535),
        ({"VOILUTSequence": table_of(np.arange(2**16), vr="OW")}, STORED / 65535),
        ({"VOILUTSequence": table_of(RAMP), "model": "MONOCHROME1"}, 1 - STORED / 4095),
        ({"VOILUTSequence": table_of(RAMP[:256], 1000, 8)}, (STORED - 1000.0).clip(0, 255) / 255),
        ({"VOILUTSequence": table_of(RAMP, -2048)} | SIGNED, STORED / 4095),
        ({"VOILUTSequence": table_of(RAMP, 2**16 - 2048)} | SIGNED, STORED / 4095),
        ({"VOILUTSequence": table_of(RAMP, 2**16 - 9), "RescaleIntercept": -9}, STORED / 4095),
        ({"ModalityLUTSequence": table_of(RAMP // 16, 0, 8, "OW", "u1")}, STORED // 16 / 255),
        ({"ModalityLUTSequence": table_of(RAMP, 2**16 - 2048, 12)} | SIGNED, STORED / 4095),
        ({"ModalityLUTSequence": table_of(RAMP // 2)} | WINDOW, (STORED // 2 / 2000).clip(0, 1)),
        ({"PresentationLUTShape": "INVERSE"}, 1 - STORED / 4095),
        ({"PresentationLUTShape": "INVERSE", "model": "MONOCHROME1"}, 1 - STORED / 4095),
    ],
)
def test_lookup_tables_as_scanners_write_them(options, expected):
    np.testing.assert_allclose(shown(write(**options)), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("bits", "dtype", "factor"), [(8, "u1", 1), (8, "<u2", 1), (16, "<u2", 1), (16, "<u2", 257)]
)
def test_a_palette_of_over_256_colours(bits, dtype, factor):
    colours, tags = np.random.default_rng(1).integers(0, 256, (4096, 3)), {}
    for name, entries in zip(("Red", "Green", "Blue"), factor * colours.T, strict=True):
        tags[f"{name}PaletteColorLookupTableDescriptor"] = [4096, 0, bits]
        tags[f"{name}PaletteColorLookupTableData"] = entries.astype(dtype).tobytes()
    found = shown(write(model="PALETTE COLOR", **tags))
    np.testing.assert_allclose(found, colours[STORED] / 255, atol=1e-6)


def test_a_segmented_palette():
    tags, line = {}, np.array([0, 1, 0, 1, 4095, 65535], "<u2")  # one entry, then a linear segment
    for name in ("Red", "Green", "Blue"):
        tags[f"{name}PaletteColorLookupTableDescriptor"] = [4096, 0, 16]
        tags[f"Segmented{name}PaletteColorLookupTableData"] = line.tobytes()
    found = shown(write(model="PALETTE COLOR", **tags))
    np.testing.assert_allclose(found, np.dstack([STORED / 4095] * 3), atol=1e-4)


@pytest.mark.parametrize("is_implicit", [True, False])
def test_a_file_without_its_preamble(is_implicit):
    dataset = dcmread(write(PatientID="p7"))
    Dataset(dataset).save_as("IM0001", implicit_vr=is_implicit, little_endian=True)
    assert b"DICM" not in Path("IM0001").read_bytes() and is_image_file("IM0001")
    np.testing.assert_allclose(shown("IM0001"), STORED / 4095, atol=1e-6)


def test_files_without_pixels_are_not_images():
    assert is_image_file(write())
    for kind in (uid.BasicTextSRStorage, uid.RTStructureSetStorage, uid.EncapsulatedPDFStorage):
        assert not is_image_file(write(SOPClassUID=kind))


@pytest.mark.parametrize(
    ("patients", "expected"),
    [
        (["p7", "p7", "p8"], ["p7", "p7", "p8"]),
        (["", "", ""], ["1.0", "1.1", "1.2"]),
        (["site3"] * 3, ["1.0", "1.1", "1.2"]),
        (["Anonymous", "ANON12", "0000"], ["1.0", "ANON12", "1.2"]),
    ],
)
def test_the_study_stands_for_an_anonymised_patient(patients, expected):
    files = [
        Path(write(PatientID=patient, StudyInstanceUID=f"1.{number}")).read_bytes()
        for number, patient in enumerate(patients)
    ]
    assert patient_ids([*files, b"damaged"]) == [*expected, ""]
