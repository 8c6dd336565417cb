"""Measures what a teacher and a few labels add to SimCLR, and compares with frozen encoders.

DATA has a folder for each data set, with `train` and `test` class folders in it. Every run starts
with an empty cache. Finished measurements in `--out` are kept, so the tables can be made in parts.
"""

import argparse
import json
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.domains import draw, kept, lay_out, run, usual_labels
from benchmarks.frozen import frozen_scores
from benchmarks.measuring import show
from simclr.models import read_weights

SETS = {
    "linear": ["cifar10", "imagenette"],
    "few-labels": ["cifar10", "imagenette", "eurosat", "blood", "gtsrb", "chest_xray"],
    "semi": ["blood", "gtsrb", "eurosat", "chest_xray"],
}
_SEMI_DRAW = 1  # the draw of labels on which docs/measurements.md has `fit` in bf16


def probe(ckpt: Any, folder: Path, name: str, *settings: Any) -> dict[str, Any]:
    """Scores an encoder with a linear probe, which is saved in `folder` under this `name`."""

    def score() -> dict[str, Any]:
        words = "--ckpt", ckpt, "--out", folder / name, "baselines=false", *settings
        run(folder / "cache", "feature_eval.linear", *words)
        top1 = json.loads((folder / name / "results.json").read_text())["top1"]
        return {"top1": top1, "MB": (folder / name / "model.pt").stat().st_size / 1e6}

    return kept(folder / f"{name}.json", score)


def measure(
    folder: Path, minutes: float, pretraining: Sequence[Any], probing: Sequence[Any], name: str
) -> dict[str, Any]:
    """Pretrains in `folder`, and probes the encoder."""

    def pretrain() -> dict[str, Any]:
        words = *pretraining, "--out", folder / "run", f"max_minutes={minutes}"
        return {"minutes": run(folder / "cache", "simclr", *words)[0]}

    took = kept(folder / "pretraining.json", pretrain)
    return took | probe(folder / "run", folder, name, *probing)


def frozen_student(folder: Path, probing: Sequence[Any], name: str) -> float:
    """The top-1 of the public weights that a run started from, at that run's input size."""
    weights = read_weights(folder / "run")
    if not weights.start:
        return math.nan
    shape = ",".join(map(str, weights.preprocessing.input_shape))
    settings = *probing, f"dataset.input_shape={shape}", "dataset.center_crop=1"
    return float(probe(weights.start.name, folder, f"start-{name}", *settings)["top1"])


def without_labels(data: Path, out: Path, minutes: float, is_few: bool) -> dict[str, float]:
    few = [f"labels_per_class={usual_labels(data)}", "repeats=5"] if is_few else []
    source = "--data", data / "train", "dataset.test_size=0"
    probing = ["--data", data, *few], "few-labels" if is_few else "all-labels"
    fast, taught = (
        measure(out / name, minutes, ["--config", name, *source], *probing)
        for name in ("fast", "teacher")
    )
    return {
        "fast": fast["top1"],
        "teacher": taught["top1"],
        "gain": taught["top1"] - fast["top1"],
        "minutes in all": taught["minutes"],
        "its student, frozen": frozen_student(out / "teacher", *probing),
    }


def with_labels(data: Path, out: Path, minutes: float) -> dict[str, float]:
    drawn = draw(data, usual_labels(data), _SEMI_DRAW)
    _, labelled, _, pool = lay_out(drawn, out / "draw")
    semi = ["--config", "semi", "--data", labelled, f"dataset.unlabeled={pool}"]
    alone = measure(out / "semi", minutes, semi, [], "probe")
    taught = measure(out / "semi-teacher", minutes, [*semi, "--config", "teacher"], [], "probe")
    peers = kept(out / "frozen.json", partial(frozen_scores, drawn))
    ours = {"semi": alone["top1"], "gain over the best": alone["top1"] - max(peers.values())}
    return peers | ours | {"with a teacher": taught["top1"], "its MB": taught["MB"]}


TABLES: dict[str, Callable[[Path, Path, float], dict[str, float]]] = {
    "linear": partial(without_labels, is_few=False),
    "few-labels": partial(without_labels, is_few=True),
    "semi": with_labels,
}


def _cell(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--sets", nargs="+", help="the data sets, if not each table's own")
    parser.add_argument("--minutes", type=float, default=5)
    given = parser.parse_args()
    for table in given.tables:
        found = {
            name: TABLES[table](given.data / name, given.out / name, given.minutes)
            for name in given.sets or SETS[table]
        }
        columns = list(next(iter(found.values())))
        found["mean"] = {key: mean(row[key] for row in found.values()) for key in columns}
        rows = [[name, *(_cell(row[key]) for key in columns)] for name, row in found.items()]
        show([table, *columns], rows)


if __name__ == "__main__":
    main()
