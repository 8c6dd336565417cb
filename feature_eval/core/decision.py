"""Decision thresholds: shifts a head's bias to balance the classes or to reach a target recall.

The shift is part of the head, so `predict`, Python and ONNX all just take the likeliest class.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.eval_data import EvalData, Folds
from feature_eval.core.head import Head
from feature_eval.core.result import Result, evaluate
from feature_eval.core.settings import DecisionSettings
from feature_eval.core.tasks.metrics import tolerance_factor
from simclr.features import FeatureStore
from simclr.io.console import some
from simclr.io.errors import UserError

_RISK = 0.05  # the accepted probability that the true recall is below the target


def score_head(head: Head, features: FeatureStore, data: EvalData) -> Result:
    """Scores a head on the test split. The result includes any decision settings of the head."""
    result = evaluate(head.outputs(data.examples(features, data.test)), data)
    return result.with_details(decision=head.decision) if head.decision else result


def check_target(settings: DecisionSettings, data: EvalData, folds: Folds) -> None:
    """Raises a UserError if no threshold can be found. Call it before any slow step."""
    if not settings.target_class:
        return
    if settings.target_class not in data.task.classes:
        raise UserError(
            f"target_class is {settings.target_class}, and the classes are "
            f"{some(data.task.classes, 10)}. Name one of them."
        )
    if not can_set_threshold(settings, data, folds):
        raise UserError(f"{_too_few(settings, data, folds)}. Add labels, or drop target_class.")


def can_set_threshold(settings: DecisionSettings, data: EvalData, folds: Folds) -> bool:
    return _held_out_positives(settings, data, folds) >= 2


def decide(
    head: Head, settings: DecisionSettings, data: EvalData, folds: Folds, outputs: Tensor | None
) -> Head:
    """Shifts the head's bias. `outputs` are its calibrated logits on the held-out rows."""
    if not settings.shifts_decision:
        return head
    shift = torch.zeros(data.task.width)
    details = settings.model_dump(include={"class_weights", "target_class", "target_recall"})
    if settings.class_weights == "balanced":
        counts = torch.from_numpy(np.bincount(data.targets[data.train], minlength=len(shift)))
        shift -= (counts / counts.max()).log().nan_to_num(neginf=0)
    if not (settings.target_class and settings.target_recall):
        return replace(head, bias=head.bias + shift, decision=details)
    check_target(settings, data, folds)
    assert outputs is not None
    target = data.task.classes.index(settings.target_class)
    own = class_margins(outputs + shift, target)[data.targets[folds.held_out] == target]
    count = _held_out_positives(settings, data, folds)
    shift[target] += max(0.0, -_lower_limit(own, count, settings.target_recall))
    details["threshold"] = round(float(torch.sigmoid(-shift[target])), 6)
    if count < _needed(settings.target_recall):
        details["doubt"] = f"{_too_few(settings, data, folds)}, so the threshold is an estimate"
    return replace(head, bias=head.bias + shift, decision=details)


def class_margins(logits: Tensor, target: int) -> np.ndarray:
    """The target's logit minus the largest other logit. It is predicted where that is positive."""
    others = logits.index_fill(1, torch.tensor([target]), -math.inf).amax(dim=1)
    return (logits[:, target] - others).double().numpy()


def _lower_limit(margins: np.ndarray, count: int, recall: float) -> float:
    """A lower tolerance limit that `recall` of new margins exceed. `count` are independent."""
    from scipy.stats import binom

    # Repeated folds and groups give more margins than that, and each would count as evidence.
    margins = np.sort(margins)[(2 * np.arange(count) + 1) * len(margins) // (2 * count)]
    if count >= _needed(recall):
        # The number of margins that lie below the true limit is binomially distributed.
        return float(margins[int(binom.ppf(_RISK, count, 1 - recall)) - 1])
    factor = tolerance_factor(count, recall, 1 - _RISK)
    return float(min(margins.min(), margins.mean() - factor * margins.std(ddof=1)))


def _needed(recall: float) -> int:
    """The number of held-out images that a distribution-free tolerance limit needs."""
    return math.ceil(math.log(_RISK) / math.log(recall))


def _held_out_positives(settings: DecisionSettings, data: EvalData, folds: Folds) -> int:
    """The effective number of held-out images of the target class.

    A group counts as one image, and groups of unequal sizes count as fewer, by Kish's formula.
    """
    rows = np.unique(folds.held_out)
    rows = rows[data.targets[rows] == data.task.classes.index(str(settings.target_class))]
    sizes = np.unique(data.independent_units(rows), return_counts=True)[1] if len(rows) else rows
    return len(sizes) if len(sizes) < 2 else max(2, round(len(rows) ** 2 / int(sizes @ sizes)))


def _too_few(settings: DecisionSettings, data: EvalData, folds: Folds) -> str:
    assert settings.target_recall
    return (
        f"to promise a recall of {100 * settings.target_recall:g}%, at least "
        f"{_needed(settings.target_recall):,} labelled images of {settings.target_class} are "
        f"needed among the held-out ones, and it had {_held_out_positives(settings, data, folds):,}"
    )
