"""Recognises multispectral images that are stored as one file per band."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from simclr.ingest.companions import is_colour_file
from simclr.ingest.files import Opener, spread
from simclr.io.console import some
from simclr.io.errors import UserError
from simclr.io.notes import Notes

_COLOURS = ("red", "green", "blue", "yellow")
_NAMED = (*_COLOURS, "nir", "swir", "dapi", "gfp", "fitc", "vv", "vh", "hh", "hv")
# Matches the last band name in a path, such as B02, B8A_20m, band4, ch01, w2 or red.
_BAND = re.compile(
    rf"(.*[/_. -]|)(B\d\d?A?|b\d\d|(?i:(?:band|channel|ch)[_ -]?\d{{1,3}}|[wc]\d(?=\.tif)|w\d"
    rf"|{'|'.join(_NAMED)}))(?:_\d\dm)?((?:[_. -][^/]*)?\.\w+)"
)
_PRODUCT = re.compile(r"(?<=_)S[RT]_$")  # Landsat's reflectance and temperature products
# Ordinary numbered pictures, such as img_B1.png and red_7.jpg.
_COUNTED = re.compile(r"(^|/)(?!.*(band|channel)[^/]*$)[a-z_ -]+\d+\.(png|jpe?g|bmp)$", re.I)
_ONE_EACH = "If each file is an image of its own, set dataset.infer=false"


def band_sets(names: Sequence[str]) -> dict[str, list[str]]:
    """Maps each image's name to its ordered band files. Empty unless most names are band files."""
    sample = spread(names)
    if 2 * sum(bool(_BAND.fullmatch(name)) for name in sample) <= len(sample):
        return {}
    found: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name in names:
        if match := _BAND.fullmatch(name):
            found[_PRODUCT.sub("", match[1]), match[3]][match[2]] = name
    sets = {key: files for key, files in found.items() if len(files) > 1}
    if 2 * sum(map(len, sets.values())) <= len(names):
        return {}
    is_one_name = len({start.rpartition("/")[2] for start, _ in found}) == 1
    if is_one_name and all(map(_COUNTED.search, next(iter(sets.values())).values())):
        return {}
    folders = Counter(start.rpartition("/")[0] for start, _ in found)
    joined = {}
    for (start, end), files in found.items():
        folder, _, stem = start.rpartition("/")
        stem = stem[:-1]
        # A folder that holds just this image, and is named after it, is not a class.
        is_own_folder = folders[folder] == 1 and stem.startswith(folder.rpartition("/")[2])
        whole = folder if folder and (is_own_folder or not stem) else start[:-1] or "image"
        joined[whole + end] = [files[band] for band in sorted(files, key=_order)]
    return joined


def joined_bands(names: Sequence[str], open_file: Opener, notes: Notes) -> dict[str, list[str]]:
    """Returns the band sets, after checking that all have the same single-channel bands."""
    sets = band_sets(names)
    if not sets or is_colour_file(next(iter(sets.values()))[0], open_file):  # not shirt_red.png
        return {}
    bands = {name: tuple(map(_band_of, files)) for name, files in sets.items()}
    ((usual, _),) = Counter(bands.values()).most_common(1)
    if odd := next((name for name in bands if bands[name] != usual), None):
        raise UserError(
            f"each band has a file of its own, but {odd} has {some(bands[odd], 13)} and others "
            f"have {some(usual, 13)}. Give all images the same bands. {_ONE_EACH}."
        )
    notes.add(f"files that differ in {', '.join(usual)} are the bands of one image. {_ONE_EACH}")
    return sets


def with_joined_bands(names: Sequence[str], sets: dict[str, list[str]]) -> list[str]:
    """Replaces the band files, previews and quality maps of each image with the image's name."""
    members = {file for files in sets.values() for file in files}
    shared = (os.path.commonprefix(files) for files in sets.values())
    starts = {start.rstrip("BS0123456789") for start in shared}
    starts = {start for start in starts if start.endswith(tuple("/_. -"))}

    def belongs(name: str) -> bool:
        cuts = (cut.end() for cut in re.finditer(r"[/_. -]", name))
        return name in members or any(name[:cut] in starts for cut in cuts)

    return sorted({*sets, *(name for name in names if not belongs(name))})


def _band_of(name: str) -> str:
    match = _BAND.fullmatch(name)
    assert match
    return match[2]


def _order(band: str) -> tuple[int, str]:
    number = re.search(r"\d+", band)
    return (int(number[0]), band[number.end() :]) if number else (_NAMED.index(band.lower()), "")
