"""The time and the peak memory of `unlabeled=spread`, on generated features."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch

from benchmarks.measuring import in_new_process, memory, scratch, show, timed
from feature_eval import linear_probe

CLASSES, WIDTH, LABELS = 10, 384, 100


def write_features(path: Path, count: int, labelled: int) -> None:
    centres = 0.2 * torch.randn(CLASSES, WIDTH, generator=torch.Generator().manual_seed(0))
    targets = torch.arange(count) % CLASSES
    features = centres[targets] + torch.randn(count, WIDTH)
    targets[labelled:] = -1
    torch.save({"features": features, "targets": targets}, path)


def spread(folder: Path) -> list[str]:
    files = {"train_features": folder / "train.pt", "test_features": folder / "test.pt"}
    with redirect_stdout(sys.stderr):
        seconds, _ = timed(lambda: linear_probe(out=folder / "out", unlabeled="spread", **files))
    return [f"{seconds:.0f}", f"{memory('VmHWM'):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=200_000)
    count = parser.parse_args().images
    with scratch() as folder:
        write_features(folder / "train.pt", count, LABELS)
        write_features(folder / "test.pt", 1000, 1000)
        show(["images", "seconds", "peak GB"], [[f"{count:,}", *in_new_process(spread, folder)]])


if __name__ == "__main__":
    main()
