"""Reads single-frame DICOM files with pydicom, and scales them as a DICOM viewer would."""

import io
import re
from collections.abc import Iterable, Sequence
from typing import IO, Any

import numpy as np

from simclr.images.formats import DICOM, head_of
from simclr.images.raw_image import RawImage, check_size, from_array
from simclr.io.errors import needs_extra
from simclr.io.files import open_regular

SUFFIXES = (".dcm", ".dicom")
_PLACEHOLDER = re.compile(
    r"[\W_0x]*|(anon|de-?id|unknown|removed|redacted|dummy)\D*|none|null|n/?a|no.?id|patient.?(id)?",
    re.IGNORECASE,
)
_FAR = 1e12  # beyond either end of any window


def patient_ids(sources: Iterable[str | bytes]) -> list[str]:
    """Returns each file's patient ID, or "" if it is damaged or is not DICOM.

    Anonymisers empty the ID, or give all files the same one. The study's UID then takes its place.
    """
    pairs = [_patient_and_study(source) for source in sources]
    real = {patient for patient, _ in pairs if not _PLACEHOLDER.fullmatch(patient)}
    is_constant = len({patient for patient, study in pairs if patient or study}) == 1
    return [patient if patient in real and not is_constant else study for patient, study in pairs]


def _patient_and_study(source: str | bytes) -> tuple[str, str]:
    if not DICOM.match(head_of(source)):
        return "", ""
    pydicom, tags = _pydicom(), ["PatientID", "StudyInstanceUID"]
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else open_regular(source) as file:
            header = pydicom.dcmread(file, stop_before_pixels=True, force=True, specific_tags=tags)
        patient, study = (str(header.get(tag) or "").strip() for tag in tags)
    except Exception:  # damaged files are reported when they are decoded
        return "", ""
    return patient, study


