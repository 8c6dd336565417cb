"""Decides whether a file is a slide or a scene, and opens it."""

import struct

import tifffile

from simclr._errors import first_line, needs_extra
from simclr._files import open_regular
from simclr._slides.original import LeftOutError, Original
from simclr._slides.settings import TileSettings

_SLIDES = (".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide", ".czi", ".avs")
_OTHER_SLIDES = (".qptiff", ".vsi", ".isyntax")  # found, so that those not read are named
_TIFFS = (".tif", ".tiff", ".btf")
SUFFIXES = (*_SLIDES, *_OTHER_SLIDES, *_TIFFS, ".jp2", ".vrt", ".img", ".ntf")
_PLACE_TAGS = (33550, 33922, 34264, 34735, 42113, 50844)  # GeoTIFF's, GDAL's no-data value, RPC


def open_original(path: str, settings: TileSettings) -> Original:
    if _is_slide(path) if settings.kind == "auto" else settings.kind == "slide":
        with needs_extra("slides", f"the slide {path}"):
            from simclr._slides.slide import Slide
        return Slide(path, settings)
    with needs_extra("geo", f"the scene {path}"):
        from simclr._slides.scene import Scene
    return Scene(path, settings)


def _is_slide(path: str) -> bool:
    """A TIFF is one if it is tiled, in 8-bit colour, and has no place on Earth."""
    if not path.lower().endswith(_TIFFS):
        # A DICOM slide is many files, so it is cut only where one of them is named.
        return path.lower().endswith((*_SLIDES, *_OTHER_SLIDES, ".dcm"))
    try:
        with open_regular(path) as file, tifffile.TiffFile(file) as tiff:
            page = tiff.pages.first
            is_colour = page.bitspersample == 8 and page.samplesperpixel in (3, 4)
            return page.is_tiled and is_colour and not any(tag in page.tags for tag in _PLACE_TAGS)
    except (ValueError, IndexError, struct.error) as error:
        raise LeftOutError(
            f"it is not a whole TIFF file ({first_line(error)}). Copy it again"
        ) from error
