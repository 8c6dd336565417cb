"""The last stage of a fit: scores the ensemble once, and makes the classifier that is saved."""

from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from feature_eval.analysis.suspects import Suspect, find_suspects
from feature_eval.core.classifier import Classifier
from feature_eval.core.decision import decide, noted_in
from feature_eval.core.eval_data import EvalData, Folds
from feature_eval.core.head import Head
from feature_eval.core.novelty import ENOUGH_ROWS, fit_novelty_detector
from feature_eval.core.result import Result, evaluate, name_with_size
from feature_eval.search.encoder import FitEncoder, cost_of, embed_for, joined_features
from feature_eval.search.ensemble import Ensemble
from feature_eval.search.search import NOVELTY_SHARE, START_SHARE, Search
from feature_eval.search.trial import Trial
from simclr.models.weights import Weights

_FEWEST_SCORED = 100


class Outcome(NamedTuple):
    """All that a fit saves."""

    classifier: Classifier
    result: Result
    data: EvalData  # with the test images that were scored
    suspects: list[Suspect] | None


def finish(search: Search, test: np.ndarray) -> Outcome:
    """`test` is the test split, whose labels no earlier stage has had."""
    job, ensemble = search.job, search.ensemble
    assert ensemble
    encoders, plain = ensemble.encoders, _best_frozen(search)
    suspects = find_suspects(plain.features_of(plain.data.train), plain.data, job.settings.seed)
    details = _details(search, ensemble) | {"half_labels": _with_half_the_labels(search, plain)}
    familiar = _familiar_rows(search, encoders)

    history = reduce(or_, (each.weights.history for each in encoders))
    order = job.inputs.images.shuffled(test)
    data = replace(search.data, test=_embed_test(search, encoders, order)).for_encoder(history)
    features = joined_features(encoders, np.union1d(familiar, data.test))
    head = _final_head(search, ensemble, test[:0])
    result = noted_in(evaluate(head.outputs(data.examples(features, data.test)), data), head)
    if search.start:
        result = result.with_baselines({"start": _start(search, order[: len(data.test)])})

    search.free_networks()
    weights = job.inputs.source.recorded_in(Weights.joined([each.saved for each in encoders]))
    made = np.intersect1d(data.test, job.inputs.images.splits.made_test)
    novelty = fit_novelty_detector(features, data, np.union1d(familiar, made), job.world)
    classifier = Classifier(weights, head, novelty)
    if len(made):
        classifier = Classifier(weights, _final_head(search, ensemble, made), novelty, head)
    shape = [*weights.preprocessing.input_shape]
    result = result.with_details(**details, input_shape=shape, n_refitted=len(made))
    return Outcome(classifier, result, data, suspects)


def _final_head(search: Search, ensemble: Ensemble, more: np.ndarray) -> Head:
    head = ensemble.head_with(more, search.job)
    return decide(head, search.job.settings, search.data, search.folds, ensemble.outputs)


def _best_frozen(search: Search) -> Trial:
    """The best trial with the most labels, among those whose encoder no label has trained."""
    return min(
        (trial for trial in search.trials if not trial.is_spread),
        key=lambda x: (len(x.encoder.weights.history.fitted_on) > 0, -len(x.data.train), x.loss),
    )


def _with_half_the_labels(search: Search, trial: Trial) -> dict[str, float]:
    """A trial's score on the held-out labels, beside its score if it is fitted on half as many."""
    data = trial.data
    fitting = (np.intersect1d(rows, data.train) for rows, _ in search.folds.pairs)
    halves = [data.at_most(rows, max(2, len(rows) // 2), seed) for seed, rows in enumerate(fitting)]
    pairs = [(half, held) for half, (_, held) in zip(halves, search.folds.pairs, strict=True)]
    half = Trial.of(trial.encoder, trial.readout, data, Folds(pairs, ""), search.job)
    return {"all": trial.score, "half": half.score}


def _familiar_rows(search: Search, encoders: list[FitEncoder]) -> np.ndarray:
    """The labelled rows that all the encoders have embedded, and some unlabelled ones."""
    job, trials = search.job, [x for x in search.trials if x.encoder in encoders]
    labelled = np.union1d(reduce(np.intersect1d, (x.data.train for x in trials)), search.data.valid)
    rows = job.inputs.images.shuffled(search.data.unlabeled)
    is_tuned = any(each.stand_ins for each in encoders)  # whose labels set no threshold
    wanted = rows[: max(0, ENOUGH_ROWS - len(labelled) * (not is_tuned))]
    seconds = min(NOVELTY_SHARE * job.budget, job.seconds_left / 4)
    count = job.count("familiar", lambda: embed_for(seconds, encoders, wanted, 0))
    return np.union1d(labelled, rows[:count])


def _embed_test(search: Search, encoders: list[FitEncoder], order: np.ndarray) -> np.ndarray:
    """The test images that there is time to score."""
    job, start, cost = search.job, search.start, cost_of(encoders)
    seconds = job.seconds_left - search.seconds_to_save()
    if start and start not in encoders:  # its sample is no larger than ours
        seconds -= min(START_SHARE * job.budget, seconds * start.cost / (start.cost + cost))
    count = _count(search, "scored", seconds, encoders, order)
    if count < len(order):
        job.warn(
            f"the time allows {count:,} of the {len(order):,} labelled test images. Raise "
            "max_minutes to use more."
        )
    return np.sort(order[:count])


def _count(
    search: Search, name: str, seconds: float, encoders: list[FitEncoder], rows: np.ndarray
) -> int:
    job = search.job
    added = max(0, len(rows) - job.earlier.tested) if job.earlier else 0
    return job.count(name, lambda: embed_for(seconds, encoders, rows, _FEWEST_SCORED), added)


def _start(search: Search, order: np.ndarray) -> Result:
    """The first given encoder, as its makers intend it, on as many of these as time allows."""
    job, trial = search.job, search.trials[0]
    seconds = job.seconds_left - search.seconds_to_save()
    count = _count(search, "scored for the start", seconds, [trial.encoder], order)
    if search.ensemble and trial.encoder in search.ensemble.encoders:
        count = len(order)
    data = replace(trial.data, test=np.sort(order[:count])).for_encoder(
        trial.encoder.weights.history
    )
    head = decide(trial.fitted.head, job.settings, data, search.folds, trial.outputs)
    result = evaluate(head.outputs(data.examples(trial.features_of(data.test), data.test)), data)
    name = name_with_size(f"the frozen {trial.encoder.name}", trial.encoder.weights)
    return result.with_details(
        name=name, input_shape=[*trial.encoder.weights.preprocessing.input_shape]
    )


def _details(search: Search, ensemble: Ensemble) -> dict[str, Any]:
    """The choice, as results.json has it. A candidate's seconds count its encoder in full."""
    weights = ensemble.weights
    trials = sorted(search.trials, key=lambda trial: (-weights.get(trial, 0), trial.loss))
    candidates = [
        {
            "name": trial.name,
            "validation": trial.score,
            "loss": trial.loss,
            "weight": weights.get(trial, 0.0),
            "seconds": round(search.job.journal.seconds_of(trial.encoder.key), 1),
        }
        for trial in trials
    ]
    return {
        "selected": {"name": trials[0].name, **trials[0].fitted.params},
        "selected_on": search.folds.description,
        "candidates": candidates,
        "ckpt": " + ".join(each.name for each in ensemble.encoders),
    }
