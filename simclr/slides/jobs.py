"""Plans which files the tile command cuts, taking account of earlier runs in the same folder."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from simclr.io.console import Note, Progress, some
from simclr.io.errors import UserError
from simclr.io.files import open_regular
from simclr.slides.discovery import SourceFile, open_large_image
from simclr.slides.large_image import LeftOutError
from simclr.slides.settings import TileSettings
from simclr.slides.tile_folder import TileFolder, TileRecord, positions_in, read_record, tile_name

_SAMPLES, _SAMPLE_BYTES = 32, 2**14  # of a file's digest


class Job(NamedTuple):
    """A file to cut, and how to cut it."""

    source: SourceFile
    record: TileRecord
    microns: float | None = None  # per pixel of a slide's tiles
    problem: str | None = None  # why a file that was cut earlier cannot be opened now


@contextmanager
def recording_failure(failures: dict[str, str], path: str) -> Iterator[None]:
    """Stores the reason why a file cannot be cut, so that the other files can continue."""
    try:
        yield
    except LeftOutError as error:
        failures[path] = str(error)
    except OSError as error:
        failures[path] = f"it cannot be read ({error.strerror}). Check the path"
    except UnicodeEncodeError:
        failures[path] = "its path is not Unicode. Rename it"


def plan_jobs(
    sources: Sequence[SourceFile], settings: TileSettings, folder: TileFolder, summary: str
) -> tuple[list[Job], dict[str, str]]:
    """Reads each file's header. Returns the jobs, and the reason for each path that has none."""
    # A file keeps its earlier name, even if a new file with the same stem would change it.
    unclaimed = set(folder.names()) - {source.name for source in sources}
    records = ((name, read_record(folder.tiles(name))) for name in unclaimed)
    earlier_names = {record.recipe["file"]: name for name, record in records if record}
    jobs, failures = [], dict[str, str]()
    with Progress("opening", len(sources)) as progress:
        for source in sources:
            with recording_failure(failures, source.path):
                record, microns = _read_header(source, settings)
                name = earlier_names.pop(record.recipe["file"], source.name)
                jobs.append(Job(source._replace(name=name), record, microns))
            progress.advance(1)
    # A file that is fully cut need not be readable any more: it may have been archived.
    for source in sources:
        is_archived = source.path in failures and folder.is_cut(source.name)
        if is_archived and (earlier := read_record(folder.tiles(source.name))):
            if folder.state().get("settings") != summary:
                raise _other_settings_error(folder)
            jobs.append(Job(source, earlier, problem=failures.pop(source.path)))
    return jobs, failures


def _read_header(source: SourceFile, settings: TileSettings) -> tuple[TileRecord, float | None]:
    digest = "".join(map(_sampled_digest, source.paths))
    with closing(open_large_image(source.paths, settings)) as image:
        grid, recipe = image.grid, image.recipe | {"min_cover": image.min_cover, "file": digest}
    if not grid.tile_count:
        raise LeftOutError(
            f"it has {grid.width:,} x {grid.height:,} pixels, and one tile takes {grid.span:,} a "
            "side. Lower tile_size"
        )
    return TileRecord(grid, image.place, image.suffix, recipe), image.microns


def _sampled_digest(path: str) -> str:
    """Hashes a file's size and samples of its content, because a whole slide is slow to read."""
    with open_regular(path) as file:
        size = file.seek(0, os.SEEK_END)
        digest = hashlib.blake2b(str(size).encode(), digest_size=8)
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def check_same_cut(folder: TileFolder, sources: Sequence[SourceFile], jobs: Sequence[Job]) -> None:
    """Rejects a folder that holds tiles of other files, or tiles cut with other settings."""
    named = {source.name for source in (*sources, *(job.source for job in jobs))}
    if others := sorted(set(folder.names()) - named):
        raise UserError(
            f"{folder.path} holds tiles of {some(others)}, which --data does not name. Choose "
            f"another --out, or remove their folders, such as {folder.tiles(others[0])}."
        )
    for job in jobs:
        for tiles in (folder.tiles(job.source.name), folder.draft(job.source.name)):
            earlier = read_record(tiles) or job.record
            if earlier.recipe["file"] != job.record.recipe["file"]:
                raise UserError(
                    f"{job.source.path} is not the file that {tiles} was cut from. Choose another "
                    "--out, or remove that folder."
                )
            if (earlier.grid, earlier.recipe) != (job.record.grid, job.record.recipe):
                raise _other_settings_error(folder)


def _other_settings_error(folder: TileFolder) -> UserError:
    earlier = folder.state().get("settings") or "the defaults"
    return UserError(
        f"{folder.path} was cut with other settings: {earlier}. Use those to continue, or choose "
        "another --out."
    )


def plan_notes(jobs: Sequence[Job]) -> Iterator[Note]:
    for job in jobs:
        if job.problem:
            yield Note(f"{job.source.path} keeps its tiles, though {job.problem}")
    if scales := [job.microns for job in jobs if job.microns]:
        extent = " to ".join(dict.fromkeys(f"{end:.3g}" for end in (min(scales), max(scales))))
        yield Note(f"slides are cut at {extent} microns a pixel")
    places = {job.source.name: job.record.place for job in jobs}
    if lost := [name for name, place in places.items() if place and not place["crs"]]:
        yield Note(f"these are cut as scenes, at their own pixels, but have no CRS: {some(lost)}")


def list_rows(jobs: Sequence[Job], folder: TileFolder) -> Iterator[list[Any]]:
    """Yields the rows of tiles.csv."""
    for job in jobs:
        tiles = folder.tiles(job.source.name)
        start = tiles.relative_to(folder.path).as_posix()
        for position in positions_in(tiles):
            path = f"{start}/{tile_name(position, job.record.suffix)}"
            yield [path, job.source.name, *position, *job.source.cells.values()]
