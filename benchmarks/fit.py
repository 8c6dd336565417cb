"""`feature_eval.fit` with few labels, beside a probe on the frozen public encoder."""

import argparse
import json
import os
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from benchmarks.adapt import PUBLIC, SETS
from benchmarks.measuring import show, timed
from feature_eval import linear_probe


def one_draw(data: Path, out: Path, minutes: float, seed: int) -> dict[str, float]:
    """The fit starts with an empty cache. The peer gets the same labels."""
    few, record = SETS[data.name][1], out.with_suffix(".json")
    if record.exists():
        return dict(json.loads(record.read_text()))
    words = [sys.executable, "-m", "feature_eval.fit", "--data", str(data), "--out", str(out)]
    words += [f"max_minutes={minutes}", f"labels_per_class={few}", f"seed={seed}"]
    with TemporaryDirectory() as cache:
        environment = os.environ | {"XDG_CACHE_HOME": cache}
        seconds, _ = timed(
            lambda: subprocess.run(words, check=True, stdout=sys.stderr, env=environment)
        )
    with TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        peer = linear_probe(
            PUBLIC, data, out=scratch, labels_per_class=few, seed=seed, repeats=1, baselines=False
        )
    ours = json.loads((out / "results.json").read_text())
    found = {"frozen": peer["top1"], "fit": ours["top1"], "minutes": seconds / 60}
    found["calibration error"] = ours["calibration_error"]
    record.write_text(json.dumps(found))
    return found


def _mean_and_each(values: list[float]) -> str:
    return f"{mean(values):.1f} ({', '.join(f'{value:.1f}' for value in values)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, help=f"folders called {', '.join(SETS)}")
    parser.add_argument("--out", type=Path, required=True, help="finished draws in it are kept")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--draws", type=int, default=3)
    given = parser.parse_args()
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    rows = []
    for data in given.data:
        draws = [
            one_draw(data, given.out / f"{data.name}-{seed}", given.minutes, seed)
            for seed in range(given.draws)
        ]
        columns = ([draw[key] for draw in draws] for key in draws[0])
        rows.append([data.name, *map(_mean_and_each, columns)])
    show(["data", *draws[0]], rows)


if __name__ == "__main__":
    main()
