"""Compares `feature_eval.fit` with logistic regression on DINOv2, on the same labels."""

import argparse
import json
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

from benchmarks.domains import Draw, draw, kept, lay_out, run, usual_labels
from benchmarks.frozen import PEERS, frozen_features, logistic_top1
from benchmarks.measuring import show

PUBLIC = PEERS["DINOv2-small"]
# Minutes, draws, and whether the labels are few.
ROWS = {"ten-minutes": (10, 2, True), "two-minutes": (2, 1, True), "all-labels": (10, 1, False)}
COLUMNS = ["peer", "fit", "gain", "start", "calibration error", "minutes", "GB"]


def peer(found: Draw, test_features: Path) -> dict[str, float]:
    if not test_features.exists():
        test_features.parent.mkdir(parents=True, exist_ok=True)
        np.save(test_features, frozen_features(PUBLIC, found.test))
    train = frozen_features(PUBLIC, found.labelled)
    return {"peer": logistic_top1(found, train, np.load(test_features))}


def peer_apart(found: Draw, test_features: Path) -> dict[str, float]:
    """Runs `peer` in another process, so that its memory does not count towards the fit's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(peer, found, test_features).result()


def ours(found: Draw, folder: Path, minutes: float) -> dict[str, Any]:
    """The fit starts with an empty cache. Its classifier is then scored on every test image."""
    cache, out, data = folder / "cache", folder / "fit", lay_out(found, folder)
    length = f"max_minutes={minutes}"
    took, memory = run(cache, "feature_eval.fit", *data, "--out", out, "--resume", length)
    scored = own = json.loads((out / "results.json").read_text())
    if any("labelled test images" in caveat for caveat in own["caveats"]):
        words = ("--ckpt", out, *data[:2], "--out", folder / "scored", "score_only=true")
        run(cache, "feature_eval.linear", *words, "precision=auto")
        scored = json.loads((folder / "scored/results.json").read_text())
    figures = {"fit": scored["top1"], "calibration error": scored["calibration_error"]}
    start = own["baselines"]["start"]["top1"]
    return figures | {"start": start, "minutes": took, "GB": memory, "kept": own["ckpt"]}


def row_for(data: Path, name: str, out: Path, seeds: Sequence[int]) -> dict[str, Any]:
    minutes, draws, is_few = ROWS[name]
    found, labels = [], usual_labels(data) if is_few else None
    for seed in seeds[:draws]:
        drawn, folder = draw(data, labels, seed), out / data.name / f"{name}-{seed}"
        features = out / data.name / "peer.npy"
        figures = kept(
            folder.with_name(f"peer-{labels}-{seed}.json"), partial(peer_apart, drawn, features)
        )
        figures |= kept(folder / "figures.json", partial(ours, drawn, folder, minutes))
        found.append(figures | {"gain": figures["fit"] - figures["peer"]})
    return {key: mean(x[key] for x in found) for key in COLUMNS} | {"kept": found[0]["kept"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, help="folders of classes, or of splits")
    parser.add_argument("--out", type=Path, required=True, help="finished draws in it are kept")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--draws", type=int, nargs="+", default=[0, 1], help="their seeds")
    given = parser.parse_args()
    for name in given.rows:
        found = {data.name: row_for(data, name, given.out, given.draws) for data in given.data}
        means = {key: mean(row[key] for row in found.values()) for key in COLUMNS}
        rows = [
            [data, *(f"{row[key]:.1f}" for key in COLUMNS), row.get("kept", "")]
            for data, row in (found | {"mean": means}).items()
        ]
        show([name, *COLUMNS, "kept in the first draw"], rows)


if __name__ == "__main__":
    main()
