"""Cut whole slides and scenes into tiles, and list them in DIR/tiles.csv for other commands."""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from simclr.io.command import new_parser, run_command
from simclr.io.console import Progress, notice, print_notes, say, some, warn
from simclr.io.errors import UserError

if TYPE_CHECKING:
    from simclr.slides.jobs import Job
    from simclr.slides.settings import TileSettings
    from simclr.slides.tile_folder import TileFolder


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("python -m simclr.tile", __doc__)
    parser.add_argument("--data", required=True, help="a slide or scene, or a folder or list")
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="a folder; an unfinished one is continued"
    )
    return run_command(parser, _tile, argv)


def _tile(arguments: argparse.Namespace) -> None:
    from simclr.config.layers import from_arguments, from_data
    from simclr.io.migrations import tile_settings
    from simclr.slides.discovery import find_sources
    from simclr.slides.jobs import check_same_cut, list_rows, plan_jobs, plan_notes
    from simclr.slides.settings import load_tile_settings
    from simclr.slides.tile_folder import TileFolder, positions_in

    given = load_tile_settings([from_arguments(arguments.settings), from_data(arguments.data)[0]])
    if not arguments.out:
        raise UserError("--out is empty. Give it the folder to write.")
    folder = TileFolder(Path(arguments.out).expanduser())
    folder.check_no_foreign_files()
    settings = tile_settings(given, folder.state())  # an older folder keeps its older rules

    sources, notes = find_sources(settings.dataset)
    print_notes(notes)
    jobs, failures = plan_jobs(sources, settings, folder, given.summary())
    _report_failures(failures, jobs)
    with folder.locked():
        check_same_cut(folder, sources, jobs)
        print_notes(plan_notes(jobs))
        folder.update_state(settings=given.summary())
        jobs = _cut_all(jobs, settings, folder)
        header = ["path", "group", "x", "y", *jobs[0].source.cells]
        folder.write_list(header, list_rows(jobs, folder))

    kept = sum(len(positions_in(folder.tiles(job.source.name))) for job in jobs)
    say(f"Wrote {folder.listing}: {kept:,} tiles from {len(jobs):,} of {len(sources):,} files.")
    for column in ("label", "split"):
        if counts := Counter(filter(None, (job.source.cells.get(column) for job in jobs))):
            say(f"Files by {column}: {some([f'{key} {n:,}' for key, n in counts.items()], 8)}.")
    blank = sum(job.record.grid.tile_count for job in jobs) - kept
    say(f"{blank:,} blank tiles were left out. The kept ones are marked in {folder.previews}.")


def _cut_all(jobs: list["Job"], settings: "TileSettings", folder: "TileFolder") -> list["Job"]:
    """Cuts the files that are not finished yet. Returns the jobs that now have tiles."""
    from simclr.slides.jobs import recording_failure
    from simclr.slides.tiling import cut

    waiting = [job for job in jobs if not folder.is_cut(job.source.name)]
    if len(waiting) < len(jobs):
        notice(f"{len(jobs) - len(waiting):,} of {len(jobs):,} files are already cut")
    failures, done = dict[str, str](), 0
    with Progress("cutting", sum(job.record.grid.tile_count for job in waiting)) as progress:
        for job in waiting:
            with recording_failure(failures, job.source.path):
                print_notes(cut(job.source, job.record, settings, folder, progress.advance))
            progress.move_to(done := done + job.record.grid.tile_count)
    finished = [job for job in jobs if job.source.path not in failures]
    _report_failures(failures, finished)
    return finished


def _report_failures(failures: dict[str, str], remaining: list["Job"]) -> None:
    """Warns about each file that is left out. If none remains, the last one is an error."""
    lines = [f"{path}: {problem}" for path, problem in failures.items()]
    for line in lines if remaining else lines[:-1]:
        warn(f"left out {line}")
    if not remaining:
        raise UserError(f"cannot cut {lines[-1]}.")


if __name__ == "__main__":
    sys.exit(main())
