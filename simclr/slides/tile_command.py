"""The tile command: looks at every file, cuts those not yet cut, and writes the list."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from simclr.config.fields import if_auto
from simclr.config.layers import Layer, flatten, load_settings, named_keys
from simclr.io.console import Progress, notice, say, some, warn
from simclr.io.errors import UserError
from simclr.io.migrations import tile_settings
from simclr.io.processes import usable_cores
from simclr.slides.discovery import SourceFile, find, open_large_image
from simclr.slides.large_image import LeftOutError
from simclr.slides.settings import TileSettings
from simclr.slides.tile_folder import TileFolder, TileRecord, positions_in, read_record, tile_name
from simclr.slides.tiling import content_stamp, cut, is_cut

_DATASET_KEYS = (
    "source",
    "root",
    "labels",
    "layout",
    "groups",
    "encoding",
    "infer",
    "nodata",
    "use_metadata",
    "num_workers",
)
_MOST_THREADS = 16


class Job(NamedTuple):
    """A file to cut, and how."""

    source: SourceFile
    record: TileRecord
    microns: float | None


def tile(out: str, layers: Sequence[Layer]) -> None:
    """Cuts the source's slides and scenes into the folder `out`."""
    given, folder = _settings(layers), TileFolder(Path(out).expanduser())
    if not out:
        raise UserError("--out is empty. Give it the folder to write.")
    folder.refuse_others_files()
    settings = tile_settings(given, folder.state())
    sources, failures = find(settings.dataset), dict[str, str]()
    jobs = _as_named_before(_plan(sources, settings, failures), sources, folder)
    jobs += _cut_before(sources, given, folder, failures)
    _report(failures, jobs)
    with folder.locked_run_dir():
        _refuse_a_mixture(folder, sources, jobs)
        _describe(jobs)
        folder.note(settings=_in_words(given))
        jobs = _cut_all(jobs, settings, folder)
        folder.write_list(["path", "group", "x", "y", *jobs[0].source.cells], _rows(jobs, folder))
        _sum_up(sources, jobs, folder)


def _settings(layers: Sequence[Layer]) -> TileSettings:
    settings = load_settings(TileSettings, layers)
    for key in sorted(named_keys(layers)):
        section, _, name = key.rpartition(".")
        if section and name not in _DATASET_KEYS and not name.endswith("_column"):
            raise UserError(f"{key} has no part in cutting. Give it to the commands that follow.")
    return settings


def _in_words(settings: TileSettings) -> str:
    usual = flatten(TileSettings())
    return " ".join(
        f"{key}={value}"
        for key, value in flatten(settings).items()
        if value != usual[key]
        and (key in ("dataset.nodata", "dataset.use_metadata") or "." not in key)
    )


@contextmanager
def _noting(failures: dict[str, str], path: str) -> Iterator[None]:
    try:
        yield
    except LeftOutError as error:
        failures[path] = str(error)
    except OSError as error:
        failures[path] = f"it cannot be read ({error.strerror}). Check the path"
    except UnicodeEncodeError:
        failures[path] = "its path is not Unicode. Rename it"


def _report(failures: dict[str, str], rest: Sequence[Job]) -> None:
    """Names each file that is left out. With no other left, the last is the error."""
    lines = [f"{path}: {problem}" for path, problem in failures.items()]
    for line in lines if rest else lines[:-1]:
        warn(f"left out {line}")
    if not rest:
        raise UserError(f"cannot cut {lines[-1]}.")


def _plan(
    sources: Sequence[SourceFile], settings: TileSettings, failures: dict[str, str]
) -> list[Job]:
    jobs = []
    with Progress("opening", len(sources)) as progress:
        for source in sources:
            with _noting(failures, source.path):
                jobs.append(_job(source, settings))
            progress.advance(1)
    return jobs


def _job(source: SourceFile, settings: TileSettings) -> Job:
    stamp = "".join(map(content_stamp, source.paths))
    with closing(open_large_image(source.paths, settings)) as image:
        grid, recipe = image.grid, image.recipe | {"min_cover": image.min_cover}
    if not grid.places:
        raise LeftOutError(
            f"it has {grid.width:,} x {grid.height:,} pixels, and one tile takes {grid.span:,} a "
            "side. Lower tile_size"
        )
    record = TileRecord(grid, image.place, image.suffix, recipe | {"file": stamp})
    return Job(source, record, image.microns)


def _as_named_before(
    jobs: list[Job], sources: Sequence[SourceFile], folder: TileFolder
) -> list[Job]:
    """Keeps earlier files' names, which a new file with the same stem would otherwise change."""
    unclaimed = set(folder.names()) - {source.name for source in sources}
    records = ((name, read_record(folder.tiles(name))) for name in unclaimed)
    names = {record.recipe["file"]: name for name, record in records if record}
    return [
        job._replace(
            source=job.source._replace(name=names.pop(job.record.recipe["file"], job.source.name))
        )
        for job in jobs
    ]


