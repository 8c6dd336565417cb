"""Reads a geospatial scene of any dtype and number of bands with rasterio, and makes its tiles.

It also writes the GeoTIFF maps that align with a scene.
"""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from functools import reduce
from itertools import groupby
from operator import and_, itemgetter
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import rasterio
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.dtypes import dtype_rev, typename_fwd
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.windows import Window

from simclr.config.fields import if_auto
from simclr.images.raw_image import is_mask, rgb_bands
from simclr.images.values import find_holes, has_zero_border
from simclr.io.console import Note
from simclr.io.errors import first_line
from simclr.io.files import atomic
from simclr.slides.large_image import NO_TILE, Cells, Grid, LargeImage, LeftOutError, Position
from simclr.slides.settings import TileSettings

_MIN_COVER = 0.5
_BYTES_AT_ONCE = 2**25  # read by each thread
_COLOURS = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
_NO_DATA_GREY = 128  # in thumbnails
_CACHE_BYTES = 2**27  # GDAL's default is 5% of the machine's memory
_BLOCK = 256  # rows of a map that are written at once


class Scene(LargeImage):
    """A scene. Its tiles are GeoTIFF files with the same dtype, bands, scales and no-data value."""

    suffix = ".tif"
    place: dict[str, Any]

    def __init__(self, paths: Sequence[str], settings: TileSettings) -> None:
        if settings.microns or settings.magnification != "auto":
            raise LeftOutError(
                "it is a scene, which is cut at its own pixels. Leave out magnification and "
                "microns or, if it is a slide, set kind=slide"
            )
        self._path = self._name = paths[0]
        with ExitStack() as stack:
            stack.enter_context(_using_gdal())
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
        # Radar and raw scenes have ground control points instead of a transform.
        points, points_crs = scene.gcps if scene.transform.is_identity else ([], None)
        crs = points_crs or scene.crs
        self.place = {
            "crs": crs.to_wkt() if crs else None,
            "transform": list(scene.transform[:6]),
            "points": [[point.row, point.col, point.x, point.y, point.z] for point in points],
        }
        column_bytes = settings.tile_size * scene.count * np.dtype(scene.dtypes[0]).itemsize
        self.batch_width = min(scene.block_shapes[0][1], _BYTES_AT_ONCE // column_bytes)
        stated = settings.dataset.nodata
        nodata: Any = scene.nodata if stated in ("auto", "none") else stated
        self._may_guess = stated == "auto" and nodata is None
        is_scaled = (set(scene.scales), set(scene.offsets)) != ({1}, {0})
        self._keeps_scales = is_scaled and settings.dataset.use_metadata is not False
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
                window = Window(xs[0], y, xs[-1] + span - xs[0], span)
                pixels = scene.read(window=window)
                is_valid = self._has_data(pixels[:-1] if self._has_alpha else pixels)
                if self._has_alpha:
                    is_valid &= pixels[-1] > 0
                if self._has_mask:
                    is_valid &= scene.read_masks(1, window=window) > 0
                for x in xs:
                    columns = slice(x - xs[0], x - xs[0] + span)
                    if is_valid[:, columns].mean() >= self.min_cover:
                        yield (x, y), self._as_geotiff(scene, pixels[..., columns], (x, y))

    def close(self) -> None:
        self._stack.close()

    def _has_zero_border(self, pixels: np.ndarray) -> bool:
        """Whether 0 pads a corner. Real ground can be 0 in one band, but not in several."""
        if len(pixels) > 1 and self.place["crs"]:
            return not pixels[:, [0, 0, -1, -1], [0, -1, 0, -1]].any(axis=0).all()
        return has_zero_border(pixels.max(axis=0))

    def _has_data(self, pixels: np.ndarray) -> np.ndarray:
        """The mask of pixels that hold data in any band."""
        markers = [] if self._nodata is None else [self._nodata]
        return ~reduce(and_, (find_holes(band, markers) | np.isnan(band) for band in pixels))

    def _as_geotiff(self, scene: Any, pixels: np.ndarray, position: Position) -> bytes:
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
                **_georeference(self.place, rasterio.Affine.translation(*position)),
            ) as tile:
                if self._palette:
                    tile.write_colormap(1, self._palette)
                if self._keeps_scales:
                    tile.scales, tile.offsets = scene.scales, scene.offsets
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
        width, height = str(finest.width), str(finest.height)
        raster = Element("VRTDataset", rasterXSize=width, rasterYSize=height)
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
            tags = {"NoDataValue": file.nodata, "Scale": file.scales[0], "Offset": file.offsets[0]}
            for key, value in tags.items():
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


@contextmanager
def _using_gdal() -> Iterator[None]:
    """Limits GDAL's cache and silences its georeference warnings. Call it in the main thread."""
    with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES), warnings.catch_warnings():
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        yield


def _georeference(place: dict[str, Any], to_scene: rasterio.Affine) -> dict[str, Any]:
    """The rasterio options that place a raster, given the map from its pixels to the scene's."""
    if not place["points"]:
        return {"crs": place["crs"], "transform": rasterio.Affine(*place["transform"]) @ to_scene}
    points = [
        GroundControlPoint(*(~to_scene @ (column, row))[::-1], *ground)
        for row, column, *ground in place["points"]
    ]
    return {"crs": place["crs"] or rasterio.CRS(), "gcps": points}


def write_raster(
    path: Path, place: dict[str, Any], cells: Cells, bands: dict[str, Any], classes: Sequence[str]
) -> None:
    """Writes bands, each with a value per tile, as a GeoTIFF that aligns exactly with the scene."""
    values = np.array(list(bands.values()), np.float32)
    width, height = int(cells.xs[-1]) // cells.pixel, int(cells.ys[-1]) // cells.pixel
    options = _georeference(place, rasterio.Affine.scale(cells.pixel))
    options |= {"dtype": "float32", "nodata": np.nan, "compress": "deflate", "tiled": True}
    # The file is built in memory, because GDAL does not report a write that fails on closing.
    with _using_gdal(), rasterio.MemoryFile() as memory, atomic(path) as draft:
        with memory.open("GTiff", width, height, len(bands), **options) as raster:
            raster.descriptions = tuple(bands)
            raster.update_tags(1, **{f"class_{at}": name for at, name in enumerate(classes)})
            for top in range(0, height, _BLOCK):
                tiles = cells.tiles_in((width, height), slice(top, top + _BLOCK))
                strip = np.where(tiles == NO_TILE, np.float32(np.nan), values[:, tiles])
                raster.write(strip, window=Window(0, top, width, len(tiles)))
        draft.write_bytes(memory.getbuffer())
