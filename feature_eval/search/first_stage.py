"""The first stage of a fit: judges the encoders that it has, on the labels that it has time for."""

import time
from dataclasses import replace

import numpy as np

from feature_eval.core.decision import check_target
from feature_eval.core.eval_data import EvalData
from feature_eval.search.encoder import FitEncoder, cost_of
from feature_eval.search.frozen import SMALL_SHARE
from feature_eval.search.job import FitJob
from feature_eval.search.search import START_SHARE, Search, folds_for
from simclr.models.adaptation import is_resizable

_LABELLED_SHARE, _RESIZED_SHARE = 0.55, 0.4  # the most of the budget for embedding the labels
_FEWEST_LABELLED = 200


def begin_search(job: FitJob, data: EvalData) -> Search:
    """A search in which the given encoders, and those of an earlier round, are judged."""
    given = [FitEncoder(each.name, each.weights, job) for each in job.inputs.encoders]
    keys = [each.key for each in given]
    for weights, stand_ins in job.earlier.members() if job.earlier else ():
        if weights.origin not in keys:
            judges = [FitEncoder(each.origin, each, job) for each in stand_ins]
            given.append(FitEncoder(weights.origin, weights, job, judges))
    cannot_judge = [each.exposure(data).all(axis=0) for each in given]
    if given:
        data = replace(data, encoder_saw_label=np.any(cannot_judge, axis=0))
    data, most_labels = _affordable(job, data, given)
    folds = folds_for(data, job.settings, most_labels and most_labels // 2)
    check_target(job.settings, data, folds)
    search = Search(job, data, folds)
    for encoder in given:
        began, encoder.most_labels = time.monotonic(), most_labels
        search.add(search.judge(encoder))
        job.journal.finish_stage(encoder.key, 0, time.monotonic() - began)
    return search


def _affordable(
    job: FitJob, data: EvalData, given: list[FitEncoder]
) -> tuple[EvalData, int | None]:
    """The labels that there is time for, and how many the given encoders get if not all.

    Where the first can be resized, it gets few, and leaves the time to a smaller one with more.
    """
    cost = job.journal.get_or_record("seconds an image", lambda: cost_of(given))

    def images_in(share: float) -> int:
        fewest = max(_FEWEST_LABELLED, 2 * data.task.width)
        return max(fewest, int(share * job.budget / max(cost, 1e-9)))

    count, most_labels, seed = images_in(_LABELLED_SHARE), None, job.settings.seed
    if job.earlier or len(data.train) + len(data.valid) <= count:
        return data, None
    if job.settings.candidates == "auto" and is_resizable(given[0].weights):
        count, most_labels = images_in(_RESIZED_SHARE / SMALL_SHARE**2), images_in(START_SHARE)
    valid = data.at_most(data.valid, (most_labels or count // 2) // 2, seed)
    train = data.at_most(data.train, count - len(valid), seed)
    if len(train) < len(data.train):
        job.warn(
            f"the time allows {len(train):,} of the {len(data.train):,} labelled training images. "
            "Raise max_minutes to use more."
        )
    return replace(data, train=train, valid=valid), most_labels
