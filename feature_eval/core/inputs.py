"""Opens the encoders and the images that a call names."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

import torch
from torch import nn

from feature_eval.core.call import Call, Ckpt
from feature_eval.core.head import Head
from feature_eval.core.settings import FrozenSettings
from feature_eval.core.tasks import TASKS
from feature_eval.core.tasks.kinds import Classification
from simclr.config.dataset import DatasetSettings
from simclr.config.fields import if_auto
from simclr.data import History, ImageSet, open_for_training, overview
from simclr.engine import World
from simclr.features import inference_world
from simclr.ingest import list_images, refuse_label_sets, source_name, with_absolute_paths
from simclr.io.console import Note, notice, print_notes
from simclr.io.errors import UserError
from simclr.manifest import Manifest
from simclr.model import ResNetSimCLR
from simclr.models import (
    CUSTOM,
    UNLISTED_LABELS,
    Architecture,
    Encoder,
    Weights,
    device_of,
    in_eval_mode,
    state_of,
)
from simclr.training import DataSource, EncoderSource

LabelReader = Callable[[Manifest], Manifest]
LARGEST_SIDE = 224  # in pixels, for a module that does not state its input size
_UNLISTED_WARNING = (
    "comes from an export of an encoder that was trained on labelled images, which it does not "
    "list. If any are among these, the scores are too high. Its run folder lists them, and keeps "
    "them out."
)


@dataclass(frozen=True)
class Inputs:
    """The opened encoders, each with its input size chosen, and the images for the first one."""

    encoders: list[EncoderSource]
    source: DataSource
    images: ImageSet
    history: History  # the images that the encoders, or a head on them, were trained on
    notes: tuple[Note, ...]  # from reading the images; `open_inputs` prints them

    def images_for(self, encoder: EncoderSource) -> ImageSet:
        """The images with this encoder's preprocessing."""
        if encoder.weights.preprocessing == self.images.preprocessing:
            return self.images
        images = self.source.images(self.images.manifest, encoder.weights.preprocessing)
        self.images.store.check_none_lost(images.store)
        print_notes(note for note in images.notes if note not in self.notes)
        return images


def open_encoder(call: Call, ckpt: Ckpt, dataset: DatasetSettings) -> EncoderSource:
    """Opens what `--ckpt` names, or wraps a module that was given from Python."""
    if isinstance(ckpt, str | Encoder):
        return EncoderSource.open(ckpt, dataset)
    name = type(ckpt).__name__
    if isinstance(ckpt, ResNetSimCLR):
        raise UserError(f"a {name} gives both features and projections. Give its .backbone.")
    if "dataset.source" not in call.layer:
        raise UserError(f"your {name} comes with no data. Give the images as data.")
    stated = dataset.updated(mean=if_auto(dataset.mean, [0.0]), std=if_auto(dataset.std, [1.0]))
    source = choose_source(call, stated, [])
    images = open_for_training(source.manifest(), source.settings, LARGEST_SIDE, None)
    notice(
        f"your {name} gets images of {images.preprocessing}. To change that, set "
        "dataset.input_shape, dataset.mean and dataset.std. For a module that simclr.pretrain "
        "trained, give simclr.load_encoder(run, model=module) instead."
    )
    architecture = Architecture(CUSTOM, images.preprocessing.input_shape[2])
    weights = Weights(architecture, images.preprocessing, state_of(ckpt), origin=name, module=ckpt)
    return EncoderSource(name, weights, None)


def choose_source(
    call: Call,
    dataset: DatasetSettings,
    encoders: Sequence[EncoderSource],
    head: Head | None = None,
) -> DataSource:
    """The data that the call names, or else that of the first encoder that has any.

    A test split that it makes avoids the images that the encoders or the head were trained on.
    """
    source = DataSource(with_absolute_paths(dataset), call.python_data)
    if encoders:
        first = encoder_with_data(encoders)
        source = DataSource.choose(dataset, call.layer, call.python_data, first)
    recorded = source.recorded_splits._replace(history=_history(encoders, head))
    return replace(source, recorded_splits=recorded)


def open_with_source(call: Call, dataset: DatasetSettings) -> tuple[EncoderSource, DataSource]:
    """Opens the encoder of a command that takes only one, and chooses the data for it."""
    encoder = open_encoder(call, call.ckpts[0], dataset)
    return encoder, choose_source(call, dataset, [encoder])


