"""Cuts slides and scenes into tiles, and continues any earlier run in the same folder."""

import hashlib
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from simclr.config.fields import if_auto
from simclr.io.console import Note, Notes, Progress, notice, print_notes, say, some, warn
from simclr.io.errors import UserError
from simclr.io.files import atomic, open_regular, remove_drafts, unwritable
from simclr.io.migrations import tile_settings
from simclr.io.processes import usable_cores
from simclr.slides.discovery import SourceFile, find_sources, open_large_image
from simclr.slides.large_image import LargeImage, LeftOutError, Position
from simclr.slides.settings import TileSettings
from simclr.slides.tile_folder import (
    TileFolder,
    TileRecord,
    positions_in,
    read_record,
    write_record,
)

_MAX_THREADS = 16
_OUTLINE_COLOUR = (0, 200, 60)  # of the kept tiles in a preview
_SAMPLES, _SAMPLE_BYTES = 32, 2**14  # of a file's digest


class _Job(NamedTuple):
    """A file to cut, and how to cut it."""

    source: SourceFile
    record: TileRecord


class Tiling:
    """One run of the tile command. A file that cannot be cut is left out, and the rest go on."""

    def __init__(self, given: TileSettings, out: Path) -> None:
        self._folder, self._summary = TileFolder(out), given.summary()
        self._folder.check_no_foreign_files()
        # An older folder keeps its older rules.
        self._settings = tile_settings(given, self._folder.state())
        self._failures: dict[str, str] = {}  # by path, why a file is left out

    def run(self) -> None:
        folder, (sources, notes) = self._folder, find_sources(self._settings.dataset)
        print_notes(notes)
        jobs, plan_notes = self._plan(sources)
        self._report_failures(jobs)
        with folder.locked():
            self._check_same_cut(sources, jobs)
            print_notes(plan_notes)
            folder.update_state(settings=self._summary)
            jobs = self._cut_all(jobs)
            folder.write_list(["path", "group", "x", "y", *jobs[0].source.cells], self._rows(jobs))

        kept = sum(len(positions_in(folder.tiles(job.source.name))) for job in jobs)
        say(f"Wrote {folder.listing}: {kept:,} tiles from {len(jobs):,} of {len(sources):,} files.")
        for column in ("label", "split"):
            if counts := Counter(filter(None, (job.source.cells.get(column) for job in jobs))):
                say(f"Files by {column}: {some([f'{key} {n:,}' for key, n in counts.items()], 8)}.")
        blank = sum(job.record.grid.tile_count for job in jobs) - kept
        say(f"{blank:,} blank tiles were left out. The kept ones are marked in {folder.previews}.")

    def _plan(self, sources: list[SourceFile]) -> tuple[list[_Job], list[Note]]:
        """Reads each file's header, and takes account of earlier runs in the same folder."""
        folder, jobs, scales, notes = self._folder, [], [], Notes()
        # A file keeps its earlier name, even if a new file with the same stem would change it.
        unclaimed = set(folder.names()) - {source.name for source in sources}
        records = ((name, read_record(folder.tiles(name))) for name in unclaimed)
        earlier_names = {record.recipe["file"]: name for name, record in records if record}
        with Progress("opening", len(sources)) as progress:
            for source in sources:
                with self._recording_failure(source):
                    record, microns = _read_header(source, self._settings)
                    name = earlier_names.pop(record.recipe["file"], source.name)
                    jobs.append(_Job(source._replace(name=name), record))
                    scales += [microns] if microns else []
                progress.advance(1)
        # A file that is fully cut need not be readable any more: it may have been archived.
        for source in sources:
            is_archived = source.path in self._failures and folder.is_cut(source.name)
            if is_archived and (earlier := read_record(folder.tiles(source.name))):
                if folder.state().get("settings") != self._summary:
                    raise self._other_settings_error()
                jobs.append(_Job(source, earlier))
                problem = self._failures.pop(source.path)
                notes.add(f"{source.path} keeps its tiles, though {problem}")
        if scales:
            extent = " to ".join(dict.fromkeys(f"{end:.3g}" for end in (min(scales), max(scales))))
            notes.add(f"slides are cut at {extent} microns a pixel")
        if lost := [source.name for source, how in jobs if how.place and not how.place["crs"]]:
            notes.add(
                f"these are cut as scenes, at their own pixels, but have no CRS: {some(lost)}"
            )
        return jobs, notes

    def _check_same_cut(self, sources: list[SourceFile], jobs: list[_Job]) -> None:
        """Rejects a folder that holds tiles of other files, or tiles cut with other settings."""
        folder = self._folder
        named = {source.name for source in sources} | {job.source.name for job in jobs}
        if others := sorted(set(folder.names()) - named):
            raise UserError(
                f"{folder.path} holds tiles of {some(others)}, which --data does not name. Choose "
                f"another --out, or remove their folders, such as {folder.tiles(others[0])}."
            )
        for source, record in jobs:
            for tiles in (folder.tiles(source.name), folder.draft(source.name)):
                earlier = read_record(tiles) or record
                if earlier.recipe["file"] != record.recipe["file"]:
                    raise UserError(
                        f"{source.path} is not the file that {tiles} was cut from. Choose another "
                        "--out, or remove that folder."
                    )
                if (earlier.grid, earlier.recipe) != (record.grid, record.recipe):
                    raise self._other_settings_error()

    def _other_settings_error(self) -> UserError:
        earlier = self._folder.state().get("settings") or "the defaults"
        return UserError(
            f"{self._folder.path} was cut with other settings: {earlier}. Use those to continue, "
            "or choose another --out."
        )

    def _cut_all(self, jobs: list[_Job]) -> list[_Job]:
        """Cuts the files that are not finished yet. Returns the jobs that now have tiles."""
        waiting, done = [job for job in jobs if not self._folder.is_cut(job.source.name)], 0
        if len(waiting) < len(jobs):
            notice(f"{len(jobs) - len(waiting):,} of {len(jobs):,} files are already cut")
        with Progress("cutting", sum(job.record.grid.tile_count for job in waiting)) as progress:
            for source, record in waiting:
                with self._recording_failure(source):
                    self._cut(source, record, progress)
                progress.move_to(done := done + record.grid.tile_count)
        finished = [job for job in jobs if job.source.path not in self._failures]
        self._report_failures(finished)
        return finished

    def _cut(self, source: SourceFile, record: TileRecord, progress: Progress) -> None:
        """Writes one file's tiles, thumbnail and preview, keeping any tiles from an earlier run."""
        draft, finished = self._folder.draft(source.name), self._folder.tiles(source.name)
        image = open_large_image(source.paths, self._settings)
        threads = if_auto(self._settings.dataset.num_workers, min(_MAX_THREADS, usable_cores()))
        pool = ThreadPoolExecutor(threads or 1)  # the libraries release the GIL
        try:
            draft.parent.mkdir(exist_ok=True)
            if finished.exists():  # some of its tiles have been deleted
                finished.rename(draft)
            write_record(draft, record)
            remove_drafts(draft)
            thumbnail, notes = image.survey(pool)
            batches = image.grid.batches(image.batch_width)
            for count in pool.map(partial(_write_tiles, image, draft), batches):
                progress.advance(count)
            _save(thumbnail, self._folder.thumbnail(source.name))
            positions, pen = positions_in(draft), ImageDraw.Draw(thumbnail)
            for position in positions:
                pen.rectangle(image.grid.box(position, thumbnail.size), outline=_OUTLINE_COLOUR)
            _save(thumbnail, preview := self._folder.previews / f"{source.name}.jpg")
            if not positions:
                raise LeftOutError(
                    f"no tile has {image.min_cover:.0%} of tissue or data; see {preview}. Lower "
                    "min_cover to keep more"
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
        print_notes(notes)

    def _rows(self, jobs: list[_Job]) -> Iterator[list[Any]]:
        """Yields the rows of tiles.csv."""
        for source, record in jobs:
            tiles = self._folder.tiles(source.name)
            start = tiles.relative_to(self._folder.path).as_posix()
            for x, y in positions_in(tiles):
                yield [f"{start}/{x}_{y}{record.suffix}", source.name, x, y, *source.cells.values()]

    @contextmanager
    def _recording_failure(self, source: SourceFile) -> Iterator[None]:
        try:
            yield
        except LeftOutError as error:
            self._failures[source.path] = str(error)
        except OSError as error:
            self._failures[source.path] = f"it cannot be read ({error.strerror}). Check the path"
        except UnicodeEncodeError:
            self._failures[source.path] = "its path is not Unicode. Rename it"

    def _report_failures(self, remaining: list[_Job]) -> None:
        """Warns about each file that is left out. If none remains, the last one is an error."""
        lines = [f"{path}: {problem}" for path, problem in self._failures.items()]
        self._failures.clear()
        for line in lines if remaining else lines[:-1]:
            warn(f"left out {line}")
        if not remaining:
            raise UserError(f"cannot cut {lines[-1]}.")


def _read_header(source: SourceFile, settings: TileSettings) -> tuple[TileRecord, float | None]:
    """Returns how a file will be cut, and the microns per pixel of its tiles if it is a slide."""
    digest = "".join(map(_sampled_digest, source.paths))
    with closing(open_large_image(source.paths, settings)) as image:
        grid, recipe = image.grid, image.recipe | {"min_cover": image.min_cover, "file": digest}
    if not grid.tile_count:
        raise LeftOutError(
            f"it has {grid.width:,} x {grid.height:,} pixels, and one tile takes {grid.span:,} a "
            "side. Lower tile_size"
        )
    return TileRecord(grid, image.place, image.suffix, recipe), image.microns


def _write_tiles(image: LargeImage, folder: Path, positions: list[Position]) -> int:
    """Writes those of the tiles that the folder lacks. Returns the number of positions."""
    files = {(x, y): folder / f"{x}_{y}{image.suffix}" for x, y in positions}
    for position, content in image.tiles([at for at in positions if not files[at].exists()]):
        # `atomic` would also sync each tile to disk, which would take most of the time.
        draft = folder / f".{files[position].name}.partial"
        draft.write_bytes(content)
        draft.replace(files[position])
    return len(positions)


def _save(image: Image.Image, path: Path) -> None:
    with atomic(path) as draft:
        image.save(draft, "JPEG", quality=90, subsampling=0)


def _sampled_digest(path: str) -> str:
    """Hashes a file's size and samples of its content, because a whole slide is slow to read."""
    with open_regular(path) as file:
        size = file.seek(0, os.SEEK_END)
        digest = hashlib.blake2b(str(size).encode(), digest_size=8)
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