def open_dicom(file: IO[bytes]) -> RawImage:
    """Opens a frame. Grey values are rescaled, windowed to [0, 1], and inverted if MONOCHROME1."""
    pydicom = _pydicom()
    dataset = pydicom.dcmread(file, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:  # a file without the preamble
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    if "PixelData" not in dataset:
        raise ValueError("this DICOM file holds no image")
    if (frames := int(dataset.get("NumberOfFrames") or 1)) > 1:
        raise ValueError(
            f"it is a DICOM volume of {frames:,} frames, and only single frames are read. Save "
            "each as a file, or cut a slide with python -m simclr.tile"
        )
    check_size(dataset.Rows, dataset.Columns)
    model, values = dataset.PhotometricInterpretation, _stored_values(dataset)
    if model == "PALETTE COLOR":
        values = _palette_colours(values, dataset)
    elif model.startswith("MONOCHROME"):
        values = _windowed(values, dataset)
        if model == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE":
            values = 1 - values
    elif values.dtype != np.uint8:
        values = values / np.float32(2**dataset.BitsStored - 1)
    return from_array(np.atleast_3d(values))


def _pydicom() -> Any:
    with needs_extra("dicom", "reading DICOM files"):
        import pydicom
    return pydicom


def _stored_values(dataset: Any) -> np.ndarray:
    """The stored pixels. imagecodecs decodes grey JPEGs, for which pydicom needs a plug-in."""
    import imagecodecs

    pydicom, syntax = _pydicom(), dataset.file_meta.TransferSyntaxUID
    is_jpeg = syntax in pydicom.uid.JPEGTransferSyntaxes
    is_jpeg_ls = syntax in pydicom.uid.JPEGLSTransferSyntaxes
    if dataset.SamplesPerPixel > 1 or not (is_jpeg or is_jpeg_ls):
        return dataset.pixel_array
    frame = pydicom.encaps.get_frame(dataset.PixelData, 0, number_of_frames=1)
    values = (imagecodecs.jpegls_decode if is_jpeg_ls else imagecodecs.jpeg8_decode)(frame)
    half = 2 ** (dataset.BitsStored - 1) * dataset.PixelRepresentation  # 0 if it is unsigned
    return (values.astype(np.int32) + half) % 2**dataset.BitsStored - half


def _windowed(stored: np.ndarray, dataset: Any) -> np.ndarray:
    """Maps values to [0, 1] by the window or lookup table, the bit depth, or their own range."""
    pixels, values = _pydicom().pixels, _rescaled(stored, dataset)
    if dataset.get("WindowCenter") is not None and dataset.get("WindowWidth"):
        values = pixels.apply_windowing(values, dataset)
        with np.errstate(over="ignore"):
            black, white = pixels.apply_windowing(np.array([-_FAR, _FAR]), dataset)
    elif (tables := dataset.get("VOILUTSequence")) and tables[0].get("LUTData"):
        is_signed = _rescaled(_stored_range(dataset), dataset).min() < 0
        entries = _entries(tables[0].LUTDescriptor, tables[0].LUTData, dataset)
        values = _looked_up(values, entries, tables[0].LUTDescriptor, is_signed)
        black, white = 0, _white(entries, tables[0].LUTDescriptor)
    elif (bits := dataset.BitsStored) < 16 and stored.max() >= 2**bits / 8:  # or it would be black
        black, white = np.sort(_rescaled(_stored_range(dataset), dataset))
    else:
        black, white = np.quantile(values, (0.001, 0.999))
    unit = (values - float(black)) / (float(white) - float(black) or 1)
    return unit.clip(0, 1).astype(np.float32)


def _stored_range(dataset: Any) -> np.ndarray:
    count = 2**dataset.BitsStored
    return np.array([0, count - 1]) - count // 2 * dataset.PixelRepresentation


def _rescaled(stored: np.ndarray, dataset: Any) -> np.ndarray:
    """Applies the modality's lookup table, or else its slope and intercept."""
    if tables := dataset.get("ModalityLUTSequence"):
        entries = _entries(tables[0].LUTDescriptor, tables[0].LUTData, dataset)
        return _looked_up(stored, entries, tables[0].LUTDescriptor, dataset.PixelRepresentation)
    slope, intercept = dataset.get("RescaleSlope") or 1, dataset.get("RescaleIntercept") or 0
    return stored * float(slope) + float(intercept)


def _palette_colours(stored: np.ndarray, dataset: Any) -> np.ndarray:
    descriptor = dataset.RedPaletteColorLookupTableDescriptor
    if "RedPaletteColorLookupTableData" in dataset:
        tables = (dataset[f"{x}PaletteColorLookupTableData"] for x in ("Red", "Green", "Blue"))
        entries = np.stack([_entries(descriptor, x.value, dataset) for x in tables], axis=1)
    else:  # a segmented palette
        inputs = descriptor[1] + np.arange(descriptor[0] or 2**16)
        entries = _pydicom().pixels.apply_color_lut(inputs, dataset)[:, :3]
    colours = _looked_up(stored, entries, descriptor, dataset.PixelRepresentation)
    return colours / np.float32(_white(entries, descriptor))


def _entries(descriptor: Sequence[int], data: Any, dataset: Any) -> np.ndarray:
    """A table's entries. Its descriptor holds their count, the first input, and their bits."""
    order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
    words = np.frombuffer(data, f"{order}u2") if isinstance(data, bytes) else np.array(data)
    words, count = words.astype("<u2"), descriptor[0] % 2**16 or 2**16
    is_packed = descriptor[2] == 8 and len(words) < count  # two entries in each word
    return (words.view(np.uint8) if is_packed else words)[:count]


def _looked_up(
    values: np.ndarray, entries: np.ndarray, descriptor: Sequence[int], is_signed: bool
) -> np.ndarray:
    """Applies a table. pydicom's own functions overflow the index of long or signed tables."""
    first = descriptor[1] % 2**16  # files often store it with the wrong signedness
    if is_signed and first >= 2**15:
        first -= 2**16
    return entries.take(values.round().astype(np.int64) - first, axis=0, mode="clip")


def _white(entries: np.ndarray, descriptor: Sequence[int]) -> int:
    """The entry that means white. Some tables declare far more bits than they use, or fewer."""
    used = max(8, int(entries.max()).bit_length())
    return 2 ** (descriptor[2] if descriptor[2] == used + 1 else used) - 1
