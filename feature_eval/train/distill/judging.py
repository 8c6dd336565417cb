"""Calibrates a trained student, and compares it with its teacher on the test split."""

from dataclasses import replace
from statistics import median

import numpy as np
from torch import Tensor

from feature_eval.core.classifier import Classifier
from feature_eval.core.decision import can_set_threshold, decide, with_decision_details
from feature_eval.core.eval_data import EvalData, Folds
from feature_eval.core.features import EncoderFeatures
from feature_eval.core.head import Head
from feature_eval.core.novelty import ENOUGH_NOVELTY_ROWS, fit_novelty_detector
from feature_eval.core.result import Result, evaluate, name_with_size
from feature_eval.core.settings import DecisionSettings
from feature_eval.train.distill.plan import Plan
from simclr.data import sample
from simclr.engine import World

_TIMINGS, _FAST_SECONDS = 7, 0.03  # a model that needs less for an image is timed several times


def finished_student(plan: Plan, world: World) -> tuple[Classifier, EncoderFeatures]:
    """Adds the calibration, the threshold and the novelty detector. Every process calls it."""
    student, data, folds = plan.student(), plan.data, plan.folds
    head, uncached = student.head, plan.training.settings.dataset.updated(cache=False)
    exact = replace(world, frozen_precision="fp32")
    features = EncoderFeatures(student.weights, plan.inputs.images, exact, uncached)
    held_out = folds.held_out if folds.pairs else data.train[:0]
    rows = np.union1d(
        held_out, sample(np.union1d(data.train, data.unlabeled), 2 * ENOUGH_NOVELTY_ROWS)
    )
    features.prefetch(np.union1d(rows, data.test))
    # Only images that the student was not trained on can set the novelty threshold.
    is_trained_on = ~np.isin(np.arange(len(data.targets)), np.union1d(held_out, data.test))
    seen = replace(data, encoder_saw_label=is_trained_on)
    novelty = fit_novelty_detector(features, seen, rows, world)

    def calibrated() -> Head:
        if not len(held_out):
            return head
        outputs = head.outputs(data.examples(features, held_out))
        calibration = data.task.calibration(outputs, data.targets[held_out])
        return _with_threshold(head.calibrated(calibration), data, folds, calibration(outputs))

    return Classifier(features.weights, world.on_rank_zero(calibrated), novelty), features


def _with_threshold(head: Head, data: EvalData, folds: Folds, outputs: Tensor) -> Head:
    """Lowers the threshold that the student learnt from its teacher, if the recall needs it."""
    decision = head.decision or {}
    if not decision.get("target_class"):
        return head
    settings = DecisionSettings(**{key: decision[key] for key in ("target_class", "target_recall")})
    if not can_set_threshold(settings, data, folds):
        doubt = "too few labels were held out to check the recall, so it only follows its teacher"
        return replace(head, decision=decision | {"doubt": doubt})
    return decide(head, settings, data, folds, outputs)


def compared(plan: Plan, features: EncoderFeatures, head: Head) -> tuple[Result, Result]:
    """The student's result, and its teacher's on the test rows that there was time for."""
    data, teacher_rows = plan.data, plan.teacher_test_rows
    ours = _result_of(features, head, data, data.test)
    ours = replace(ours, counts=ours.counts | {"n_train": len(plan.rows)})
    theirs = _result_of(plan.teacher_features, plan.teacher.head, data, teacher_rows)
    assert ours.outputs is not None and theirs.outputs is not None
    agrees = data.task.agree(ours.outputs[np.searchsorted(data.test, teacher_rows)], theirs.outputs)
    return ours.with_details(
        teacher=theirs.as_baseline().figures(),
        agreement=100 * float(agrees.float().mean()),
        speedup=ours.details["images_per_second"] / theirs.details["images_per_second"],
    ), theirs


def _result_of(features: EncoderFeatures, head: Head, data: EvalData, rows: np.ndarray) -> Result:
    """Scores a model, and adds its size in float32 and its speed without decoding."""
    weights, timings = features.weights, [features.seconds_per_image()]
    while len(timings) < _TIMINGS and timings[0] < _FAST_SECONDS:
        timings.append(features.seconds_per_image())
    scored = replace(data, test=rows).for_encoder(weights.history)
    result = evaluate(head.outputs(data.examples(features, rows)), scored)
    return with_decision_details(result, head).with_details(
        name=name_with_size(weights.origin, weights),
        megabytes=sum(4 * x.numel() for x in (*weights.backbone.values(), head.weight)) / 1e6,
        images_per_second=1 / median(timings),
    )
