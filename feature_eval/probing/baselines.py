"""Baselines: what a probe is held against, and the cache of their results."""

import copy
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from feature_eval.core.eval_data import EvalData, shared_groups
from feature_eval.core.feature_cache import cache_key
from feature_eval.core.features import EncoderFeatures, PixelFeatures
from feature_eval.core.result import Result, name_with_size
from feature_eval.core.settings import ProbeSettings
from feature_eval.core.tasks.intervals import PerSampleScores
from simclr.config.dataset import DatasetSettings
from simclr.data.cache import CacheEntry
from simclr.data.image_set import ImageSet, sample
from simclr.engine.distributed import World
from simclr.io.console import notice
from simclr.io.errors import UserError
from simclr.io.files import write_json
from simclr.models.backbones import build_backbone
from simclr.models.loading import read_weights
from simclr.models.state_dict import differences, state_of
from simclr.models.weights import Weights
from simclr.randomness import seeded

Baseline = EncoderFeatures | PixelFeatures
# To train and to test on. A public encoder's start and twin are costly on a CPU.
_MOST_IMAGES, _MOST_IMAGES_IF_COSTLY = (
    (50_000, 20_000),
    {"random": (1000, 500), "start": (2000, 600)},
)
_NOT_IN_CACHE_KEY = {"dataset", "device", "head", "input_sizes", "precision"}  # for a cached result
_CACHED_FIELDS = ("metrics", "tables", "counts", "details")


def baseline_features(
    weights: Weights,
    images: ImageSet,
    world: World,
    settings: DatasetSettings,
    is_start_enough: bool = False,
) -> dict[str, Baseline]:
    """The weights that the encoder started from, the same network untrained, and raw pixels."""
    start = starting_weights(weights)
    encoders = {"start": start} if start else {}
    if not (start and is_start_enough):
        encoders["random"] = untrained(weights)
    found = {name: EncoderFeatures(x, images, world, settings) for name, x in encoders.items()}
    return {**found, "pixels": PixelFeatures(images, world)}


def subsampled_draws(
    name: str, baseline: Baseline, draws: Sequence[EvalData], world: World
) -> list[EvalData]:
    """The draws, cut to as many images as a baseline is worth."""
    members = baseline.weights.members() if isinstance(baseline, EncoderFeatures) else []
    is_costly = (
        any(each.preprocessing.resize_like for each in members) and world.device.type == "cpu"
    )
    most_train, most_test = _MOST_IMAGES_IF_COSTLY[name] if is_costly else _MOST_IMAGES
    draws = [data.with_labels_of(data.at_most(data.train, most_train)) for data in draws]
    first, labelled = draws[0], np.unique(np.concatenate([data.train for data in draws]))
    valid, test = first.at_most(first.valid, most_test), first.at_most(first.test, most_test)
    pool = np.union1d(labelled, sample(np.setdiff1d(first.unlabeled, labelled), most_train))
    return [
        replace(data, valid=valid, test=test, unlabeled=np.setdiff1d(pool, data.train))
        for data in draws
    ]


def cached_result(
    work_out: Callable[[], Result],
    baseline: Baseline,
    draws: Sequence[EvalData],
    settings: ProbeSettings,
    world: World,
) -> Result:
    """A baseline's result from the cache, or else from `work_out`. Every process calls it."""
    weights = baseline.weights if isinstance(baseline, EncoderFeatures) else None
    if not settings.dataset.may_cache or (weights and weights.is_custom):
        return work_out()
    data, images = draws[0], baseline.images
    splits = [data.test, data.valid, *(each.train for each in draws)]
    splits += [data.unlabeled] * settings.spreads
    image_rows = np.concatenate([data.image_rows(rows) for rows in splits])
    key = cache_key(
        weights and weights.digest(),
        settings.model_dump(exclude=_NOT_IN_CACHE_KEY),
        (images.preprocessing, images.store.spec, world.frozen_precision),
        images.fingerprint(image_rows),
        images.store.facts["size"][image_rows],  # an array's digest does not cover its shape
        (data.task, data.test_counts() | {"n_test_pretrained": None}),
        *(data.targets[rows] for rows in splits),
        *(data.independent_units(rows) for rows in splits),
        *(data.unseen(rows, rows[:0]) for rows in splits),
    )
    with CacheEntry("baselines", f"{key}.json", settings.dataset.cache_gb) as entry:
        if result := world.on_rank_zero(lambda: _read(entry.path, data)):
            return result
        result = work_out().as_baseline()
        content = {name: getattr(result, name) for name in _CACHED_FIELDS}
        content["per_sample"] = result.per_sample.values.tolist()
        world.on_rank_zero(lambda: write_json(entry.path, content))
    return result


