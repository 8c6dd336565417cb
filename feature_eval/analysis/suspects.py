"""Finds training labels that are probably wrong, by cross-validation."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.eval_data import EvalData
from feature_eval.core.settings import LinearSettings
from feature_eval.core.tasks.kinds import Classification
from feature_eval.estimators.selection import select_and_fit
from feature_eval.estimators.solvers import Lda
from simclr.data import CPU
from simclr.features import FeatureStore
from simclr.io.files import write_csv

SUSPECTS = "suspects.csv"
# The regularisation is stronger than a probe's, so that wrong labels are not memorised.
_SETTINGS = LinearSettings(weight_decays=[3, 0.3])
_SLIP_SHARES, _SCALES = torch.logspace(-4, -0.4, 19), torch.logspace(0, 0.6, 13)


class Suspect(NamedTuple):
    """A labelled image that cross-validation assigns to another class."""

    row: int
    label: str
    suggested: str
    confidence: float  # the probability of the suggested class, against the labelled one alone


def find_suspects(features: FeatureStore, data: EvalData, seed: int) -> list[Suspect] | None:
    """Returns the suspects, most confident first, or None without single classes and folds."""
    folds = data.cross_validation(seed)
    if not (isinstance(data.task, Classification) and folds.pairs):
        return None
    fitted = select_and_fit(
        lambda x: Lda(x, data.task, _SETTINGS, None, CPU), features, data, folds
    )
    logits, rows, classes = fitted.held_out_outputs, folds.held_out, data.task.classes
    assert logits is not None
    (best, predicted), labels = logits.max(dim=1), data.targets[rows]
    margins = (best - logits[np.arange(len(rows)), labels]).double()
    is_wrong = _chance_of_a_slip(logits, labels) > 0.5
    return [
        Suspect(rows[i], classes[labels[i]], classes[predicted[i]], float(margins[i].sigmoid()))
        for i in margins.argsort(descending=True, stable=True).tolist()
        if margins[i] > 0 and is_wrong[i]
    ]


def _chance_of_a_slip(logits: Tensor, labels: np.ndarray) -> Tensor:
    """For each image, the probability that its label is a slip, and not merely hard to predict.

    A share of the labels is taken to be random, and the rest to follow the scaled logits. Both the
    share and the scale are fitted, so a hard task gets a low scale, and no slips.
    """
    rows, shares = np.arange(len(labels)), _SLIP_SHARES[:, None, None]
    predicted = torch.stack([(scale * logits).softmax(dim=1)[rows, labels] for scale in _SCALES])
    slips = shares / logits.shape[1]
    either = slips + (1 - shares) * predicted  # [shares, scales, images]
    return (slips / either).flatten(0, 1)[either.log().sum(dim=2).argmax()]


def write_suspects(folder: Path, suspects: list[Suspect] | None, names: list[str]) -> None:
    if suspects is not None:
        lines = ((names[x.row], x.label, x.suggested, round(x.confidence, 6)) for x in suspects)
        write_csv(folder / SUSPECTS, ["path", "label", "suggested", "confidence"], lines)
