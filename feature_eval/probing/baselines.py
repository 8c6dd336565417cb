"""The features that a probe is compared with: starting weights, random weights and pixels."""

import copy
from dataclasses import replace

import torch

from simclr.features import EncoderFeatures, PixelFeatures
from simclr.io.console import notice
from simclr.io.errors import UserError
from simclr.models import (
    JoinedWeights,
    Weights,
    build_backbone,
    differences,
    read_weights,
    state_of,
)
from simclr.randomness import seeded
from simclr.training import read_teacher, teacher_features

Baseline = EncoderFeatures | PixelFeatures


def baseline_features(own: EncoderFeatures, is_start_enough: bool = False) -> dict[str, Baseline]:
    """The weights that the encoder started from, the same network untrained, and raw pixels."""
    start, images, world = starting_weights(own.weights), own.images, own.world
    encoders = {"start": start} if start else {}
    if not (start and is_start_enough):
        encoders["random"] = untrained(own.weights)
    found = {name: EncoderFeatures(x, images, world, own.settings) for name, x in encoders.items()}
    return {**found, "pixels": PixelFeatures(images, world)}


def teacher_baseline(own: EncoderFeatures) -> dict[str, Baseline]:
    """The encoder that taught this run, at the size at which it did, if it can still be read."""
    weights = own.weights
    if isinstance(weights, JoinedWeights) or not (name := weights.settings.get("teacher")):
        return {}
    dataset = own.settings.updated(bands=weights.settings["dataset.bands"])
    try:
        teacher, side = read_teacher(name, dataset), weights.settings["teacher_side"]
        return {"teacher": teacher_features(teacher, side, own.images, dataset, own.world)}
    except UserError as error:
        notice(f"{weights.origin} cannot be compared with its {error}")
        return {}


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
    return replace(
        start, preprocessing=public.preprocessing.with_value_scaling_of(start.preprocessing)
    )


def _joined_start(weights: Weights) -> Weights | None:
    """The join before pretraining. Members that were not trained here stay as they are."""

    trained = [each for each in weights.members() if each.kind.is_trained_here]
    has_given = len(trained) < len(weights.members()) or any(each.start for each in trained)
    if not (trained and has_given):
        return None
    return weights.mapped(
        lambda x: (starting_weights(x) or untrained(x)) if x.kind.is_trained_here else x
    )


def untrained(weights: Weights) -> Weights:
    """The same network with random weights."""
    if isinstance(weights, JoinedWeights):
        return weights.mapped(untrained)
    with seeded(0):
        if weights.module is None:
            return replace(weights, backbone=state_of(build_backbone(weights.architecture)[0]))
        network = copy.deepcopy(weights.module).cpu()
        for part in network.modules():
            if callable(reset := getattr(part, "reset_parameters", None)):
                reset()
                continue
            for weight in part.parameters(recurse=False):  # these can only be shuffled
                weight.data.copy_(weight.flatten()[torch.randperm(weight.numel())].view_as(weight))
    return replace(weights, backbone=state_of(network), module=network)
