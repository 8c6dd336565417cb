"""The protocol of a probe: embed, select hyperparameters, fit, and score the test split once."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feature_eval.core.decision import check_target, decide, score_head
from feature_eval.core.eval_data import EvalData, shared_groups
from feature_eval.core.head import Head
from feature_eval.core.novelty import Novelty
from feature_eval.core.result import Result, evaluate, mean_of_draws, name_with_size
from feature_eval.core.settings import LinearSettings, ProbeSettings
from feature_eval.core.tasks.metrics import PerSampleScores
from feature_eval.estimators.estimator import Curves, MakeEstimator
from feature_eval.estimators.neighbours import Neighbours
from feature_eval.estimators.selection import choose_estimator, select_and_fit
from feature_eval.probing.baselines import Baseline
from simclr.data import sample
from simclr.engine import World
from simclr.features import EncoderFeatures, FeatureStore, cache_key
from simclr.io.cache import CacheEntry
from simclr.io.console import print_notes
from simclr.io.errors import UserError
from simclr.io.files import write_json

# The most (training, test) images for a baseline. A public network on a CPU gets fewer.
_MAX_IMAGES = (50_000, 20_000)
_MAX_IMAGES_IF_SLOW = {"random": (1000, 500), "start": (2000, 600), "teacher": (2000, 600)}
_NOT_IN_CACHE_KEY = {"dataset", "device", "head", "input_sizes", "precision"}
_CACHED_FIELDS = ("metrics", "tables", "counts", "details")


class Probe(NamedTuple):
    """A model that was fitted on frozen features, and its result."""

    result: Result
    head: Head | None  # fitted on the first subset of the labels; kNN has none
    curves: Curves
    data: EvalData  # with that first subset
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
    # `label_fraction` and `labels_per_class` set a budget of labels. The probe is then repeated on
    # several random subsets of that size. Otherwise there is one subset, which has all labels.
    subsets = data.draws(settings, settings.repeats)
    if settings.has_budget:
        print_notes(notes := data.known_label_notes())
        subsets = [subset.with_notes(notes) for subset in subsets]
    # `unlabeled=spread` runs label propagation, which needs training images without labels.
    if settings.spreads and not len(subsets[0].unlabeled):
        raise UserError(
            "unlabeled=spread has no images to spread to, since every training image has a "
            "label. Give more as dataset.unlabeled, or drop the setting."
        )
    if isinstance(settings, LinearSettings) and settings.target_class:
        check_target(settings, subsets[0], subsets[0].folds(settings.seed))
    probe = _probe_subsets(features, subsets, settings, world, initial_head)
    results = {
        name: _baseline_result(name, baseline, subsets, settings, world)
        for name, baseline in (baselines or {}).items()
    }
    result = probe.result
    if isinstance(teacher := (baselines or {}).get("teacher"), EncoderFeatures):
        assert isinstance(features, EncoderFeatures)
        title = name_with_size(f"its teacher, {teacher.weights.origin}", teacher.weights)
        speeds = world.on_rank_zero(lambda: [x.images_per_second() for x in (features, teacher)])
        result = result.with_details(images_per_second=speeds[0])
        results["teacher"] = results["teacher"].with_details(
            name=title, images_per_second=speeds[1]
        )
    return probe._replace(result=result.with_baselines(results))


def _probe_subsets(
    features: FeatureStore,
    subsets: Sequence[EvalData],
    settings: ProbeSettings,
    world: World,
    initial_head: Head | None = None,
) -> Probe:
    """Embeds the images on all ranks. Rank 0 then fits each subset of the labels, and averages."""
    first, train = subsets[0], [data.train for data in subsets]
    if settings.spreads:  # label propagation also needs the features of the unlabelled images
        train.append(first.unlabeled)
    for rows in (np.unique(np.concatenate(train)), first.test, first.valid):
        features.prefetch(first.image_rows(rows))

    def on_rank_zero() -> Probe:
        estimator = choose_estimator(settings, features, first, world.device, initial_head)
        probes = [_fit_and_score(estimator, features, data, settings) for data in subsets]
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
    if isinstance(knn := fitted.model, Neighbours):
        test = data.examples(features, data.test)
        task, ks = data.task, [params["k"] for params in fitted.grid]
        result = evaluate(knn.outputs(test), data)
        by_k = {str(k): task.metrics(knn.vote(test, k), test.targets)[task.main_metric] for k in ks}
        result = result.with_details(**{f"{task.main_metric}_by_k": by_k})
    else:
        assert isinstance(settings, LinearSettings)
        head = decide(fitted.head, settings, data, folds, fitted.held_out_outputs)
        result = score_head(head, features, data)
    result = result.with_details(selected=fitted.params, selected_on=fitted.selected_on)
    return Probe(result, head, fitted.curves, data)


def _baseline_result(
    name: str, baseline: Baseline, subsets: list[EvalData], settings: ProbeSettings, world: World
) -> Result:
    """Scores a baseline on a sample of the data, unless it is cached. Every rank calls it."""
    weights = baseline.weights if isinstance(baseline, EncoderFeatures) else None
    is_public = weights and any(each.kind.has_public_base for each in weights.members())
    is_slow = is_public and world.device.type == "cpu"
    subsets = _subsampled(subsets, *(_MAX_IMAGES_IF_SLOW[name] if is_slow else _MAX_IMAGES))
    if not settings.dataset.may_cache or (weights and weights.is_custom):
        result = _probe_subsets(baseline, subsets, settings, world).result
    else:
        key = _cache_key(baseline, subsets, settings, world)
        with CacheEntry("baselines", f"{key}.json", settings.dataset.cache_gb) as entry:
            cached = world.on_rank_zero(lambda: _read(entry.path, subsets[0]))
            result = (
                cached or _probe_subsets(baseline, subsets, settings, world).result.as_baseline()
            )
            if not cached:
                content = {field: getattr(result, field) for field in _CACHED_FIELDS}
                content["per_sample"] = result.per_sample.values.tolist()
                world.on_rank_zero(lambda: write_json(entry.path, content))
    if name != "start" or not weights or not weights.kind.has_public_base:
        return result
    # A public encoder runs at its own input size, which may differ from that of the probe.
    title = name_with_size(f"the frozen {weights.origin}", weights)
    return result.with_details(name=title, input_shape=[*weights.preprocessing.input_shape])


def _subsampled(subsets: Sequence[EvalData], most_train: int, most_test: int) -> list[EvalData]:
    subsets = [data.with_labels_of(data.at_most(data.train, most_train)) for data in subsets]
    first, labelled = subsets[0], np.unique(np.concatenate([data.train for data in subsets]))
    valid, test = first.at_most(first.valid, most_test), first.at_most(first.test, most_test)
    pool = np.union1d(labelled, sample(np.setdiff1d(first.unlabeled, labelled), most_train))
    return [
        replace(data, valid=valid, test=test, unlabeled=np.setdiff1d(pool, data.train))
        for data in subsets
    ]


def _cache_key(
    baseline: Baseline, subsets: list[EvalData], settings: ProbeSettings, world: World
) -> str:
    data, images = subsets[0], baseline.images
    splits = [data.test, data.valid, *(each.train for each in subsets)]
    if settings.spreads:
        splits.append(data.unlabeled)
    image_rows = np.concatenate([data.image_rows(rows) for rows in splits])
    members = baseline.weights.members() if isinstance(baseline, EncoderFeatures) else ()
    return cache_key(
        [(each.digest(), each.preprocessing) for each in members],
        settings.model_dump(exclude=_NOT_IN_CACHE_KEY),
        (images.preprocessing, images.store.spec, world.frozen_precision),
        images.fingerprint(image_rows),
        images.store.facts["size"][image_rows],  # an array's digest does not cover its shape
        (data.task, data.test_counts() | {"n_test_pretrained": None}),
        *(data.targets[rows] for rows in splits),
        *(data.independent_units(rows) for rows in splits),
        *(data.unseen(rows, rows[:0]) for rows in splits),
    )


def _read(path: Path, data: EvalData) -> Result | None:
    with suppress(OSError, ValueError):  # a missing or damaged entry is computed again
        content = json.loads(path.read_text())
        values, groups = np.array(content.pop("per_sample")), shared_groups(data.groups, data.test)
        return Result(data.task, per_sample=PerSampleScores(data.test, values, groups), **content)
    return None
