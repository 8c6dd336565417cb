"""Chooses the images that a classifier's Novelty is made from."""

import numpy as np

from feature_eval.core.eval_data import EvalData
from feature_eval.core.features import FeatureStore
from feature_eval.core.novelty import MOST_ROWS, Novelty
from simclr.data.image_set import sample
from simclr.engine.distributed import World

ENOUGH_ROWS = 300  # with fewer labels, unlabelled images are worth embedding for it
_FEWEST_JUDGES = 20


def fit_novelty_detector(
    features: FeatureStore, data: EvalData, rows: np.ndarray, world: World
) -> Novelty | None:
    """The Novelty of a classifier for classes that has seen these rows. Every process calls it."""
    if not data.task.classes:
        return None
    # Images that the encoder learnt with their labels lie closer together than new ones will.
    if len(data.unseen(rows, rows[:0])) < min(len(rows), _FEWEST_JUDGES):
        rows = np.union1d(rows, data.test)
    judges = sample(data.unseen(rows, rows[:0]), MOST_ROWS)
    rows = np.union1d(judges, sample(np.setdiff1d(rows, judges), MOST_ROWS - len(judges)))
    features.prefetch(rows)
    can_judge = np.isin(rows, judges) | (len(judges) < 2)

    def on_rank_zero() -> Novelty:
        return Novelty.fit(
            data.examples(features, rows).load(), data.independent_units(rows), can_judge
        )

    return world.on_rank_zero(on_rank_zero)
