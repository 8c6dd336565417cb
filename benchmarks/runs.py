"""Runs our own command as a user would."""

import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

from benchmarks.measuring import timed
from simclr.models.loading import read_weights


def pretrain(data: Path, out: Path, *arguments: str, checkout: Path | None = None) -> float:
    """The seconds from the start of the process to its end. `checkout` has another version."""
    words = [sys.executable, "-m", "simclr", *arguments]
    words += ["--data", str(data.resolve()), "--out", str(out.resolve())]
    return timed(lambda: subprocess.run(words, check=True, stdout=sys.stderr, cwd=checkout))[0]


def views_per_second(run: Path) -> float:
    """After the first step, with the time for data, monitoring and checkpoints."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    logged = [line for line in lines if "images_per_second" in line]
    pairs = pairwise(logged)
    seconds = sum((now["step"] - then["step"]) / now["images_per_second"] for then, now in pairs)
    views: int = read_weights(run).settings["augment.views"]
    return float(views * (logged[-1]["step"] - logged[0]["step"]) / seconds)
