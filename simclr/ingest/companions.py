"""Finds image files that are not samples: masks, copies of folders, and bands of one image."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache

import numpy as np
from PIL import Image

from simclr.ingest.files import Opener, spread, stem_of
from simclr.ingest.splits import COMPANION_WORDS, parse_name
from simclr.io.console import Note, Notes, some
from simclr.io.errors import UserError
from simclr.manifest import Manifest, hash64

_WORDS = (*sorted(COMPANION_WORDS), "anno", "outline", "contour", "manual", "roi", "trimap")
_WORD = re.compile(rf"(?<![A-Za-z])(?i:{'|'.join(_WORDS)})(?![a-z])")
_SEPARATORS = "_-. "
_LAST_PART = re.compile(r"[-_. ]+[^-_. /]*$")
_FIRST_PART = re.compile(r"^[A-Za-z]+[-_. ]*")
_CHECKED = 5  # how many files are opened to test each naming pattern
_MOST_PIXELS = 25_000_000  # larger files are not opened to test whether they are masks
_UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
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


def without_companions(manifest: Manifest, open_file: Opener) -> Manifest:
    """Drops the images that are masks or second copies of others. Only a few files are opened."""
    for find, what in ((second_copies, "a second copy of"), (_masks, "masks of")):
        if found := find(sorted(dict.fromkeys(manifest.names)), open_file):
            note = Note(
                f"skipped {len(found):,} files as {what} other images: {some(sorted(found))}. "
                "If they are samples, set dataset.infer=false"
            )
            kept = [row for row, name in enumerate(manifest.names) if name not in found]
            manifest = manifest.take(kept).with_notes([note])
    return manifest


def is_colour_file(name: str, open_file: Opener) -> bool:
    with suppress(*_UNREADABLE), open_file(name) as file:
        return (image := Image.open(file)).mode == "P" or len(image.getbands()) > 2
    return False


def _masks(names: list[str], open_file: Opener) -> set[str]:
    """Returns the files whose names pair them with other images, and that look like masks."""

    @cache
    def is_flat(name: str) -> bool:
        """Whether an image consists of constant regions, unlike a photograph or a scan."""
        with suppress(*_UNREADABLE), open_file(name) as file:
            image = Image.open(file)
            if image.width * image.height <= _MOST_PIXELS and image.width > 1:
                rows = np.atleast_3d(np.asarray(image))[:: 1 + image.height // 64]
                alike = (rows[:, 1:] == rows[:, :-1]).all(axis=2).mean()
                return bool(alike > 0.9 or len(np.unique(rows)) <= 8)
        return False

    def is_mask(name: str, original: str) -> bool:
        stem, own = stem_of(original), stem_of(name)
        if own.startswith(stem) and _WORD.search(own[len(stem) :]):  # x_mask.png beside x.png
            return is_flat(name) or not is_colour_file(name, open_file)
        return is_flat(name) and not is_flat(original)

    found = set[str]()
    for originals in _paired_kinds(names):
        pairs = [(name, original) for name, original in originals.items() if original]
        checked = spread(pairs, _CHECKED)
        if 2 * len(pairs) > len(originals) and 2 * sum(is_mask(*p) for p in checked) > len(checked):
            found.update(originals)
    return found


def _paired_kinds(names: list[str]) -> list[dict[str, str | None]]:
    """Groups possible masks by naming pattern, and maps each to the image it belongs to."""
    top = os.path.commonprefix(names).rfind("/") + 1
    if not _may_hold_masks(names, top):
        return []

    by_stem, by_id = defaultdict[str, list[str]](list), dict[str, str]()
    worded: dict[str, tuple[str, str]] = {}  # name -> (mask word or folder, remaining id)
    for name in names:
        folder, _, stem = stem_of(name)[top:].rpartition("/")
        by_stem[stem_of(name)].append(name)
        if match := _WORD.search(stem):
            rest = stem[: match.start()].strip(_SEPARATORS) or stem[match.end() :]
            worded[name] = match[0], rest.strip(_SEPARATORS)
        elif holder := _worded_folder(folder):
            worded[name] = holder, stem
        else:
            ids = (_LAST_PART.sub("", stem), _FIRST_PART.sub("", stem), stem)
            by_id |= dict.fromkeys(ids, name)

    kinds: dict[tuple[str, str], dict[str, str | None]] = defaultdict(dict)
    for name in names:
        stems = _shortened(name)
        if name in worded:
            stems = (f"{name[: name.rfind('/') + 1]}{worded[name][1]}", *stems)
        beside = next((o for stem in stems for o in by_stem.get(stem, ()) if o != name), None)
        suffix = name.removeprefix(stem_of(name))
        if name in worded:
            kinds[worded[name][0], suffix][name] = beside or by_id.get(worded[name][1])
        elif beside:
            kinds[re.sub(r"\d+", "", stem_of(name)[len(stem_of(beside)) :]), suffix][name] = beside
    return list(kinds.values())


def _may_hold_masks(names: list[str], top: int) -> bool:
    """Checks quickly for a word such as `mask`, or for a name that extends its neighbour's."""
    folders = {name[top:].rpartition("/")[0] for name in names}
    if len({bool(_worded_folder(folder)) for folder in folders}) > 1:
        return True
    files = "\n".join(name.rpartition("/")[2] for name in names)
    lower = files.lower()
    places = (at for word in _WORDS if word in lower for at in re.finditer(word, files, re.I))
    neighbours = ((names[row - 1], names[row]) for row in spread(range(1, len(names))))
    return any(_WORD.match(files, at.start()) for at in places) or any(
        stem_of(one) in _shortened(two) or stem_of(two) in _shortened(one)
        for one, two in neighbours
    )