def _history(encoders: Sequence[EncoderSource], head: Head | None) -> History:
    start = head.history if head else History()
    return reduce(or_, (each.weights.history for each in encoders), start)


def encoder_with_data(encoders: Sequence[EncoderSource]) -> EncoderSource:
    """The first encoder that remembers its data. A command uses that data by default."""
    return next((x for x in encoders if "dataset.source" in x.weights.settings), encoders[0])


def labels_for(task: str, dataset: DatasetSettings) -> LabelReader:
    """Returns a function that converts a manifest's labels to the form that the task needs."""

    def read(manifest: Manifest) -> Manifest:
        if task == Classification.name:
            refuse_label_sets(manifest, dataset)
        return TASKS[task].read_labels(manifest)

    return read


def every_image(call: Call, source: DataSource) -> tuple[DataSource, Manifest]:
    """Lists the images that a call names, without the rules that training applies to them.

    The returned source allows any number of unreadable images, unless the call sets a limit.
    """
    dataset = source.unsplit().settings
    if "dataset.max_unreadable" not in call.layer:
        dataset = dataset.updated(max_unreadable=1)
    manifest = list_images(None, dataset, with_places=True)
    for name in dataset.more_sources if "dataset.more_sources" in call.layer else ():
        more = list_images(name, dataset, with_places=True)
        names = [f"{name}/{each}" for each in more.names]
        manifest = manifest.concatenate(more.with_columns(names=names))
    return DataSource(dataset), no_labels(manifest)


def no_labels(manifest: Manifest) -> Manifest:
    return manifest.with_columns(labels=None, targets=None, label_sets=None, splits=None)


def open_inputs(
    encoders: Sequence[EncoderSource],
    source: DataSource,
    read_labels: LabelReader,
    device: torch.device,
    *,
    head: Head | None = None,
    may_adapt_input: bool = True,
    listed: Manifest | None = None,
) -> Inputs:
    """Opens the images for frozen encoders, and prints how they were read.

    `may_adapt_input` lets an encoder take its value ranges and tile scale from these images,
    which a saved classifier must not do. A public encoder takes the input size of `head`.
    `listed` takes the place of the source's own manifest.
    """
    of_head = (head.input_shape, head.crops) if head else (None, False)
    manifest = read_labels(listed or source.manifest())
    print_notes(manifest.notes)  # at once, since they may explain an error in a later step
    encoders = [
        replace(x, weights=source.sized(x.weights, manifest, device, may_adapt_input, *of_head))
        for x in encoders
    ]
    images = source.images(manifest, encoders[0].weights.preprocessing)
    return _inputs(encoders, source, images, head)


def open_inputs_to_train(
    encoders: Sequence[EncoderSource],
    source: DataSource,
    read_labels: LabelReader,
    device: torch.device,
    largest_side: int,
    start: EncoderSource | None = None,
) -> Inputs:
    """Like `open_inputs`, for a network that will be trained from `start` or from scratch."""
    manifest, inherited = read_labels(source.manifest()), None
    print_notes(manifest.notes)
    if start:
        inherited = source.sized(start.single(), manifest, device, fitting=True).preprocessing
    settings, recorded = source.settings, source.recorded_splits
    images = open_for_training(manifest, settings, largest_side, inherited, recorded)
    return _inputs(encoders, source, images, None)


def _inputs(
    encoders: Sequence[EncoderSource], source: DataSource, images: ImageSet, head: Head | None
) -> Inputs:
    notes = list(images.notes)
    for encoder in encoders if images.manifest.has_labels else ():
        parts = encoder.weights, *encoder.weights.members()
        if any(UNLISTED_LABELS in weights.settings for weights in parts):
            notes.append(Note(f"{encoder.name} {_UNLISTED_WARNING}", is_warning=True))
    print_notes(note for note in notes if note not in images.manifest.notes)
    print_notes([overview(images, source_name(source.settings))])
    return Inputs(list(encoders), source, images, _history(encoders, head), tuple(notes))


@contextmanager
def frozen_world(call: Call, settings: FrozenSettings) -> Iterator[World]:
    """Sets up the device and the processes, and afterwards restores the caller's own modules."""
    with ExitStack() as stack:
        for module in (ckpt for ckpt in call.ckpts if isinstance(ckpt, nn.Module)):
            stack.enter_context(in_eval_mode(module))
            stack.callback(module.to, device_of(module))
        yield stack.enter_context(inference_world(settings.device, settings.precision))
