"""What two shortcuts on a CPU are worth: Winograd's convolutions, and replay of frozen blocks."""

import argparse
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from sklearn.linear_model import RidgeClassifier
from sklearn.preprocessing import normalize, scale

import simclr
from benchmarks.adapt import VIEWS
from benchmarks.measuring import scratch, show
from benchmarks.runs import views_per_second
from simclr.engine import step

_SCORED_IMAGES, _LABELS_PER_CLASS, _DRAWS = 1200, 5, 10


def pretrain(recipes: list[str], **options: Any) -> Path:
    with redirect_stdout(sys.stderr):
        return simclr.pretrain(recipes, monitor={"enabled": False}, device="cpu", **options)


def winograd_row(recipes: list[str], data: Path | None, out: Path) -> list[str]:
    """Views a second in fp32, with our convolutions and with torch's own."""
    speeds = []
    for name, kernels in {"ours": step.CpuKernels, "torch": nullcontext}.items():
        with patch.object(step, "CpuKernels", kernels):
            length = {"max_steps": 40, "log_every_n_steps": 5}
            run = pretrain(recipes, data=data, out=out / name, precision="fp32", **length)
        speeds.append(views_per_second(run))
    title = f"{' '.join(recipes) or 'default'}, {data.name if data else 'bundled'}"
    return [title, *(f"{speed:,.0f}" for speed in speeds), f"{speeds[0] / speeds[1]:.2f}"]


def few_label_top1(run: Path, data: Path) -> float:
    """A ridge classifier's accuracy on training images, as the mean over draws of its labels."""
    every = sorted(data.glob("train/*/*"))
    files = [every[at] for at in np.random.default_rng(0).permutation(len(every))[:_SCORED_IMAGES]]
    labels = np.array([file.parent.name for file in files])
    features, scores = normalize(scale(simclr.load_encoder(run).embed(files).double())), []
    for seed in range(_DRAWS):
        order = np.random.default_rng(seed).permutation(len(files))
        train = np.concatenate([order[labels[order] == x][:_LABELS_PER_CLASS] for x in set(labels)])
        rest = np.setdiff1d(order, train)
        head = RidgeClassifier().fit(features[train], labels[train])
        scores.append(head.score(features[rest], labels[rest]))
    return 100 * float(np.mean(scores))


def replay_row(data: Path, out: Path) -> list[str]:
    """The steps and the accuracy of one minute of `adapt`, with replay and without."""
    recipes = ["adapt", VIEWS[data.name]] if data.name in VIEWS else ["adapt"]
    runs = [
        pretrain(recipes, data=data, out=out / str(passes), max_minutes=1, replay_passes=passes)
        for passes in (4, 1)
    ]
    steps = [str(torch.load(run / "encoder.pt")["step"]) for run in runs]
    return [data.name, *steps, *(f"{few_label_top1(run, data):.1f}" for run in runs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", type=Path, required=True, help="folders with train/")
    folders = parser.parse_args().data
    with scratch() as out:
        rows = [winograd_row([], None, out / "0"), winograd_row(["fast"], folders[0], out / "1")]
        show(["recipe and data", "views/s", "with torch's convolutions", "ratio"], rows)
        rows = [replay_row(data, out / data.name) for data in folders]
        show(["data", "steps", "without replay", "top-1", "without replay"], rows)


if __name__ == "__main__":
    main()