def _read(path: Path, data: EvalData) -> Result | None:
    with suppress(OSError, ValueError):  # absent or damaged, so it is worked out again
        content = json.loads(path.read_text())
        values, groups = np.array(content.pop("per_sample")), shared_groups(data.groups, data.test)
        return Result(data.task, per_sample=PerSampleScores(data.test, values, groups), **content)
    return None


def starting_weights(weights: Weights) -> Weights | None:
    """The weights that a run began from. None if there were none, or if they cannot be had."""
    if weights.parts:
        return _joined_start(weights)
    if weights.start:
        return _as_published(weights.at_start())
    if not (name := weights.settings.get("fine_tune_from")):
        return None
    try:  # exports, and runs of the first release, have only the name
        first = read_weights(name)
        if any(differences(weights.backbone, first.backbone).values()):
            raise UserError(f"{name} holds another network now.")
    except UserError as error:
        notice(
            f"{weights.origin} cannot be compared with the weights that it started from: {error}"
        )
        return None
    module = copy.deepcopy(weights.module)
    return _as_published(replace(weights, backbone=first.backbone, origin=name, module=module))


def _as_published(start: Weights) -> Weights:
    """A run's start with its makers' size and preprocessing, if it is public and can be had."""
    if not start.preprocessing.resize_like:
        return start
    try:
        public = read_weights(start.origin)
    except UserError as error:
        notice(f"{start.origin} is compared at this run's size, since its own is unknown: {error}")
        return start
    if not public.is_public or public.architecture.bands != start.architecture.bands:
        return start
    return replace(start, preprocessing=public.preprocessing.reading_as(start.preprocessing))


def with_name(key: str, baseline: Baseline, result: Result) -> Result:
    """Names a public start and its size, which may not be those of the encoder."""
    weights = baseline.weights if isinstance(baseline, EncoderFeatures) else None
    if key != "start" or not weights or not weights.preprocessing.resize_like:
        return result
    name, shape = (
        name_with_size(f"the frozen {weights.origin}", weights),
        weights.preprocessing.input_shape,
    )
    return result.with_details(name=name, input_shape=[*shape])


def _joined_start(weights: Weights) -> Weights | None:
    """Each member at its start. A given one stays, so that pretraining gets no credit for it."""

    def is_trained_here(member: Weights) -> bool:
        return "optimizer" in member.settings

    def first(member: Weights) -> Weights:
        return (
            (starting_weights(member) or untrained(member)) if is_trained_here(member) else member
        )

    members = weights.members()
    has_given = any(each.start or not is_trained_here(each) for each in members)
    return weights.mapped(first) if has_given and any(map(is_trained_here, members)) else None


def untrained(weights: Weights) -> Weights:
    """The same network with random weights."""
    if weights.parts:
        return weights.mapped(untrained)
    with seeded(0):
        if weights.module is None:
            return replace(weights, backbone=state_of(build_backbone(weights.architecture)[0]))
        twin = copy.deepcopy(weights.module).cpu()
        for part in twin.modules():
            _reset(part)
    return replace(weights, backbone=state_of(twin), module=twin)


@torch.no_grad()
def _reset(part: nn.Module) -> None:
    """Resets a module. One that cannot start afresh has its weights shuffled."""
    if callable(reset := getattr(part, "reset_parameters", None)):
        reset()
        return
    for weight in part.parameters(recurse=False):
        weight.copy_(weight.flatten()[torch.randperm(weight.numel())].view(weight.shape))
