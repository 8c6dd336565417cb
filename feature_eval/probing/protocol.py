"""The protocol of a probe: embed, select hyperparameters, fit, and score the test split once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from feature_eval.core.decision import check_target, decide, noted_in
from feature_eval.core.eval_data import EvalData
from feature_eval.core.features import FeatureStore
from feature_eval.core.head import Head
from feature_eval.core.novelty import Novelty
from feature_eval.core.result import Result, evaluate, mean_of_draws
from feature_eval.core.settings import LinearSettings, ProbeSettings
from feature_eval.estimators.estimator import Curves, MakeEstimator
from feature_eval.estimators.knn import Neighbours
from feature_eval.estimators.selection import choose_estimator, select_and_fit
from feature_eval.probing.baselines import Baseline, baseline_result
from simclr.engine.distributed import World
from simclr.io.console import print_notes
from simclr.io.errors import UserError


class Probe(NamedTuple):
    """A model that was fitted on frozen features, and its result."""

    result: Result
    head: Head | None  # fitted on the first draw of the labels; kNN has none
    curves: Curves
    data: EvalData  # of the first draw
    novelty: Novelty | None = None


def run_probe(
    features: FeatureStore,
    data: EvalData,
    settings: ProbeSettings,
    world: World,
    baselines: Mapping[str, Baseline] | None = None,
    initial_head: Head | None = None,
) -> Probe:
    """Probes the features, and then each baseline in the same way. Every rank must call it."""
    if settings.has_budget:
        print_notes(notes := data.known_label_notes())
        data = data.with_notes(notes)
    draws = data.draws(settings, settings.repeats)
    if settings.spreads and not len(draws[0].unlabeled):
        raise UserError(
            "unlabeled=spread has no images to spread to, since every training image has a "
            "label. Give more as dataset.unlabeled, or drop the setting."
        )
    if isinstance(settings, LinearSettings) and settings.target_class:
        check_target(settings, draws[0], draws[0].folds(settings.seed))
    probe = _probe_draws(features, draws, settings, world, initial_head)

    def score(store: FeatureStore, subsampled: Sequence[EvalData]) -> Result:
        return _probe_draws(store, subsampled, settings, world).result

    results = {
        name: baseline_result(name, baseline, score, draws, settings, world)
        for name, baseline in (baselines or {}).items()
    }
    return probe._replace(result=probe.result.with_baselines(results))


def _probe_draws(
    features: FeatureStore,
    draws: Sequence[EvalData],
    settings: ProbeSettings,
    world: World,
    initial_head: Head | None = None,
) -> Probe:
    """Embeds the images on all ranks. Rank 0 then fits each draw of the labels, and averages."""
    first, train = draws[0], [data.train for data in draws]
    if settings.spreads:
        train.append(first.unlabeled)
    for rows in (np.unique(np.concatenate(train)), first.test, first.valid):
        features.prefetch(first.image_rows(rows))

    def on_rank_zero() -> Probe:
        estimator = choose_estimator(settings, features, first, world.device, initial_head)
        probes = [_fit_and_score(estimator, features, data, settings) for data in draws]
        head = probes[0].head
        if head and initial_head:
            head = replace(head, history=head.history | initial_head.history)
        return probes[0]._replace(result=mean_of_draws([x.result for x in probes]), head=head)

    return world.on_rank_zero(on_rank_zero)


def _fit_and_score(
    estimator: MakeEstimator, features: FeatureStore, data: EvalData, settings: ProbeSettings
) -> Probe:
    folds, head = data.folds(settings.seed), None
    fitted = select_and_fit(estimator, features, data, folds)
    test = data.examples(features, data.test)
    if isinstance(knn := fitted.model, Neighbours):
        task, ks = data.task, [params["k"] for params in fitted.grid]
        result = evaluate(knn.outputs(test), data)
        by_k = {str(k): task.metrics(knn.vote(test, k), test.targets)[task.main_metric] for k in ks}
        result = result.with_details(**{f"{task.main_metric}_by_k": by_k})
    else:
        assert isinstance(settings, LinearSettings)
        head = decide(fitted.head, settings, data, folds, fitted.held_out_outputs)
        result = noted_in(evaluate(head.outputs(test), data), head)
    result = result.with_details(selected=fitted.params, selected_on=fitted.selected_on)
    return Probe(result, head, fitted.curves, data)
