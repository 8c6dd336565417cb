"""Makes a trained student a calibrated Classifier, and scores it beside its teacher."""

import json
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from torch import Tensor

from feature_eval._classifier import Classifier
from feature_eval._data import EvalData, Folds
from feature_eval._decision import Decision, can_decide, decide
from feature_eval._familiarity import ENOUGH_ROWS, summarise
from feature_eval._features import EncoderFeatures
from feature_eval._head import Head
from feature_eval._output import RESULTS
from feature_eval._result import Result, evaluate, name_with_size
from feature_eval._settings import DecisionSettings
from simclr._data.image_set import sample
from simclr._engine.distributed import World
from simclr._files import read_text

_TIMINGS, _WORTH_REPEATING = 7, 0.03  # and seconds an image


def finished_student(
    features: EncoderFeatures, head: Head, data: EvalData, folds: Folds, teacher: Path, world: World
) -> tuple[Classifier, Decision]:
    """Calibrated, with its threshold and its novelty. Every process calls it."""
    held_out = folds.held_out if folds.pairs else data.train[:0]
    rows = np.union1d(held_out, sample(np.union1d(data.train, data.unlabeled), 2 * ENOUGH_ROWS))
    features.prefetch(np.union1d(rows, data.test))
    # Only an image that it did not train on shows how far a new one will lie.
    is_trained_on = ~np.isin(np.arange(len(data.targets)), np.union1d(held_out, data.test))
    novelty = summarise(features, replace(data, encoder_saw_label=is_trained_on), rows, world)

    def calibrated() -> tuple[Head, Decision]:
        if not len(held_out):
            return head, Decision()
        outputs = head.outputs(data.examples(features, held_out))
        calibration = data.task.calibration(outputs, data.targets[held_out])
        decision = _decision(_teachers_decision(teacher), data, folds, calibration(outputs))
        return decision.applied_to(head.calibrated(calibration)), decision

    final, decision = world.lead(calibrated)
    return Classifier(features.weights, final, novelty), decision


def _teachers_decision(folder: Path) -> dict[str, Any]:
    file = folder / RESULTS
    return dict(json.loads(read_text(file)).get("decision", {})) if file.is_file() else {}


def _decision(taught: dict[str, Any], data: EvalData, folds: Folds, outputs: Tensor) -> Decision:
    """The student has learnt its teacher's leaning. It leans further if the recall needs it."""
    settings = DecisionSettings(
        target_class=taught.get("target_class"), target_recall=taught.get("target_recall")
    )
    if not settings.target_class:
        return Decision(details=taught or None)
    if not can_decide(settings, data, folds):
        doubt = "too few labels were held out to check the recall, so it only follows its teacher"
        return Decision(details=taught | {"doubt": doubt})
    found = decide(settings, data, folds, outputs)
    return found._replace(
        details=(found.details or {}) | {"class_weights": taught["class_weights"]}
    )


def compared(
    student: tuple[EncoderFeatures, Head],
    teacher: tuple[EncoderFeatures, Head],
    data: EvalData,
    teacher_rows: np.ndarray,
) -> tuple[Result, Result]:
    """The student's result, and its teacher's on the test rows that there was time for."""
    ours, theirs = _result_of(*student, data, data.test), _result_of(*teacher, data, teacher_rows)
    assert ours.outputs is not None and theirs.outputs is not None
    agrees = data.task.agree(ours.outputs[np.searchsorted(data.test, teacher_rows)], theirs.outputs)
    return ours.with_details(
        teacher=theirs.as_baseline().figures(),
        agreement=100 * float(agrees.float().mean()),
        speedup=ours.details["images_per_second"] / theirs.details["images_per_second"],
    ), theirs


def _result_of(features: EncoderFeatures, head: Head, data: EvalData, rows: np.ndarray) -> Result:
    """With the model's size in float32, and its speed without decoding."""
    weights, timings = features.weights, [features.seconds_an_image()]
    while len(timings) < _TIMINGS and timings[0] < _WORTH_REPEATING:
        timings.append(features.seconds_an_image())
    scored = replace(data, test=rows).for_encoder(weights.history)
    return evaluate(head.outputs(data.examples(features, rows)), scored).with_details(
        name=name_with_size(weights.origin, weights),
        megabytes=sum(4 * x.numel() for x in (*weights.backbone.values(), head.weight)) / 1e6,
        images_per_second=1 / median(timings),
    )
