"""Cuts one slide or scene, in threads: the libraries decode and encode outside Python's lock."""

import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image, ImageDraw

from simclr.io.files import atomic, open_regular, remove_drafts, unwritable
from simclr.slides.grid import Grid, Position
from simclr.slides.large_image import LargeImage, LeftOutError
from simclr.slides.tile_folder import (
    TileFolder,
    TileRecord,
    positions_in,
    read_record,
    tile_name,
    write_record,
)

_SAMPLES, _SAMPLE_BYTES = 32, 2**14
_MARK_COLOUR = (0, 200, 60)


def content_stamp(path: str) -> str:
    """A digest of a file's size and of samples of it, since a whole slide takes long to read."""
    with open_regular(path) as file:
        size = file.seek(0, os.SEEK_END)
        digest = hashlib.blake2b(str(size).encode(), digest_size=8)
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def is_cut(tiles: Path) -> bool:
    record = read_record(tiles)
    return record is not None and record.tiles == len(positions_in(tiles))


def cut(
    image: LargeImage,
    name: str,
    record: TileRecord,
    folder: TileFolder,
    threads: int,
    advance: Callable[[int], None],
) -> None:
    """Writes one file's tiles, thumbnail and preview. Tiles that an earlier run left are kept."""
    draft, pool = folder.draft(name), ThreadPoolExecutor(threads)

    def cut_batch(batch: tuple[range, range]) -> int:
        positions = [(x, y) for y in batch[1] for x in batch[0]]
        missing = [at for at in positions if not (draft / tile_name(at, image.suffix)).exists()]
        for position, content in image.tiles(missing):
            file = tile_name(position, image.suffix)
            # Unlike `atomic`, this does not wait for the disk, which would take most of the time.
            (partial := draft / f".{file}.partial").write_bytes(content)
            partial.replace(draft / file)
        return len(positions)

    try:
        try:
            _open_draft(draft, folder.tiles(name), record)
            thumbnail = image.survey(pool)
            for count in pool.map(cut_batch, image.grid.batches(image.batch_width)):
                advance(count)
        finally:
            pool.shutdown(cancel_futures=True)
        positions = positions_in(draft)
        _save(thumbnail, folder.thumbnail(name))
        _save(_marked(thumbnail, image.grid, positions), folder.preview(name))
        if not positions:
            raise LeftOutError(
                f"no tile has {image.min_cover:.0%} of tissue or data; see "
                f"{folder.preview(name)}. Lower min_cover to keep more"
            )
        write_record(draft, record._replace(tiles=len(positions)))
        folder.tiles(name).parent.mkdir(exist_ok=True)
        draft.rename(folder.tiles(name))
    except LeftOutError:
        shutil.rmtree(draft)
        raise
    except OSError as error:
        raise unwritable(draft, error) from error


def _open_draft(draft: Path, finished: Path, record: TileRecord) -> None:
    draft.parent.mkdir(exist_ok=True)
    if finished.exists():  # but some of its tiles have gone
        finished.rename(draft)
    write_record(draft, record)
    remove_drafts(draft)


def _marked(thumbnail: Image.Image, grid: Grid, positions: Sequence[Position]) -> Image.Image:
    marked = thumbnail.copy()
    pen = ImageDraw.Draw(marked)
    for position in positions:
        pen.rectangle(grid.box(position, marked.size), outline=_MARK_COLOUR)
    return marked


def _save(image: Image.Image, path: Path) -> None:
    with atomic(path) as draft:
        image.save(draft, "JPEG", quality=90, subsampling=0)
