"""A fine-tune beside the probe that it starts from, with all, 10% and 1% of the labels."""

import argparse
import sys
from contextlib import redirect_stdout
from functools import partial
from typing import Any

from benchmarks.measuring import scratch, show, timed
from feature_eval import fine_tune

BUDGETS: dict[float, dict[str, Any]] = {1.0: {"max_minutes": 5}, 0.1: {}, 0.01: {}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ckpt", required=True, help="a run on labelled data")
    ckpt, rows = parser.parse_args().ckpt, []
    with scratch() as folder, redirect_stdout(sys.stderr):
        for share, length in BUDGETS.items():
            tune = partial(fine_tune, ckpt, out=folder / str(share), label_fraction=share, **length)
            seconds, found = timed(tune)
            probe, step = found["probe"], found["selected"]["step"]
            scores = probe["top1"], found["top1"], found["calibration_error"]
            labels = f"{share:.0%} ({probe['n_train']:,})"
            rows.append([labels, *map("{:.1f}".format, scores), f"{step:,}", f"{seconds:.0f}"])
    show(["labels", "probe", "fine-tune", "its calibration error", "step kept", "seconds"], rows)


if __name__ == "__main__":
    main()
