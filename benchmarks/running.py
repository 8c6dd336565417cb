"""How soon a run takes its first step, and how much of its speed it keeps beside another job."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import harmonic_mean, median

from benchmarks.measuring import scratch, show

_SETTLING_SECONDS, _WATCHED_SECONDS, _STARTS = 2, 8, 3
OTHER_JOBS = {"alone": "", "beside a busy loop": "while True: pass"}


@contextmanager
def running(*words: str, folder: Path | None = None) -> Iterator[subprocess.Popen[bytes]]:
    process = subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL, cwd=folder)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def training(checkout: Path, out: Path) -> Iterator[float]:
    """Gives the seconds until the first step is logged, and trains on."""
    began = time.monotonic()
    words = ("--config", "fast", "max_minutes=3", "log_every_n_steps=1", "--out", str(out))
    with running("-m", "simclr", *words, folder=checkout) as process:
        while not (out / "metrics.jsonl").exists():
            if process.poll() is not None:
                raise SystemExit(f"the run of {checkout} ended before its first step")
            time.sleep(0.01)
        yield time.monotonic() - began


def speeds(out: Path) -> list[float]:
    lines = (out / "metrics.jsonl").read_text().split("\n")[:-1]
    return [json.loads(line)["images_per_second"] for line in lines]


def speed_beside(job: str, out: Path) -> float:
    with running("-c", job):
        time.sleep(_SETTLING_SECONDS)
        before = len(speeds(out))
        time.sleep(_WATCHED_SECONDS)
        return float(harmonic_mean(speeds(out)[before:]))


def row_for(checkout: Path) -> list[str]:
    starts = []
    with scratch() as folder:
        with training(checkout, out := folder / "first"):  # which also fills the cache
            rates = [speed_beside(job, out) for job in OTHER_JOBS.values()]
        for number in range(_STARTS):
            with training(checkout, folder / str(number)) as seconds:
                starts.append(seconds)
    return [f"{median(starts):.1f}", *(f"{rate:.0f}" for rate in rates)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, help="a checkout, which gets a row")
    rows = [["ours", *row_for(Path(__file__).parents[1])]]
    if release := parser.parse_args().release:
        rows.append(["the release", *row_for(release)])
    show(["", "seconds to the first step", *(f"images/s {name}" for name in OTHER_JOBS)], rows)


if __name__ == "__main__":
    main()
