"""The baselines that a probe is compared with, and the cache of their results."""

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
from simclr.data.image_set import ImageSet, sample
from simclr.engine.distributed import World
from simclr.io.cache import CacheEntry
from simclr.io.console import notice
from simclr.io.errors import UserError
from simclr.io.files import write_json
from simclr.models.backbones import build_backbone
from simclr.models.loading import read_weights
from simclr.models.state_dict import differences, state_of
from simclr.models.weights import JoinedWeights, Weights
from simclr.randomness import seeded

Baseline = EncoderFeatures | PixelFeatures
# The most (training, test) images for a baseline. A public network on a CPU gets fewer.
_MAX_IMAGES = (50_000, 20_000)
_MAX_IMAGES_IF_SLOW = {"random": (1000, 500), "start": (2000, 600)}
_NOT_IN_CACHE_KEY = {"dataset", "device", "head", "input_sizes", "precision"}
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


def baseline_result(
    name: str,
    baseline: Baseline,
    score: Callable[[Baseline, Sequence[EvalData]], Result],
    draws: Sequence[EvalData],
    settings: ProbeSettings,
    world: World,
) -> Result:
    """Scores a baseline on a sample of the data, unless it is cached. Every rank calls it."""
    weights = baseline.weights if isinstance(baseline, EncoderFeatures) else None
    is_public = weights and any(each.kind.has_public_base for each in weights.members())
    is_slow = is_public and world.device.type == "cpu"
    draws = _subsampled(draws, *(_MAX_IMAGES_IF_SLOW[name] if is_slow else _MAX_IMAGES))
    if not settings.dataset.may_cache or (weights and weights.is_custom):
        result = score(baseline, draws)
    else:
        key = _cache_key(weights, baseline.images, draws, settings, world)
        with CacheEntry("baselines", f"{key}.json", settings.dataset.cache_gb) as entry:
            cached = world.on_rank_zero(lambda: _read(entry.path, draws[0]))
            result = cached or score(baseline, draws).as_baseline()
            if not cached:
                world.on_rank_zero(lambda: _write(entry.path, result))
    if name != "start" or not weights or not weights.kind.has_public_base:
        return result
    # A public encoder runs at its own input size, which may differ from that of the probe.
    title = name_with_size(f"the frozen {weights.origin}", weights)
    return result.with_details(name=title, input_shape=[*weights.preprocessing.input_shape])


def _subsampled(draws: Sequence[EvalData], most_train: int, most_test: int) -> list[EvalData]:
    draws = [data.with_labels_of(data.at_most(data.train, most_train)) for data in draws]
    first, labelled = draws[0], np.unique(np.concatenate([data.train for data in draws]))
    valid, test = first.at_most(first.valid, most_test), first.at_most(first.test, most_test)
    pool = np.union1d(labelled, sample(np.setdiff1d(first.unlabeled, labelled), most_train))
    return [
        replace(data, valid=valid, test=test, unlabeled=np.setdiff1d(pool, data.train))
        for data in draws
    ]


def _cache_key(
    weights: Weights | None,
    images: ImageSet,
    draws: Sequence[EvalData],
    settings: ProbeSettings,
    world: World,
) -> str:
    data = draws[0]
    splits = [data.test, data.valid, *(each.train for each in draws)]
    if settings.spreads:
        splits.append(data.unlabeled)
    image_rows = np.concatenate([data.image_rows(rows) for rows in splits])
    return cache_key(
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


def _write(path: Path, result: Result) -> None:
    content = {name: getattr(result, name) for name in _CACHED_FIELDS}
    write_json(path, content | {"per_sample": result.per_sample.values.tolist()})


def _read(path: Path, data: EvalData) -> Result | None:
    with suppress(OSError, ValueError):  # a missing or damaged entry is computed again
        content = json.loads(path.read_text())
        values, groups = np.array(content.pop("per_sample")), shared_groups(data.groups, data.test)
        return Result(data.task, per_sample=PerSampleScores(data.test, values, groups), **content)
    return None


def starting_weights(weights: Weights) -> Weights | None:
    """The weights that a run started from, or None if it had none or they are unavailable."""
    if isinstance(weights, JoinedWeights):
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
    """Gives a public starting encoder its published input size and preprocessing."""
    if not start.kind.has_public_base:
        return start
    try:
        public = read_weights(start.origin)
    except UserError as error:
        notice(f"{start.origin} is compared at this run's size, since its own is unknown: {error}")
        return start
    if not public.is_public or public.architecture.bands != start.architecture.bands:
        return start
    return replace(start, preprocessing=public.preprocessing.reading_as(start.preprocessing))


def _joined_start(weights: Weights) -> Weights | None:
    """The join before pretraining. Members that were not trained here stay as they are."""

    def before_training(member: Weights) -> Weights:
        if not member.kind.is_trained_here:
            return member
        return starting_weights(member) or untrained(member)

    trained = [each for each in weights.members() if each.kind.is_trained_here]
    has_given = len(trained) < len(weights.members()) or any(each.start for each in trained)
    return weights.mapped(before_training) if trained and has_given else None


def untrained(weights: Weights) -> Weights:
    """The same network with random weights."""
    if isinstance(weights, JoinedWeights):
        return weights.mapped(untrained)
    with seeded(0):
        if weights.module is None:
            return replace(weights, backbone=state_of(build_backbone(weights.architecture)[0]))
        network = copy.deepcopy(weights.module).cpu()
        for part in network.modules():
            _reset(part)
    return replace(weights, backbone=state_of(network), module=network)


@torch.no_grad()
def _reset(part: nn.Module) -> None:
    """Reinitialises a module, or shuffles its weights if it has no `reset_parameters`."""
    if callable(reset := getattr(part, "reset_parameters", None)):
        reset()
        return
    for weight in part.parameters(recurse=False):
        weight.copy_(weight.flatten()[torch.randperm(weight.numel())].view(weight.shape))
