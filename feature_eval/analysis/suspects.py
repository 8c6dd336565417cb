"""Suspects: training labels that look wrong to heads that were fitted without them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from feature_eval.core.eval_data import EvalData
from feature_eval.core.features import FeatureStore
from feature_eval.core.settings import LinearSettings
from feature_eval.core.tasks.classification import Classification
from feature_eval.estimators.lda import Lda
from feature_eval.estimators.selection import select_and_fit
from simclr.data.image_set import CPU
from simclr.io.files import write_csv

SUSPECTS = "suspects.csv"
# Stronger than for a classifier, since wrong labels must not be learnt.
_SETTINGS = LinearSettings(weight_decays=[3, 0.3])


class Suspect(NamedTuple):
    """A labelled image, and the class that it looks like."""

    row: int
    label: str
    suggested: str
    confidence: float  # that it is the suggested class and not the labelled one


def find_suspects(features: FeatureStore, data: EvalData, seed: int) -> list[Suspect] | None:
    """The likeliest first. None unless each image has one class, and some can be held out."""
    folds = data.cross_validation(seed)
    if not (isinstance(data.task, Classification) and folds.pairs):
        return None
    fitted = select_and_fit(
        lambda x: Lda(x, data.task, _SETTINGS, None, CPU), features, data, folds
    )
    logits, rows, classes = fitted.held_out_outputs, folds.held_out, data.task.classes
    assert logits is not None
    (best, guesses), labels = logits.max(dim=1), data.targets[rows]
    leads = (best - logits[np.arange(len(rows)), labels]).double()
    return [
        Suspect(
            rows[at], classes[labels[at]], classes[guesses[at]], float(torch.sigmoid(leads[at]))
        )
        for at in leads.argsort(descending=True, stable=True).tolist()
        if leads[at] > 0
    ]


def write_suspects(folder: Path, suspects: list[Suspect] | None, names: list[str]) -> None:
    if suspects is not None:
        lines = ((names[x.row], x.label, x.suggested, round(x.confidence, 6)) for x in suspects)
        write_csv(folder / SUSPECTS, ["path", "label", "suggested", "confidence"], lines)
