"""The default run and its probe, and the share of that run that goes to monitoring."""

import argparse
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import simclr
from benchmarks.measuring import scratch, show, timed
from feature_eval import linear_probe
from simclr.engine.recorder import Recorder
from simclr.method import SimCLR
from simclr.training.monitor import Monitor

MONITORING = [
    (Monitor, "evaluate"),
    (Monitor, "write_projector"),
    (SimCLR, "measure"),
    (Recorder, "log"),
    (Monitor, "write_start"),
]


def row_for(data: Path | None, out: Path, **length: Any) -> list[str]:
    spent: list[float] = []

    def clocked(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            seconds, result = timed(partial(function, *arguments))
            spent.append(seconds)
            return result

        return call

    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))
        for owner, name in MONITORING:
            stack.enter_context(patch.object(owner, name, clocked(getattr(owner, name))))
        seconds, run = timed(lambda: simclr.pretrain(data=data, out=out, **length))
        probing, results = timed(lambda: linear_probe(run))
    scores = (f"{each['top1']:.2f}" for each in (results, *results["baselines"].values()))
    return [f"{seconds:.0f} s", f"{sum(spent) / seconds:.1%}", f"{probing:.0f} s", *scores]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", type=Path, help="labelled folders (default: bundled)")
    parser.add_argument("--minutes", type=float, help="in place of the default length")
    parser.add_argument("--out", type=Path, default=Path("runs/defaults"))
    given, rows = parser.parse_args(), []
    for data in given.data or [None]:
        name = data.name if data else "bundled"
        with scratch():
            rows.append([name, *row_for(data, given.out / name, max_minutes=given.minutes)])
    show(
        [
            "data",
            "pretraining",
            "of it monitoring",
            "probe",
            "top-1",
            "untrained",
            "pixels",
            "majority",
        ],
        rows,
    )


if __name__ == "__main__":
    main()
