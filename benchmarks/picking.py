"""Compares a probe on the labels that `pick` chooses with one on as many random labels.

Each file holds the features of labelled images, as `extract` writes them.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.measuring import show
from feature_eval.analysis.picking import pick_by_kmeans
from feature_eval.core.eval_data import EvalData
from feature_eval.core.feature_files import read_features
from feature_eval.core.settings import LinearSettings
from feature_eval.core.tasks.kinds import Classification
from feature_eval.probing.protocol import Probe, run_probe
from simclr.engine.distributed import World
from simclr.features import FixedFeatures

HELD_OUT = 1000  # test images
BUDGETS = ((0, 20), (0, 100), (30, 30), (100, 100))  # (initial random labels, labels to add)


def probe(features: torch.Tensor, targets: np.ndarray, test: np.ndarray, rows: np.ndarray) -> Probe:
    task = Classification(list(map(str, range(targets.max() + 1))))
    data = EvalData(task, targets, np.sort(rows), rows[:0], np.sort(test))
    store = FixedFeatures([(np.arange(len(features)), features)], (features.shape[1],))
    return run_probe(store, data, LinearSettings(weight_decays=[0.1]), World(torch.device("cpu")))


def trial(features: torch.Tensor, targets: np.ndarray, seed: int) -> list[tuple[float, float]]:
    """Returns the top-1 accuracy with random and with picked labels, for each budget."""
    test, pool = np.split(np.random.default_rng(seed).permutation(len(targets)), [HELD_OUT])
    fit, scores = partial(probe, features, targets, test), []
    for start, count in BUDGETS:
        head = fit(pool[:start]).head if start else None
        picked = pick_by_kmeans(features[pool], np.arange(len(pool)) < start, head, count, seed)
        choices = pool[: start + count], np.append(pool[:start], pool[picked])
        random, ours = (fit(rows).result.score for rows in choices)
        scores.append((random, ours))
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=8)
    given, rows = parser.parse_args(), []
    for path in given.files:
        features, targets, *_ = read_features(path, Classification)
        scores = np.array([trial(features, targets, seed) for seed in range(given.seeds)])
        random, gains = scores[..., 0], scores[..., 1] - scores[..., 0]
        errors = gains.std(axis=0, ddof=1) / given.seeds**0.5
        columns = zip(random.mean(axis=0), gains.mean(axis=0), errors, strict=True)
        cells = ("{:.1f}, {:+.1f} ± {:.1f}".format(*each) for each in columns)
        rows.append([path.parent.name, *cells])
    print(f"Top-1 of a random choice, and the gain ± its standard error, of {given.seeds} seeds\n")
    titles = (f"{start} + {count}" if start else f"first {count}" for start, count in BUDGETS)
    show(["features", *titles], rows)


if __name__ == "__main__":
    main()
