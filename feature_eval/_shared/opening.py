"""Opens the encoders and the data that a call names."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import nn

from feature_eval._shared.call import Call, Ckpt
from feature_eval._shared.heads import Head
from simclr._config.dataset import DatasetSettings
from simclr._config.fields import or_else
from simclr._console import notice
from simclr._data.auto_preprocessing import open_for_training
from simclr._data.sources.catalog import Catalog
from simclr._data.sources.dispatch import with_absolute_paths
from simclr._errors import UserError
from simclr._inputs import DataSource, EncoderSource
from simclr._models.architecture import CUSTOM, Architecture
from simclr._models.backbones import build_backbone
from simclr._models.encoder import Encoder
from simclr._models.loading import adjusted, read_weights
from simclr._models.network import device_of, in_eval_mode
from simclr._models.state_dict import differences, state_of
from simclr._models.weights import Weights
from simclr._randomness import seeded

LARGEST_SIDE = 224  # of images for a module that states no size


def open_origin(call: Call, ckpt: Ckpt, dataset: DatasetSettings) -> EncoderSource:
    if isinstance(ckpt, str | Encoder):
        return EncoderSource.open(ckpt, dataset)
    name = type(ckpt).__name__
    if "dataset.source" not in call.layer:
        raise UserError(f"your {name} comes with no data. Give the images as data.")
    stated = dataset.updated(mean=or_else(dataset.mean, [0.0]), std=or_else(dataset.std, [1.0]))
    source = DataSource(with_absolute_paths(stated), call.python_data)
    preprocessing = open_for_training(
        source.catalog(), source.settings, LARGEST_SIDE, None
    ).preprocessing
    notice(
        f"your {name} gets images of {preprocessing}. To change that, set dataset.input_shape, "
        "dataset.mean and dataset.std. For a module that simclr.pretrain trained, give "
        "simclr.load_encoder(run, model=module) instead."
    )
    architecture = Architecture(CUSTOM, preprocessing.input_shape[2])
    weights = Weights(architecture, preprocessing, state_of(ckpt), origin=name, module=ckpt)
    return EncoderSource(name, weights, None)


def sized(
    origin: EncoderSource,
    source: DataSource,
    catalog: Catalog,
    head: Head | None,
    device: torch.device,
) -> EncoderSource:
    """A public encoder takes the size that a head was fitted at, or else one to suit the data."""
    if (
        head
        and head.input_shape
        and origin.weights.is_public
        and source.settings.input_shape == "auto"
    ):
        stated = source.settings.updated(input_shape=head.input_shape)
        return replace(origin, weights=adjusted(origin.weights, stated))
    return replace(origin, weights=source.sized(origin.weights, catalog, device))


def choose_source(call: Call, dataset: DatasetSettings, origin: EncoderSource) -> DataSource:
    return DataSource.choose(dataset, call.layer, call.python_data, origin)


@contextmanager
def borrowing(ckpts: Sequence[Ckpt]) -> Iterator[None]:
    """A caller's modules end in the mode and on the device that they came in."""
    with ExitStack() as stack:
        for module in (ckpt for ckpt in ckpts if isinstance(ckpt, nn.Module)):
            stack.enter_context(in_eval_mode(module))
            stack.callback(module.to, device_of(module))
        yield


def starting_weights(weights: Weights) -> Weights | None:
    """None if the run began from nothing, or if what it began from cannot be had."""
    if weights.parts:
        return _joined_start(weights)
    if weights.start:
        return weights.at_start()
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
    return replace(
        weights, backbone=first.backbone, origin=name, module=copy.deepcopy(weights.module)
    )


def _joined_start(weights: Weights) -> Weights | None:
    """What was given stays, so that its worth is not put down to pretraining."""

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
    if weights.parts:
        return weights.mapped(untrained)
    with seeded(0):
        if weights.module is None:
            return replace(weights, backbone=state_of(build_backbone(weights.architecture)[0]))
        twin = copy.deepcopy(weights.module).cpu()
        for part in twin.modules():
            _forget(part)
    return replace(weights, backbone=state_of(twin), module=twin)


@torch.no_grad()
def _forget(part: nn.Module) -> None:
    """A part that cannot start afresh keeps the scale of its weights, but not their order."""
    if callable(reset := getattr(part, "reset_parameters", None)):
        reset()
        return
    for weight in part.parameters(recurse=False):
        weight.copy_(weight.flatten()[torch.randperm(weight.numel())].view(weight.shape))
