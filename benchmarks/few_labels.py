"""A probe, a fine-tune and training from scratch, with 1%, 10% and all of the labels."""

import argparse
import sys
from contextlib import redirect_stdout

from benchmarks.measuring import scratch, show
from feature_eval import fine_tune, linear_probe

STEPS = {0.01: 100, 0.1: 300, 1.0: 800}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ckpt", required=True, help="a run on labelled data")
    ckpt, rows = parser.parse_args().ckpt, []
    with scratch() as folder, redirect_stdout(sys.stderr):
        for share, steps in STEPS.items():
            out = folder / str(share)
            probe = linear_probe(ckpt, out=out, label_fraction=share, baselines=False, repeats=1)
            trained = (
                fine_tune(
                    ckpt,
                    out=out / str(new),
                    label_fraction=share,
                    max_steps=steps,
                    from_scratch=new,
                )
                for new in (False, True)
            )
            scores = (f"{each['top1']:.1f}" for each in (probe, *trained))
            rows.append([f"{share:.0%} ({probe['n_train']:,})", *scores, f"{steps:,}"])
    show(["labels", "linear probe", "fine-tune", "from scratch", "steps"], rows)


if __name__ == "__main__":
    main()
