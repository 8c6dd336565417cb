"""A scene of any depth and any number of bands, read with rasterio."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from functools import reduce
from itertools import groupby
from operator import and_, itemgetter
from typing import Any

import numpy as np
import rasterio
from PIL import Image
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import RasterioError
from rasterio.windows import Window

from simclr._config.fields import or_else
from simclr._console import warn
from simclr._data.nodata import holes
from simclr._data.raw_image import is_mask
from simclr._errors import first_line
from simclr._slides.geography import georeference, place_of, using_gdal
from simclr._slides.grid import Grid, Position
from simclr._slides.large_image import LeftOutError, Original
from simclr._slides.settings import TileSettings

_MIN_COVER = 0.5
_BYTES_AT_ONCE = 2**25  # for each thread
_COLOURS = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
_SENTINEL_BANDS = (12, 13)
_NO_DATA_GREY = 128


class Scene(Original):
    suffix = ".tif"

    def __init__(self, path: str, settings: TileSettings) -> None:
        if settings.microns or settings.magnification != "auto":
            raise LeftOutError(
                "it is a scene, which is cut at its own pixels. Leave out magnification and "
                "microns or, if it is a slide, set kind=slide"
            )
        self._path = path
        with ExitStack() as stack:
            stack.enter_context(using_gdal())
            with self._opened() as scene:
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
        nodata: Any = or_else(settings.dataset.nodata, scene.nodata)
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
        # What lies under a mask is not marked in the tile, so it would pass for data.
        self.min_cover = or_else(settings.min_cover, 1.0 if self._has_mask else _MIN_COVER)

    @property
    def recipe(self) -> dict[str, Any]:
        return {"nodata": str(self._nodata)}

    def survey(self, pool: Executor) -> Image.Image:
        size = self.grid.thumbnail_size[::-1]
        with self._opened() as scene:
            shown = _bands_to_show(scene)
            pixels = scene.read(shown, out_shape=(len(shown), *size))
            is_valid = self._holds_values(pixels)
            if self._has_mask:
                is_valid &= scene.read_masks(1, out_shape=size) > 0
            if self._has_alpha:  # GDAL calls any fourth 8-bit band so, even near infrared
                alpha = scene.read(scene.count, out_shape=size)
                self._has_alpha = is_mask(alpha)
                is_valid &= (alpha > 0) | (not self._has_alpha)
        zeros = (is_valid & ~pixels.any(axis=0)).mean()
        if self._nodata is None and zeros > 0.01:
            warn(
                f"{zeros:.0%} of {self._path} is 0, which counts as data. If it means none, cut "
                "it into another --out with dataset.nodata=0"
            )
        colours = np.stack([_stretched(band, is_valid) for band in pixels], axis=2)
        return Image.fromarray(colours if len(shown) == 3 else colours[..., 0]).convert("RGB")

    def tiles(self, positions: Sequence[Position]) -> Iterator[tuple[Position, bytes]]:
        with self._opened() as scene:  # threads cannot share an open file
            for y, row in groupby(positions, itemgetter(1)):
                xs, span = [x for x, _ in row], self.grid.span
                pixels, is_valid = self._read(scene, Window(xs[0], y, xs[-1] + span - xs[0], span))
                for x in xs:
                    columns = slice(x - xs[0], x - xs[0] + span)
                    if is_valid[:, columns].mean() >= self.min_cover:
                        yield (x, y), self._as_geotiff(pixels[..., columns], (x, y))

    def close(self) -> None:
        self._stack.close()

    def _read(self, scene: Any, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """The bands, and where they hold data."""
        pixels = scene.read(window=window)
        is_valid = self._holds_values(pixels[:-1] if self._has_alpha else pixels)
        if self._has_alpha:
            is_valid &= pixels[-1] > 0
        if self._has_mask:
            is_valid &= scene.read_masks(1, window=window) > 0
        return pixels, is_valid

    def _holds_values(self, pixels: np.ndarray) -> np.ndarray:
        """Where any band does."""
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
                tile.write(pixels)
            return memory.read()

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with rasterio.open(self._path) as scene:
                yield scene
        except RasterioError as error:
            raise LeftOutError(
                f"rasterio cannot read it ({first_line(error.__cause__ or error)}). Check that it "
                "was copied whole"
            ) from error


def _can_hold(dtype: np.dtype, value: float) -> bool:
    if dtype.kind == "f":
        return not math.isfinite(value) or abs(value) <= float(np.finfo(dtype).max)
    return value.is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def _bands_to_show(scene: Any) -> list[int]:
    if set(_COLOURS) <= set(scene.colorinterp):
        return [scene.colorinterp.index(colour) + 1 for colour in _COLOURS]
    if scene.count in _SENTINEL_BANDS:
        return [4, 3, 2]
    return [1, 2, 3] if scene.count >= 3 else [1]


def _stretched(band: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    is_valid = is_valid & np.isfinite(band)
    shown, values = np.full(band.shape, _NO_DATA_GREY, np.uint8), band[is_valid]
    if values.size and band.dtype != np.uint8:
        values = np.interp(values, np.percentile(values, [2, 98]), [0, 255])
    shown[is_valid] = values
    return shown