def _shortened(name: str) -> tuple[str, ...]:
    """Returns `x_m` and `x` for `x_m.png`."""
    return stem_of(name), _LAST_PART.sub("", stem_of(name))


@lru_cache(maxsize=4096)
def _worded_folder(folder: str) -> str:
    """Returns the path up to its last folder with a word such as `masks`, or else ""."""
    while folder and not set(parse_name(folder.rpartition("/")[2]).words).intersection(_WORDS):
        folder = folder.rpartition("/")[0]
    return folder


def second_copies(names: list[str], open_file: Opener) -> set[str]:
    """Returns the files of any folder that duplicates a tree above or beside it."""
    firsts: dict[str, str] = {}  # the first file under each folder, relative to that folder
    for name in sorted({name.rpartition("/")[0]: name for name in reversed(names)}.values()):
        for slash in re.finditer("/", name):
            firsts.setdefault(name[: slash.end()], name[slash.end() :])
    top = os.path.commonprefix(names).rfind("/") + 1
    tops = [folder for folder in firsts if folder[top:].count("/") == 1]
    known, found = set(names), set[str]()

    @cache
    def digest(name: str) -> int | None:
        with suppress(OSError), open_file(name) as file:
            return hash64(start) if (start := file.read(2**22)) else None
        return None

    def is_copy(name: str, original: str) -> bool:
        return original not in found and digest(name) == digest(original) is not None

    for folder in sorted(firsts, key=len, reverse=True):
        first, above = firsts[folder], folder[:-1].rpartition("/")[0]
        others = [folder[: slash.start()] for slash in re.finditer(r"^|(?<=/)(?=.)", folder)]
        # A class folder may repeat files that lie above it, but it has no subfolders.
        others = others if "/" in first else []
        if len(above) < top or not above:
            own_name = folder[top:].lower()
            others += [x for x in tops[:100] if "/" in first or x[top:-1].lower() in own_name]
        for other in others:
            if other == folder or other + first not in known or _split(other) != _split(folder):
                continue
            if not is_copy(folder + first, other + first):
                continue
            own = {n: other + n[len(folder) :] for n in names if n.startswith(folder)}
            pairs = [pair for pair in own.items() if pair[1] in known]
            if 2 * len(pairs) > len(own) and all(is_copy(*p) for p in spread(pairs, _CHECKED)):
                found.update(name for name, _ in pairs)
                break
    return found


def _split(folder: str) -> set[str]:
    """Returns a path's split words. A test split that repeats the training split is kept."""
    return {parse_name(name).split_word for name in folder.split("/")} - {""}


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
    bands = {name: tuple(x[2] for x in map(_BAND.fullmatch, sets[name]) if x) for name in sets}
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


def _order(band: str) -> tuple[int, str]:
    number = re.search(r"\d+", band)
    return (int(number[0]), band[number.end() :]) if number else (_NAMED.index(band.lower()), "")
