"""Reads single-frame DICOM files with pydicom, and scales them as a DICOM viewer would."""

import io
from typing import IO, Any

import numpy as np

from simclr.images.raw_image import RawImage, check_size, from_array
from simclr.io.errors import needs_extra
from simclr.io.files import open_regular

SUFFIXES = (".dcm", ".dicom")
_FAR = 1e12  # beyond either end of any window


def patient_id(source: str | bytes) -> str:
    """Reads the patient ID from a file's header, or "" if it has none or is damaged."""
    pydicom = _pydicom()
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else open_regular(source) as file:
            header = pydicom.dcmread(file, stop_before_pixels=True, specific_tags=["PatientID"])
        return str(header.get("PatientID") or "").strip()
    except Exception:  # damaged files are reported when they are decoded
        return ""


def open_dicom(file: IO[bytes]) -> RawImage:
    """Opens a frame. Grey values are rescaled, windowed to [0, 1], and inverted if MONOCHROME1."""
    pydicom = _pydicom()
    dataset = pydicom.dcmread(file)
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
        values = pydicom.pixels.apply_color_lut(values, dataset)[..., :3]
        values = values / np.float32(np.iinfo(values.dtype).max)
    elif model.startswith("MONOCHROME"):
        values = _windowed(values, dataset)
        values = 1 - values if model == "MONOCHROME1" else values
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
    pixels = _pydicom().pixels
    values = pixels.apply_modality_lut(stored, dataset)
    if dataset.get("WindowCenter") is not None and dataset.get("WindowWidth"):
        values = pixels.apply_windowing(values, dataset)
        with np.errstate(over="ignore"):
            black, white = pixels.apply_windowing(np.array([-_FAR, _FAR]), dataset)
    elif tables := dataset.get("VOILUTSequence"):
        values = pixels.apply_voi(values.round().astype(np.int32), dataset)
        black, white = 0, 2 ** tables[0].LUTDescriptor[2] - 1
    elif (bits := dataset.BitsStored) < 16 and stored.max() >= 2**bits / 8:  # or it would be black
        ends = np.array([0, 2**bits - 1]) - 2 ** (bits - 1) * dataset.PixelRepresentation
        black, white = np.sort(pixels.apply_modality_lut(ends, dataset))
    else:
        black, white = np.quantile(values, (0.001, 0.999))
    unit = (values - float(black)) / (float(white) - float(black) or 1)
    return unit.clip(0, 1).astype(np.float32)
