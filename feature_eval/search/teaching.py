"""The candidates `own` and `semi`: one SimCLR network, which the frozen encoders teach.

`own` learns from the images and from the teacher's features, so every label can validate it.
`semi` trains it further on all the labels, and on the ensemble's pseudo-labels.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from feature_eval.core.tasks.kinds import Classification
from feature_eval.search.ensemble import Ensemble
from feature_eval.search.search import Search
from feature_eval.search.trial import FitEncoder, Trial, cost_of
from feature_eval.train.pretraining import pretrain_for
from simclr.features import FixedFeatures, prefetch_for
from simclr.models import Weights
from simclr.training import TeacherTargets, likeness_of

_WANTED_TAUGHT, _MIN_TAUGHT = 1000, 400  # the unlabelled images that a teacher embeds
_TEACHER_WEIGHT = 1.5  # for a flawless teacher. It falls with the square of the teacher's score


def teach(search: Search, seconds: float, folder: Path) -> list[Trial]:
    """Makes `own`. Its time is allotted again once the teacher has had its part."""
    recipe, known = list[Any](["fast"]), dict[str, Any]()
    if teacher := _consulted_teacher(search):
        score = max(0.1, teacher.score / search.data.task.best_score)
        recipe = [{"loss.teacher_weight": _TEACHER_WEIGHT * score**2}]
        known, seconds = _targets_of(search, teacher), min(seconds, search.budget.allot("own"))
    if not search.wants_semi:
        seconds *= 2  # it takes the time of `semi` too
    own = pretrained(search, recipe, seconds, folder, **known)
    search.add(search.evaluate(own))
    search.propagate_in("spread", [own])
    return [trial for trial in search.trials if trial.encoder is own]


def add_labels(search: Search, seconds: float, folder: Path) -> list[Trial]:
    """Makes `semi`, with the heads that `own` has in the ensembles."""
    if not (alone := search.alone("own")):
        return []
    (own,), known = alone.encoders, dict[str, Any]()
    if teacher := _consulted_teacher(search):
        at_hand = [x for x in search.ensembles if {*x.encoders} <= {own, *teacher.encoders}]
        # More voters make steadier pseudo-labels, unless the labels show that one does harm.
        voters = max((x for x in at_hand if x.ties_with(at_hand[0])), key=lambda x: len(x.encoders))
        known = _targets_of(search, teacher, voters)
    recipe = ["semi", {"fine_tune_from": str(folder.with_name("own")), "start_share": 0}]
    embedded = search.labels + max(len(trial.data.unlabeled) for trial in alone.weights)
    semi = pretrained(search, recipe, seconds - embedded * own.cost, folder, **known)
    semi.fold_models = [own]
    return [trial.continued_as(semi) for trial in alone.weights]


def _outputs(search: Search, ensemble: Ensemble, rows: np.ndarray) -> Tensor:
    features = FixedFeatures.joining([each.features for each in ensemble.encoders], np.sort(rows))
    return ensemble.head_with(rows[:0]).outputs(search.data.examples(features, rows)).float()


def pretrained(
    search: Search, recipe: list[Any], seconds: float, folder: Path, **known: Any
) -> FitEncoder:
    """Runs SimCLR. Only a recipe with `loss.label_weight` trains on the labels."""
    job, data = search.job, search.data
    if isinstance(data.task, Classification):
        known["labelled"] = data.train
    if job.settings.views == "photos":
        recipe = [*recipe, {"augment": {"vertical_flip_probability": 0, "quarter_turns": False}}]
    arguments = job.inputs, job.settings, recipe, job.views(data), seconds, folder, job.world
    return FitEncoder(folder.name, pretrain_for(*arguments, **known), job)


def _consulted_teacher(search: Search) -> Ensemble | None:
    """The best frozen ensemble that has time for enough images. The first call embeds them."""
    journal, seconds = search.job.journal, search.budget.allot("teacher")
    frozen = {each for each in search.encoders if not (each.fold_models or each.key == "own")}
    if not frozen:
        return None
    affordable = seconds / np.clip(len(search.unlabeled), 1, _WANTED_TAUGHT)
    ensembles = (each for each in search.ensembles if {*each.encoders} <= frozen)
    best = min(ensembles, key=lambda each: max(affordable, cost_of(each.encoders)))
    keys = journal.get_or_record("teacher", lambda: [each.key for each in best.encoders])
    encoders = [each for each in search.encoders if each.key in keys]
    stores = [each.features for each in encoders]
    embed = partial(prefetch_for, seconds, stores, search.unlabeled, _MIN_TAUGHT)
    search.propagate(encoders, journal.get_or_record("taught", embed))
    return next(each for each in search.ensembles if {*each.encoders} == {*encoders})


def _targets_of(
    search: Search, teacher: Ensemble, classifier: Ensemble | None = None
) -> dict[str, Any]:
    """The teacher's weights and features, and the classifier's predictions, as `Host` has them."""
    labelled = search.trials[0].data.train  # every frozen encoder has embedded these
    taught = search.unlabeled[: search.job.journal.get("taught")]
    rows = np.concatenate([labelled, taught])
    in_order = np.sort(rows)
    best_trials = {trial.encoder: trial for trial in reversed(teacher.weights)}
    parts = [trial.features_of(in_order) for trial in best_trials.values()]
    targets = TeacherTargets.of(rows, *FixedFeatures.joining(parts, in_order).locate(rows))
    usual, _ = search.trials[0].features_of(labelled).locate(labelled)  # of the starting encoder
    targets = replace(targets, likeness=likeness_of(usual))
    if classifier:
        targets = replace(targets, logits=_outputs(search, classifier, rows).log_softmax(dim=1))
    weights = {each.weights.origin: each.weights for each in teacher.encoders}
    return {"teacher": Weights.joined([*weights.values()]), "targets": targets}
