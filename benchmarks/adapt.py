"""`--config adapt` beside the frozen encoder that it starts from, alone and joined."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import runs
from benchmarks.measuring import show
from feature_eval import linear_probe
from simclr._models.loading import read_weights

PUBLIC = "hf:facebook/dinov2-small"
DRAWS = 6
# By folder: the recipe of views to stack, and the few labels a class.
SETS = {"eurosat": ("satellite", 10), "pcam": ("pathology", 50), "flowers": (None, 10)}


def scores(ckpt: str, data: Path, few: int, **settings: Any) -> list[str]:
    """Top-1 with few labels and with all."""
    settings["baselines"] = False
    with TemporaryDirectory() as out, redirect_stdout(sys.stderr):
        whole = linear_probe(ckpt, data, out=Path(out, "all"), **settings)
        settings |= {"labels_per_class": few, "repeats": DRAWS}
        drawn = linear_probe(ckpt, data, out=Path(out, "few"), **settings)
    return [f"{drawn['top1']:.1f} ± {drawn['top1_std']:.1f}", f"{whole['top1']:.1f}"]


def rows_for(
    data: Path, out: Path, minutes: float, own_minutes: float, sizes: list[int]
) -> list[list[str]]:
    views, few = SETS[data.name]
    stacked = ("--config", views) if views else ()
    adapted, own = out / f"{data.name}-adapt", out / f"{data.name}-fast"
    runs.pretrain(
        data, adapted, "--config", "adapt", *stacked, "--resume", f"max_minutes={minutes}"
    )
    first = scores(str(adapted), data, few)  # which also caches the frozen features at its size
    found = {
        f"frozen, {side} px": scores(PUBLIC, data, few, dataset={"input_shape": (side, side, 3)})
        for side in sizes
    }
    found["adapted"] = first
    alike = {"input_shape": read_weights(adapted).preprocessing.input_shape}
    found["adapted + frozen"] = scores(f"{adapted}+{PUBLIC}", data, few, dataset=alike)
    if views and own_minutes:
        length = f"max_minutes={own_minutes}"
        runs.pretrain(data, own, "--config", "fast", *stacked, "--resume", length)
        found["`fast`"] = scores(str(own), data, few)
        found["adapted + `fast`"] = scores(f"{adapted}+{own}", data, few)
    return [[data.name, name, *cells] for name, cells in found.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, help=f"folders called {', '.join(SETS)}")
    parser.add_argument("--out", type=Path, required=True, help="for the runs; it may be resumed")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--fast-minutes", type=float, default=3, help="of our own, to join with")
    parser.add_argument("--sizes", type=int, nargs="+", default=[84, 112, 140], help="frozen")
    given = parser.parse_args()
    for data in given.data:
        rows = rows_for(data, given.out, given.minutes, given.fast_minutes, given.sizes)
        show(["data", "encoder", "few labels", "all labels"], rows)


if __name__ == "__main__":
    main()
