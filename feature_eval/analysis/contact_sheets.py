"""Draws contact sheets, on which each image is captioned with its row in a spreadsheet."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from simclr.data import ImageSet, in_batches
from simclr.ingest import manifest_of_files
from simclr.io.files import atomic
from simclr.training import DataSource, make_thumbnails

_SIDE, _GAP, _CAPTION = 160, 8, 34  # pixels
_COLUMNS, _IMAGES_PER_SHEET = 10, 200
_FIRST_ROW = 2  # row 1 of the spreadsheet is its header
_MAX_NAME_LENGTH = 24


def sheet_paths(out: Path, count: int) -> list[Path]:
    later = range(2, math.ceil(count / _IMAGES_PER_SHEET) + 1)
    return [out.with_suffix(".png"), *(out.with_name(f"{out.stem}-{n}.png") for n in later)]


def write_sheets(out: Path, files: list[str], images: ImageSet, source: DataSource) -> None:
    """Draws the files uncropped. They are decoded again, as the encoder may see only a crop."""
    whole = replace(
        images.preprocessing,
        input_shape=(_SIDE, _SIDE, images.preprocessing.input_shape[2]),
        stored_size=None,
        center_crop=1.0,
        resize_like="timm",
        crop_mode="border",
        interpolation="bicubic",
    )
    settings = source.unsplit().settings.updated(cache=False, num_workers=0)
    shown = DataSource(settings).images(manifest_of_files(Path(), files), whole)
    pages = in_batches(np.arange(len(files)), _IMAGES_PER_SHEET)
    for path, rows in zip(sheet_paths(out, len(files)), pages, strict=True):
        pictures = make_thumbnails(shown, rows, _SIDE).permute(0, 2, 3, 1).numpy()
        names = [Path(files[row]).name for row in rows]
        with atomic(path) as draft:
            _sheet(pictures, names, _FIRST_ROW + int(rows[0])).save(draft, "png")


def _sheet(pictures: np.ndarray, names: list[str], first_row: int) -> Image.Image:
    width, height = _SIDE + _GAP, _SIDE + _CAPTION + _GAP
    across, down = min(len(names), _COLUMNS), math.ceil(len(names) / _COLUMNS)
    sheet = Image.new("RGB", (_GAP + across * width, _GAP + down * height), "white")
    draw, large, small = ImageDraw.Draw(sheet), *map(ImageFont.load_default, (15, 11))
    for index, (picture, name) in enumerate(zip(pictures, names, strict=True)):
        left, top = _GAP + index % _COLUMNS * width, _GAP + index // _COLUMNS * height
        sheet.paste(Image.fromarray(picture), (left, top))
        short = name if len(name) <= _MAX_NAME_LENGTH else f"...{name[3 - _MAX_NAME_LENGTH :]}"
        draw.text((left, top + _SIDE), f"row {first_row + index}", "black", large)
        draw.text((left, top + _SIDE + 18), short, "dimgray", small)
    return sheet
