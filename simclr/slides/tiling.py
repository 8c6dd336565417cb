"""Cuts one slide or scene into tiles. Threads suffice, since the libraries release the GIL."""

import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image, ImageDraw

from simclr.config.fields import if_auto
from simclr.io.console import Note
from simclr.io.files import atomic, remove_drafts, unwritable
from simclr.io.processes import usable_cores
from simclr.slides.discovery import SourceFile, open_large_image
from simclr.slides.grid import Position
from simclr.slides.large_image import LeftOutError
from simclr.slides.settings import TileSettings
from simclr.slides.tile_folder import TileFolder, TileRecord, positions_in, tile_name, write_record

_MAX_THREADS = 16
_OUTLINE_COLOUR = (0, 200, 60)  # of the kept tiles in a preview


def cut(
    source: SourceFile,
    record: TileRecord,
    settings: TileSettings,
    folder: TileFolder,
    advance: Callable[[int], None],
) -> list[Note]:
    """Writes one file's tiles, thumbnail and preview, keeping any tiles from an earlier run."""
    draft, finished = folder.draft(source.name), folder.tiles(source.name)
    image = open_large_image(source.paths, settings)
    threads = if_auto(settings.dataset.num_workers, min(_MAX_THREADS, usable_cores()))
    pool = ThreadPoolExecutor(threads or 1)

    def cut_batch(positions: list[Position]) -> int:
        missing = [at for at in positions if not (draft / tile_name(at, image.suffix)).exists()]
        for position, content in image.tiles(missing):
            file = tile_name(position, image.suffix)
            # `atomic` would also sync each tile to disk, which would take most of the time.
            (partial := draft / f".{file}.partial").write_bytes(content)
            partial.replace(draft / file)
        return len(positions)

    try:
        draft.parent.mkdir(exist_ok=True)
        if finished.exists():  # some of its tiles have been deleted
            finished.rename(draft)
        write_record(draft, record)
        remove_drafts(draft)
        thumbnail, notes = image.survey(pool)
        for count in pool.map(cut_batch, image.grid.batches(image.batch_width)):
            advance(count)
        _save(thumbnail, folder.thumbnail(source.name))
        positions, pen = positions_in(draft), ImageDraw.Draw(thumbnail)
        for position in positions:
            pen.rectangle(image.grid.box(position, thumbnail.size), outline=_OUTLINE_COLOUR)
        _save(thumbnail, folder.preview(source.name))
        if not positions:
            raise LeftOutError(
                f"no tile has {image.min_cover:.0%} of tissue or data; see "
                f"{folder.preview(source.name)}. Lower min_cover to keep more"
            )
        write_record(draft, record._replace(tiles=len(positions)))
        finished.parent.mkdir(exist_ok=True)
        draft.rename(finished)
    except LeftOutError:
        pool.shutdown(cancel_futures=True)  # or its threads could write into the folder again
        shutil.rmtree(draft)
        raise
    except OSError as error:
        raise unwritable(draft, error) from error
    finally:
        pool.shutdown(cancel_futures=True)
        image.close()
    return notes


def _save(image: Image.Image, path: Path) -> None:
    with atomic(path) as draft:
        image.save(draft, "JPEG", quality=90, subsampling=0)
