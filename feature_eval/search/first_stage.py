"""The first stage of a fit: evaluates the given encoders, on the labels that time allows."""

import time
from dataclasses import replace

import numpy as np

from feature_eval.core.decision import check_target
from feature_eval.core.eval_data import EvalData
from feature_eval.search.encoder import FitEncoder, cost_of
from feature_eval.search.frozen import SMALL_SCALE
from feature_eval.search.job import FitJob, encoder_key
from feature_eval.search.search import BASELINE_FRACTION, Search, folds_for
from simclr.models import is_resizable

# The largest fractions of the budget for embedding the labelled images, at full and at half size.
_LABELLED_FRACTION, _RESIZED_FRACTION = 0.55, 0.4
_MIN_LABELLED = 200


def begin_search(job: FitJob, data: EvalData) -> Search:
    """Starts a search with the given encoders and with those of an earlier round."""
    given = [
        FitEncoder(encoder_key(x.name), x.weights, job, name=x.name) for x in job.inputs.encoders
    ]
    keys = [each.key for each in given]
    for weights, fold_models in job.earlier.members() if job.earlier else ():
        if weights.origin not in keys:
            models = [FitEncoder(each.origin, each, job) for each in fold_models]
            given.append(FitEncoder(weights.origin, weights, job, models))
    if given:  # a label cannot be held out if an encoder and all its fold models saw it
        is_seen = [each.exposure(data).all(axis=0) for each in given]
        data = replace(data, encoder_saw_label=np.any(is_seen, axis=0))
    data, max_labels = _affordable(job, data, given)
    folds = folds_for(data, job.settings, max_labels and max_labels // 2)
    check_target(job.settings, data, folds)
    search = Search(job, data, folds)
    for encoder in given:
        began, encoder.max_labels = time.monotonic(), max_labels
        search.add(search.evaluate(encoder))
        job.journal.finish_stage(encoder.key, 0, time.monotonic() - began)
    return search


def _affordable(
    job: FitJob, data: EvalData, given: list[FitEncoder]
) -> tuple[EvalData, int | None]:
    """Samples the labels that there is time for. Also returns any limit for the given encoders.

    If the first encoder can be resized, it gets few labels, so that its faster copy can get more.
    """
    cost = job.journal.get_or_record("seconds an image", lambda: cost_of(given))

    def images_in(fraction: float) -> int:
        minimum = max(_MIN_LABELLED, 2 * data.task.width)
        return max(minimum, int(fraction * job.budget / max(cost, 1e-9)))

    count, max_labels, seed = images_in(_LABELLED_FRACTION), None, job.settings.seed
    if job.earlier or len(data.train) + len(data.valid) <= count:
        return data, None
    if job.settings.candidates == "auto" and is_resizable(given[0].weights):
        count = images_in(_RESIZED_FRACTION / SMALL_SCALE**2)
        max_labels = images_in(BASELINE_FRACTION)
    valid = data.at_most(data.valid, (max_labels or count // 2) // 2, seed)
    train = data.at_most(data.train, count - len(valid), seed)
    job.warn_if_sampled(len(train), len(data.train), "training")
    return replace(data, train=train, valid=valid), max_labels
