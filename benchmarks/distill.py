"""Compares a student with its teacher, and with the same network fine-tuned on the labels alone.

It takes its teachers from the folder that `benchmarks.fit` wrote.
"""

import argparse
import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.domains import kept, run
from benchmarks.measuring import show
from simclr.config.schema import DEFAULT_STUDENT
from simclr.models.loading import read_weights

COLUMNS = ["teacher", "student", "labels alone", "agreement", "speed-up", "minutes", "int8 MB"]


def student(draw: Path, minutes: float) -> dict[str, Any]:
    out, length = draw / "student", f"max_minutes={minutes}"
    arguments = ("--ckpt", draw / "fit", "--out", out, "--resume", length)
    took, _ = run(draw / "cache", "feature_eval.distill", *arguments)
    found, file = json.loads((out / "results.json").read_text()), draw / "student.onnx"
    words = ["--ckpt", str(out), "--format", "onnx", "--int8", "--out", str(file)]
    subprocess.run([sys.executable, "-m", "simclr.export", *words], stdout=sys.stderr, check=False)
    return {
        "teacher": json.loads((draw / "figures.json").read_text())["fit"],
        "student": found["top1"],
        "agreement": found["agreement"],
        "speed-up": found["speedup"],
        "minutes": took,
        "int8 MB": file.stat().st_size / 1e6 if file.exists() else float("nan"),
    }


def labels_alone(draw: Path, minutes: float) -> dict[str, Any]:
    shape = ",".join(map(str, read_weights(draw / "student").preprocessing.input_shape))
    words = ("--ckpt", DEFAULT_STUDENT, "--data", draw / "labelled", "--out", draw / "alone")
    settings = f"max_minutes={minutes}", f"dataset.input_shape={shape}"
    run(draw / "cache", "feature_eval.finetune", *words, "--resume", *settings)
    return {"labels alone": json.loads((draw / "alone/results.json").read_text())["top1"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("draws", nargs="+", type=Path, help="such as runs/fits/*/ten-minutes-0")
    parser.add_argument("--minutes", type=float, default=10)
    given, rows = parser.parse_args(), []
    for draw in given.draws:
        found = kept(draw / "student.json", partial(student, draw, given.minutes))
        found |= kept(draw / "alone.json", partial(labels_alone, draw, given.minutes))
        rows.append([draw.parent.name, *(f"{found[key]:.1f}" for key in COLUMNS)])
    show(["data", *COLUMNS], rows)


if __name__ == "__main__":
    main()