def _cut_before(
    sources: Sequence[SourceFile],
    settings: TileSettings,
    folder: TileFolder,
    failures: dict[str, str],
) -> list[Job]:
    """Takes the files whose tiles are whole out of the failures, since those may be archived."""
    jobs = []
    for source in sources:
        tiles = folder.tiles(source.name)
        if source.path in failures and is_cut(tiles) and (record := read_record(tiles)):
            if folder.state().get("settings") != _in_words(settings):
                raise _other_settings(folder)
            notice(f"{source.path} keeps its tiles, though {failures.pop(source.path)}")
            jobs.append(Job(source, record, None))
    return jobs


def _other_settings(folder: TileFolder) -> UserError:
    return UserError(
        f"{folder.path} was cut with other settings: "
        f"{folder.state().get('settings') or 'the defaults'}. Give those to go on, or "
        "choose another --out."
    )


def _refuse_a_mixture(
    folder: TileFolder, sources: Sequence[SourceFile], jobs: Sequence[Job]
) -> None:
    named = {source.name for source in (*sources, *(job.source for job in jobs))}
    if others := sorted(set(folder.names()) - named):
        raise UserError(
            f"{folder.path} holds tiles of {some(others)}, which --data does not name. Choose "
            f"another --out, or remove their folders, such as {folder.tiles(others[0])}."
        )
    for job in jobs:
        for tiles in (folder.tiles(job.source.name), folder.draft(job.source.name)):
            if (earlier := read_record(tiles)) is None:
                continue
            if earlier.recipe["file"] != job.record.recipe["file"]:
                raise UserError(
                    f"{job.source.path} is not the file that {tiles} was cut from. Choose another "
                    "--out, or remove that folder."
                )
            if (earlier.grid, earlier.recipe) != (job.record.grid, job.record.recipe):
                raise _other_settings(folder)


def _describe(jobs: Sequence[Job]) -> None:
    if scales := sorted(job.microns for job in jobs if job.microns):
        finest, coarsest = scales[0], scales[-1]
        extent = " to ".join(dict.fromkeys(f"{microns:.3g}" for microns in (finest, coarsest)))
        notice(f"slides are cut at {extent} microns a pixel")
    places = {job.source.name: job.record.place for job in jobs}
    if lost := [name for name, place in places.items() if place and not place["crs"]]:
        notice(f"these are cut as scenes, at their own pixels, but have no CRS: {some(lost)}")


def _cut_all(jobs: Sequence[Job], settings: TileSettings, folder: TileFolder) -> list[Job]:
    """Cuts the files that are not yet cut, and gives all that now have tiles."""
    waiting = [job for job in jobs if not is_cut(folder.tiles(job.source.name))]
    if len(waiting) < len(jobs):
        notice(f"{len(jobs) - len(waiting):,} of {len(jobs):,} files are already cut")
    threads = if_auto(settings.dataset.num_workers, min(_MOST_THREADS, usable_cores())) or 1
    failures, done = dict[str, str](), 0
    with Progress("cutting", sum(job.record.grid.places for job in waiting)) as progress:
        for source, record, *_ in waiting:
            with (
                _noting(failures, source.path),
                closing(open_large_image(source.paths, settings)) as image,
            ):
                cut(image, source.name, record, folder, threads, progress.advance)
            progress.move_to(done := done + record.grid.places)
    finished = [job for job in jobs if job.source.path not in failures]
    _report(failures, finished)
    return finished


def _rows(jobs: Sequence[Job], folder: TileFolder) -> Iterator[list[Any]]:
    for job in jobs:
        tiles = folder.tiles(job.source.name)
        start = tiles.relative_to(folder.path).as_posix()
        for position in positions_in(tiles):
            path = f"{start}/{tile_name(position, job.record.suffix)}"
            yield [path, job.source.name, *position, *job.source.cells.values()]


def _sum_up(sources: Sequence[SourceFile], jobs: Sequence[Job], folder: TileFolder) -> None:
    kept = sum(len(positions_in(folder.tiles(job.source.name))) for job in jobs)
    blank = sum(job.record.grid.places for job in jobs) - kept
    say(f"Wrote {folder.listing}: {kept:,} tiles from {len(jobs):,} of {len(sources):,} files.")
    for column in ("label", "split"):
        if counts := Counter(filter(None, (job.source.cells.get(column) for job in jobs))):
            say(f"Files by {column}: {some([f'{key} {n:,}' for key, n in counts.items()], 8)}.")
    say(f"{blank:,} blank tiles were left out. The kept ones are marked in {folder.previews}.")
