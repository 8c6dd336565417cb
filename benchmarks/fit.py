"""Compares `feature_eval.fit` with frozen public encoders, and gives its size and speed."""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, median
from typing import Any

from benchmarks.domains import Draw, draw, kept, lay_out, run, usual_labels
from benchmarks.frozen import PEERS, frozen_scores
from benchmarks.measuring import show

# Minutes, and whether the labels are few.
ROWS = {"ten-minutes": (10, True), "two-minutes": (2, True), "all-labels": (10, False)}
# The columns, each with the summary of its last row.
COLUMNS = dict.fromkeys([*PEERS, "joined", "fit", "gain over the best"], mean)
COLUMNS |= dict.fromkeys(["MB", "images/s", "calibration error", "tested", "minutes", "GB"], median)


def peers(found: Draw) -> dict[str, float]:
    """Scores them in another process, so that their memory does not count towards the fit's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(frozen_scores, found).result()


def ours(found: Draw, folder: Path, minutes: float) -> dict[str, Any]:
    """The fit starts with an empty cache."""
    words = *lay_out(found, folder), "--out", folder / "fit", "--resume", f"max_minutes={minutes}"
    took, memory = run(folder / "cache", "feature_eval.fit", *words)
    results = json.loads((folder / "fit/results.json").read_text())
    keys = {"fit": "top1", "MB": "megabytes", "images/s": "images_per_second", "kept": "ckpt"}
    keys |= {"calibration error": "calibration_error", "tested": "n_test"}
    return {title: results[key] for title, key in keys.items()} | {"minutes": took, "GB": memory}


def row_for(data: Path, name: str, out: Path, seed: int) -> dict[str, Any]:
    minutes, is_few = ROWS[name]
    labels, folder = usual_labels(data) if is_few else None, out / data.name / f"{name}-{seed}"
    drawn = draw(data, labels, seed)
    figures = kept(folder / "figures.json", partial(ours, drawn, folder, minutes))
    theirs = kept(folder.with_name(f"peers-{labels}-{seed}.json"), partial(peers, drawn))
    return figures | theirs | {"gain over the best": figures["fit"] - max(theirs.values())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, help="folders of classes, or of splits")
    parser.add_argument("--out", type=Path, required=True, help="finished fits in it are kept")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=["ten-minutes"])
    parser.add_argument("--draw", type=int, default=1, help="the seed that draws the labels")
    given = parser.parse_args()
    for name in given.rows:
        found = {data.name: row_for(data, name, given.out, given.draw) for data in given.data}
        last = {key: summary(x[key] for x in found.values()) for key, summary in COLUMNS.items()}
        rows = [
            [data, *(f"{row[key]:.1f}" for key in COLUMNS), row.get("kept", "")]
            for data, row in (found | {"mean, and from MB on median": last}).items()
        ]
        show([name, *COLUMNS, "kept"], rows)


if __name__ == "__main__":
    main()
