"""Reads a geospatial scene of any dtype and number of bands with rasterio, and makes its tiles."""

import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from functools import reduce
from itertools import groupby
from operator import and_, itemgetter
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import rasterio
from PIL import Image
from rasterio.dtypes import dtype_rev, typename_fwd
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import RasterioError
from rasterio.windows import Window

from simclr.config.fields import if_auto
from simclr.images.nodata import has_zero_border, holes
from simclr.images.raw_image import is_mask, rgb_bands
from simclr.io.console import Note
from simclr.io.errors import first_line
from simclr.slides.geography import georeference, place_of, using_gdal
from simclr.slides.grid import Grid, Position
from simclr.slides.large_image import LargeImage, LeftOutError
from simclr.slides.settings import TileSettings

_MIN_COVER = 0.5
_BYTES_AT_ONCE = 2**25  # read by each thread
_COLOURS = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
_NO_DATA_GREY = 128  # in thumbnails


class Scene(LargeImage):
    """A scene. Its tiles are GeoTIFF files with the same dtype, bands, scales and no-data value."""

    suffix = ".tif"

    def __init__(self, paths: Sequence[str], settings: TileSettings) -> None:
        if settings.microns or settings.magnification != "auto":
            raise LeftOutError(
                "it is a scene, which is cut at its own pixels. Leave out magnification and "
                "microns or, if it is a slide, set kind=slide"
            )
        self._path = self._name = paths[0]
        with ExitStack() as stack:
            stack.enter_context(using_gdal())
            if len(paths) > 1:
                self._path = _stack_bands(paths)
            with _opened(self._path) as scene:
                self._read_header(scene, settings)
            self._stack = stack.pop_all()

    def _read_header(self, scene: Any, settings: TileSettings) -> None:
        if len(set(scene.dtypes)) != 1 or "complex" in scene.dtypes[0]:
            raise LeftOutError(
                "it needs bands of one real type. Convert it first, as gdal_translate does"
            )
        self.grid = Grid(0, 0, scene.width, scene.height, settings.tile_size, settings.step)
        self.place = place_of(scene)
        column_bytes = settings.tile_size * scene.count * np.dtype(scene.dtypes[0]).itemsize
        self.batch_width = min(scene.block_shapes[0][1], _BYTES_AT_ONCE // column_bytes)
        stated = settings.dataset.nodata
        nodata: Any = scene.nodata if stated in ("auto", "none") else stated
        self._may_guess = stated == "auto" and nodata is None
        self._scales = None if settings.dataset.use_metadata is False else scene.scales
        self._offsets = scene.offsets
        self._nodata = None if nodata is None else float(nodata)
        if self._nodata is not None and not _can_hold(np.dtype(scene.dtypes[0]), self._nodata):
            raise LeftOutError(
                f"its {scene.dtypes[0]} values cannot be {self._nodata:g}. Set dataset.nodata to "
                "the value that means no data"
            )
        flags = scene.mask_flag_enums[0]
        self._has_mask = MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags
        self._has_alpha = scene.count in (2, 4) and scene.colorinterp[-1] == ColorInterp.alpha
        self._palette = scene.colormap(1) if scene.colorinterp[0] == ColorInterp.palette else None
        # Tiles do not keep the mask, so masked pixels in them would look like data.
        self.min_cover = if_auto(settings.min_cover, 1.0 if self._has_mask else _MIN_COVER)
        self.recipe = {"nodata": str(self._nodata)}

    def survey(self, pool: Executor) -> tuple[Image.Image, list[Note]]:
        size, notes = self.grid.thumbnail_size[::-1], []
        with _opened(self._path) as scene:
            shown = _bands_to_show(scene)
            pixels = scene.read(shown, out_shape=(len(shown), *size))
            is_valid = self._has_data(pixels)
            if self._has_mask:
                is_valid &= scene.read_masks(1, out_shape=size) > 0
            if self._has_alpha:  # GDAL marks any fourth 8-bit band as alpha, even near infrared
                alpha = scene.read(scene.count, out_shape=size)
                self._has_alpha = is_mask(alpha)
                is_valid &= (alpha > 0) | (not self._has_alpha)
        is_zero = is_valid & ~pixels.any(axis=0)
        if self._may_guess and is_zero.mean() > 0.01 and self._has_zero_border(pixels):
            self._nodata, is_valid = 0.0, is_valid & ~is_zero
            border = f"{is_zero.mean():.0%} of {self._name} is a border of 0, taken as no data"
            notes.append(Note(f"{border}. dataset.nodata=none keeps it"))
        colours = np.stack([_stretch_contrast(band, is_valid) for band in pixels], axis=2)
        return Image.fromarray(colours.repeat(3 // len(shown), axis=2)), notes

    def tiles(self, positions: Sequence[Position]) -> Iterator[tuple[Position, bytes]]:
        with _opened(self._path) as scene:  # threads cannot share an open file
            for y, row in groupby(positions, itemgetter(1)):
                xs, span = [x for x, _ in row], self.grid.span
                pixels, is_valid = self._read(scene, Window(xs[0], y, xs[-1] + span - xs[0], span))
                for x in xs:
                    columns = slice(x - xs[0], x - xs[0] + span)
                    if is_valid[:, columns].mean() >= self.min_cover:
                        yield (x, y), self._as_geotiff(pixels[..., columns], (x, y))

    def close(self) -> None:
        self._stack.close()

    def _has_zero_border(self, pixels: np.ndarray) -> bool:
        """Whether 0 pads a corner. Real ground can be 0 in one band, but not in several."""
        if len(pixels) > 1 and self.place and self.place["crs"]:
            return not pixels[:, [0, 0, -1, -1], [0, -1, 0, -1]].any(axis=0).all()
        return has_zero_border(pixels.max(axis=0))

    def _read(self, scene: Any, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Reads a window's bands, and the mask of its valid pixels."""
        pixels = scene.read(window=window)
        is_valid = self._has_data(pixels[:-1] if self._has_alpha else pixels)
        if self._has_alpha:
            is_valid &= pixels[-1] > 0
        if self._has_mask:
            is_valid &= scene.read_masks(1, window=window) > 0
        return pixels, is_valid

    def _has_data(self, pixels: np.ndarray) -> np.ndarray:
        """The mask of pixels that hold data in any band."""
        markers = [] if self._nodata is None else [self._nodata]
        return ~reduce(and_, (holes(band, markers) | np.isnan(band) for band in pixels))

    def _as_geotiff(self, pixels: np.ndarray, position: Position) -> bytes:
        assert self.place
        (count, height, width), nodata = pixels.shape, self._nodata
        if nodata is None and pixels.dtype.kind == "f":
            nodata = math.nan
        is_rgb = count - self._has_alpha == 3
        with rasterio.MemoryFile() as memory:
            with memory.open(
                driver="GTiff",
                count=count,
                height=height,
                width=width,
                dtype=pixels.dtype,
                nodata=nodata,
                photometric="palette" if self._palette else "rgb" if is_rgb else "minisblack",
                alpha="yes" if self._has_alpha else "unspecified",
                compress="deflate",
                zlevel=1,
                predictor=3 if pixels.dtype.kind == "f" else 2,
                blockysize=height,
                **georeference(self.place, rasterio.Affine.translation(*position)),
            ) as tile:
                if self._palette:
                    tile.write_colormap(1, self._palette)
                if self._scales and (set(self._scales), set(self._offsets)) != ({1}, {0}):
                    tile.scales, tile.offsets = self._scales, self._offsets
                tile.write(pixels)
            return memory.read()


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    try:
        with rasterio.open(path) as scene:
            yield scene
    except RasterioError as error:
        raise LeftOutError(
            f"rasterio cannot read it ({first_line(error.__cause__ or error)}). Check that it "
            "was copied whole"
        ) from error


def _stack_bands(paths: Sequence[str]) -> str:
    """Builds a GDAL virtual raster (VRT) with one band per file, at the finest resolution."""
    with ExitStack() as stack:
        files = [stack.enter_context(_opened(path)) for path in paths]
        finest = max(files, key=lambda file: file.width)
        raster = Element(
            "VRTDataset", rasterXSize=str(finest.width), rasterYSize=str(finest.height)
        )
        if finest.crs:
            SubElement(raster, "SRS").text = finest.crs.to_wkt()
        SubElement(raster, "GeoTransform").text = ",".join(map(repr, finest.transform.to_gdal()))
        dtype = typename_fwd[dtype_rev[np.result_type(*(file.dtypes[0] for file in files)).name]]
        for path, file in zip(paths, files, strict=True):
            is_aligned = np.allclose(file.bounds, finest.bounds, rtol=0, atol=max(file.res))
            if file.count > 1 or file.crs != finest.crs or (file.crs and not is_aligned):
                raise LeftOutError(
                    f"{path} is named as one of its bands, but is not one band of the same ground. "
                    "Move it away, or rename it"
                )
            band = SubElement(raster, "VRTRasterBand", dataType=dtype)
            stated = {
                "NoDataValue": file.nodata,
                "Scale": file.scales[0],
                "Offset": file.offsets[0],
            }
            for key, value in stated.items():
                if value is not None:
                    SubElement(band, key).text = repr(value)
            source = SubElement(band, "SimpleSource")
            SubElement(source, "SourceFilename").text = os.path.abspath(path)
            for key, each in (("SrcRect", file), ("DstRect", finest)):
                size = {"xSize": str(each.width), "ySize": str(each.height)}
                SubElement(source, key, size, xOff="0", yOff="0")
    return tostring(raster, "unicode")


def _can_hold(dtype: np.dtype, value: float) -> bool:
    if dtype.kind == "f":
        return not math.isfinite(value) or abs(value) <= float(np.finfo(dtype).max)
    return value.is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def _bands_to_show(scene: Any) -> list[int]:
    if set(_COLOURS) <= set(scene.colorinterp):
        return [scene.colorinterp.index(colour) + 1 for colour in _COLOURS]
    return rgb_bands(scene.count) if scene.count >= 3 else [1]


def _stretch_contrast(band: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    is_valid = is_valid & np.isfinite(band)
    shown, values = np.full(band.shape, _NO_DATA_GREY, np.uint8), band[is_valid]
    if values.size and band.dtype != np.uint8:
        values = np.interp(values, np.percentile(values, [2, 98]), [0, 255])
    shown[is_valid] = values
    return shown
