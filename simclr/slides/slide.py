"""Reads a whole-slide image with OpenSlide, finds its scale and tissue, and makes its tiles."""

import math
import re
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from itertools import product
from typing import Any

import imagecodecs
import numpy as np
import openslide
from PIL import Image

from simclr.config.fields import if_auto
from simclr.images.pillow import srgb_transform
from simclr.images.raw_image import MICRONS_KEY
from simclr.io.console import Note
from simclr.io.errors import first_line
from simclr.slides.large_image import Grid, LargeImage, LeftOutError, Position
from simclr.slides.settings import TileSettings

_DEFAULT_MAGNIFICATION = 20.0
_MICRONS_AT_1X = 10.0  # the convention by which 20x is 0.5 microns a pixel
_COARSEST_SCAN = 16.0  # microns per pixel; anything coarser is a placeholder such as 72 dpi
_TOLERANCE = 0.05  # a pyramid level this close to the requested scale is used without resizing
_MAX_UPSCALE = 1.25  # some scanners' 20x is nearer to 0.6 microns
# In microns. Other units of OME-XML are taken as microns, its default.
_UNITS = {"nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6, "inch": 25400.0}
_MICRON = re.compile(r"microns?|micromet(er|re)s?|(u|\W+|\\u00b5|\\u03bc|[µμ])m", re.IGNORECASE)

_DEFAULT_GLASS = (245, 245, 245)
_DARKEST_GLASS, _MAX_GLASS_TINT = 170, 14  # glass is at least this bright and nearly grey
_BLACK = 20  # scanners fill unscanned areas with black or pure white, and neither is tissue
_TISSUE_MARGIN = 14  # even pale tissue is this much darker than the glass in some channel
_THUMBNAIL_MARGIN = 4  # sparse tissue is fainter in a thumbnail, where it is averaged with glass
_MIN_COVER = 0.1  # fat and alveoli are mostly empty
_READ_SIDE = 1024  # the thumbnail is assembled from regions of this side
_MAX_READ_SIDE = 8192  # the largest region that one tile may be made from
_PNG_HEADER = 33  # bytes


def _tile_scale(slide: openslide.OpenSlide, settings: TileSettings) -> tuple[float, float]:
    """Returns the factor by which tiles are downsampled, and their microns per pixel."""
    stated = slide.properties.get
    objective = max(0.0, float(stated("openslide.objective-power", 0)))  # 0 if it is unknown
    microns = _ome_microns(stated("openslide.comment", "")) or _imagej_microns(stated)
    microns = microns or float(stated("openslide.mpp-x", 0))
    microns = microns if 0 < microns < _COARSEST_SCAN else settings.scan_microns or 0
    power, max_upscale = microns and _MICRONS_AT_1X / microns, 1 + _TOLERANCE
    if not power or settings.scale_by == "objective":
        power = objective or power
    elif objective and not settings.microns:
        max_upscale = _MAX_UPSCALE
    if settings.microns and microns:
        exact, finest = settings.microns / microns, f"microns={microns:.4g}"
    elif settings.microns and objective:
        raise LeftOutError(
            f"it states {objective:g}x, but no microns a pixel. Cut it by magnification, or set "
            "scan_microns to what it was scanned at"
        )
    elif power:
        exact = power / if_auto(settings.magnification, _DEFAULT_MAGNIFICATION)
        finest = f"magnification={power:.3g}"
    else:
        raise LeftOutError(
            "it states no scale. Set scan_microns to the microns a pixel that it was scanned at "
            "(about 0.25 at 40x, 0.5 at 20x). If it is not a slide, set kind=scene"
        )
    if exact * max_upscale < 1:
        raise LeftOutError(
            f"the tiles would be finer than the scan. The finest that it gives is {finest}"
        )
    # A pyramid level or a power of two is taken instead if it is close enough.
    nearby = (*slide.level_downsamples, 2.0 ** max(0, round(math.log2(exact))))
    reduction = next((each for each in nearby if abs(each / exact - 1) <= _TOLERANCE), exact)
    return reduction, reduction * (microns or _MICRONS_AT_1X / objective)


def _ome_microns(description: str) -> float | None:
    """The microns per pixel of the first image in OME-XML, which OpenSlide does not read."""
    pixels = re.search(r"<(?:\w+:)?Pixels\s[^>]*", description)
    stated = dict(re.findall(r"(\w+)=[\"']([^\"']*)", pixels[0])) if pixels else {}
    if "PhysicalSizeX" not in stated:
        return None
    return float(stated["PhysicalSizeX"]) * _UNITS.get(stated.get("PhysicalSizeXUnit", ""), 1)


def _imagej_microns(stated: Callable[..., Any]) -> float | None:
    """ImageJ keeps the unit in the description, and the pixels per unit in the resolution tag."""
    unit = re.search(r"\AImageJ=(?s:.*)^unit=(.+)", stated("openslide.comment", ""), re.MULTILINE)
    if not unit or not (pixels := float(stated("tiff.XResolution", 0))):
        return None
    return _UNITS.get(unit[1], 1 if _MICRON.fullmatch(unit[1]) else 0) / pixels


def _glass_colour(thumbnail: np.ndarray) -> np.ndarray:
    """Estimates the background colour from the bright, nearly grey pixels."""
    pixels = thumbnail[::4, ::4].reshape(-1, 3)
    low, high = pixels.min(axis=1), pixels.max(axis=1)
    clear = pixels[(low >= _DARKEST_GLASS) & (high - low <= _MAX_GLASS_TINT) & (low < 254)]
    if len(clear) < 0.01 * len(pixels):
        return np.array(_DEFAULT_GLASS)
    return np.percentile(clear, 75, axis=0).astype(int)


def _is_darker(pixels: np.ndarray, colour: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(pixels, 2, 0)
    most_red, most_green, most_blue = colour.tolist()
    is_lit = (red > _BLACK) | (green > _BLACK) | (blue > _BLACK)
    return is_lit & ((red < most_red) | (green < most_green) | (blue < most_blue))


class Slide(LargeImage):
    """A whole slide. Its tiles are sRGB PNG files that record their microns per pixel."""

    suffix = ".png"
    microns: float

    def __init__(self, path: str, settings: TileSettings) -> None:
        with _reading():
            self._file = openslide.OpenSlide(path)
        properties, self._size = self._file.properties, settings.tile_size
        reduction, self.microns = _tile_scale(self._file, settings)
        whole = zip(("x", "y", "width", "height"), (0, 0, *self._file.dimensions), strict=True)
        left, top, width, height = (
            int(properties.get(f"openslide.bounds-{key}", default)) for key, default in whole
        )
        span, stride = round(self._size * reduction), round(settings.step * reduction)
        self.grid = Grid(left, top, width, height, span, stride)
        self.recipe = {"tile_size": self._size}
        self.min_cover = if_auto(settings.min_cover, _MIN_COVER)
        self._use_profile = settings.dataset.use_metadata is not False
        self._background = "#" + properties.get("openslide.background-color", "ffffff")
        self._level, downsample = self._level_for(reduction)
        self._side = round(self._size * reduction / downsample)
        if self.grid.tile_count and self._side > _MAX_READ_SIDE:
            raise LeftOutError(
                f"a tile would be made from {self._side:,} pixels a side, over the limit of "
                f"{_MAX_READ_SIDE:,}. Lower tile_size, or cut at a finer scale"
            )

    def survey(self, pool: Executor) -> tuple[Image.Image, list[Note]]:
        """Builds the thumbnail in regions, as `get_thumbnail` would load a whole level at once."""
        with _reading():
            profile = self._file.read_region((0, 0), 0, (1, 1)).info.get("icc_profile")
        self._to_srgb = srgb_transform(profile) if profile and self._use_profile else None
        grid, thumbnail = self.grid, Image.new("RGB", self.grid.thumbnail_size)
        across, down = grid.width / thumbnail.width, grid.height / thumbnail.height
        level, downsample = self._level_for(1.5 * min(across, down))  # a little blur will do
        step = max(1, int(_READ_SIDE * downsample / max(across, down)))

        def region(corner: Position) -> Image.Image:
            x, y = corner
            width, height = min(step, thumbnail.width - x), min(step, thumbnail.height - y)
            position = grid.left + round(x * across), grid.top + round(y * down)
            size = max(1, int(width * across / downsample)), max(1, int(height * down / downsample))
            return self._read(position, level, size).resize((width, height), Image.Resampling.BOX)

        corners = list(product(range(0, thumbnail.width, step), range(0, thumbnail.height, step)))
        for corner, image in zip(corners, pool.map(region, corners), strict=True):
            thumbnail.paste(image, corner)
        pixels = np.asarray(thumbnail)
        self._glass = _glass_colour(pixels)
        self._maybe_tissue = _is_darker(pixels, self._glass - _THUMBNAIL_MARGIN)
        return thumbnail, []

    def tiles(self, positions: Sequence[Position]) -> Iterator[tuple[Position, bytes]]:
        step = max(1, self._size // 56)  # the tissue fraction is measured on a subsample
        for position in positions:
            left, top, right, bottom = self.grid.box(position, self.grid.thumbnail_size)
            if self.min_cover and not self._maybe_tissue[top : bottom + 1, left : right + 1].any():
                continue
            image = self._read(position, self._level, (self._side, self._side))
            image = image.resize((self._size, self._size), Image.Resampling.LANCZOS)
            is_tissue = _is_darker(np.asarray(image)[::step, ::step], self._glass - _TISSUE_MARGIN)
            if is_tissue.mean() >= self.min_cover:
                image = self._to_srgb.apply(image) if self._to_srgb else image
                yield position, _as_png(np.asarray(image), self.microns)

    def close(self) -> None:
        self._file.close()

    def _level_for(self, reduction: float) -> tuple[int, float]:
        """The best pyramid level and its downsampling factor, which may be 4.0003 for 4."""
        level = self._file.get_best_level_for_downsample(1.01 * reduction)
        return level, self._file.level_downsamples[level]

    def _read(self, position: Position, level: int, size: tuple[int, int]) -> Image.Image:
        with _reading():
            region = self._file.read_region(position, level, size)
        if region.getchannel("A").getextrema() != (255, 255):
            region = Image.alpha_composite(Image.new("RGBA", size, self._background), region)
        return region.convert("RGB")


def _as_png(pixels: np.ndarray, microns: float) -> bytes:
    """Encodes a PNG with the scale in a text chunk, so that copies of the tile keep it."""
    options = imagecodecs.PNG
    # Tissue has no repeated strings, so Huffman-only coding is as small and four times as fast.
    png = imagecodecs.png_encode(
        pixels, level=1, strategy=options.STRATEGY.HUFFMAN_ONLY, filter=options.FILTER.PAETH
    )
    chunk = f"tEXt{MICRONS_KEY}\0{microns:.6g}".encode()
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return png[:_PNG_HEADER] + chunk + png[_PNG_HEADER:]


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except openslide.OpenSlideError as error:
        raise LeftOutError(
            f"OpenSlide cannot read it ({first_line(error)}). Check that it was copied whole, "
            "with any folder that belongs to it"
        ) from error
