"""Each pooling's AUROC on bags of 50 patches, of which 1 to 10 are tumour in a positive bag.

    python -m benchmarks.bags TRAIN_FEATURES [TEST_FEATURES]

The files hold the features of PCam patches, where the second class is tumour. Without a test
file, the test bags are made of held-out training patches, which is the way to tune.
"""

import argparse
import io
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from statistics import mean, stdev

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from benchmarks.measuring import scratch, show
from feature_eval import linear_probe
from feature_eval.core.feature_files import FeatureFile, read_features
from feature_eval.core.head import read_head
from feature_eval.core.tasks.kinds import Classification

SIZE, MOST_TUMOUR, TEST_BAGS, HELD_OUT = 50, 10, 400, 0.3
POOLINGS = ("mean", "attention", "auto")


def write_bags(path: Path, patches: FeatureFile, count: int, random: np.random.Generator) -> Path:
    """Every other bag is positive. A patch may be in several bags."""
    normal, tumour = (np.flatnonzero(patches.targets == label) for label in (0, 1))
    labels, rows = np.arange(count) % 2, []
    for few in labels * random.integers(1, MOST_TUMOUR + 1, count):
        rows += [random.choice(tumour, few, False), random.choice(normal, SIZE - few, False)]
    content = {
        "features": patches.features[np.concatenate(rows)],
        "targets": torch.from_numpy(labels.repeat(SIZE)),
        "groups": [f"{path.stem} {bag}" for bag in range(count) for _ in range(SIZE)],
    }
    torch.save(content, path)
    return path


def divided(patches: FeatureFile, random: np.random.Generator) -> list[FeatureFile]:
    is_held = random.random(len(patches.targets)) < HELD_OUT
    return [
        patches._replace(features=patches.features[rows.tolist()], targets=patches.targets[rows])
        for rows in map(np.flatnonzero, (~is_held, is_held))
    ]


def trial(files: list[FeatureFile], count: int, seed: int) -> dict[str, list[float]]:
    """By pooling: AUROC over bags, calibration error, AUROC over patches, and attention's use."""
    random, found = np.random.default_rng(seed), {}
    train, test = files if len(files) == 2 else divided(files[0], random)
    with scratch() as folder, redirect_stdout(io.StringIO()):
        train_bags = write_bags(folder / "train.pt", train, count, random)
        test_bags = write_bags(folder / "test.pt", test, TEST_BAGS, random)
        for pooling in POOLINGS:
            results = linear_probe(
                train_features=train_bags,
                test_features=test_bags,
                out=folder / pooling,
                level="group",
                pooling=pooling,
                seed=seed,
                device="cpu",
            )
            logits = read_head(results["out"])(test.features)
            found[pooling] = [
                results["auroc"],
                results["calibration_error"],
                roc_auc_score(test.targets, logits[:, 1] - logits[:, 0]),
                results["selected"]["pooling"] == "attention",
            ]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", metavar="FEATURES")
    parser.add_argument("--bags", type=int, nargs="+", default=[40, 200], help="to train on")
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()
    files, rows = [read_features(path, Classification) for path in given.files], []
    for count in given.bags:
        trials = defaultdict(list)
        for seed in range(given.seeds):
            for pooling, figures in trial(files, count, seed).items():
                trials[pooling].append(figures)
        for pooling, each in trials.items():
            *scores, attended = zip(*each, strict=True)
            cells = (f"{mean(values):.3f} ± {stdev(values):.3f}" for values in scores)
            rows.append([str(count), pooling, *cells, f"{sum(attended)} of {len(attended)}"])
    show(["bags", "pooling", "AUROC", "calibration error", "patch AUROC", "attention"], rows)


if __name__ == "__main__":
    main()
