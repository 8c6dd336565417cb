"""Compares a fine-tune with its linear probe, on several fractions of the labels."""

import argparse
import sys
from contextlib import redirect_stdout
from functools import partial

from benchmarks.measuring import scratch, show, timed
from feature_eval import fine_tune


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ckpt", required=True, help="a run or a public encoder")
    parser.add_argument("--data", help="labelled images (default: the run's)")
    parser.add_argument("--shares", type=float, nargs="+", default=[1, 0.1, 0.01])
    parser.add_argument("--minutes", type=float, help="of each (default: the usual length)")
    given, rows = parser.parse_args(), []
    length = {"max_minutes": given.minutes} if given.minutes else {}
    with scratch() as folder, redirect_stdout(sys.stderr):
        for share in given.shares:
            settings = length | {"label_fraction": share}
            tune = partial(fine_tune, given.ckpt, given.data, out=folder / str(share), **settings)
            seconds, found = timed(tune)
            probe, step = found["probe"], found["selected"]["step"]
            scores = probe["top1"], found["top1"], found["calibration_error"]
            labels = f"{share:.0%} ({probe['n_train']:,})"
            rows.append([labels, *map("{:.1f}".format, scores), f"{step:,}", f"{seconds:.0f}"])
    show(["labels", "probe", "fine-tune", "its calibration error", "step kept", "seconds"], rows)


if __name__ == "__main__":
    main()
