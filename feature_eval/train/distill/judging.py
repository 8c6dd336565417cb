"""Makes a trained student a calibrated Classifier, and scores it beside its teacher."""

from dataclasses import replace
from statistics import median

import numpy as np
from torch import Tensor

from feature_eval.core.classifier import Classifier
from feature_eval.core.decision import can_decide, decide, noted_in
from feature_eval.core.eval_data import EvalData, Folds
from feature_eval.core.features import EncoderFeatures
from feature_eval.core.head import Head
from feature_eval.core.novelty import ENOUGH_ROWS, fit_novelty_detector
from feature_eval.core.result import Result, evaluate, name_with_size
from feature_eval.core.settings import DecisionSettings
from simclr.data.image_set import sample
from simclr.engine.distributed import World

_TIMINGS, _WORTH_REPEATING = 7, 0.03  # and seconds an image


def finished_student(
    features: EncoderFeatures, head: Head, data: EvalData, folds: Folds, world: World
) -> Classifier:
    """Calibrated, with its threshold and its novelty. Every process calls it."""
    held_out = folds.held_out if folds.pairs else data.train[:0]
    rows = np.union1d(held_out, sample(np.union1d(data.train, data.unlabeled), 2 * ENOUGH_ROWS))
    features.prefetch(np.union1d(rows, data.test))
    # Only an image that it did not train on shows how far a new one will lie.
    is_trained_on = ~np.isin(np.arange(len(data.targets)), np.union1d(held_out, data.test))
    novelty = fit_novelty_detector(
        features, replace(data, encoder_saw_label=is_trained_on), rows, world
    )

    def calibrated() -> Head:
        if not len(held_out):
            return head
        outputs = head.outputs(data.examples(features, held_out))
        calibration = data.task.calibration(outputs, data.targets[held_out])
        return _with_threshold(head.calibrated(calibration), data, folds, calibration(outputs))

    return Classifier(features.weights, world.on_rank_zero(calibrated), novelty)


def _with_threshold(head: Head, data: EvalData, folds: Folds, outputs: Tensor) -> Head:
    """The student has learnt its teacher's leaning. It leans further if the recall needs it."""
    taught = head.decision or {}
    if not taught.get("target_class"):
        return head
    settings = DecisionSettings(**{key: taught[key] for key in ("target_class", "target_recall")})
    if not can_decide(settings, data, folds):
        doubt = "too few labels were held out to check the recall, so it only follows its teacher"
        return replace(head, decision=taught | {"doubt": doubt})
    return decide(head, settings, data, folds, outputs)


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
    result = evaluate(head.outputs(data.examples(features, rows)), scored)
    return noted_in(result, head).with_details(
        name=name_with_size(weights.origin, weights),
        megabytes=sum(4 * x.numel() for x in (*weights.backbone.values(), head.weight)) / 1e6,
        images_per_second=1 / median(timings),
    )
