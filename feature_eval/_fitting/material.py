"""The images and labels of a fit, and the given encoders that can take them."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

import torch

from feature_eval._fitting.settings import FitSettings
from feature_eval._report.public import USUAL
from feature_eval._shared.call import Call
from feature_eval._shared.fairness import without_fitted
from feature_eval._shared.labels import Labels
from feature_eval._shared.opening import choose_source, open_origin, sized
from feature_eval._tasks import TASKS
from simclr._console import warn
from simclr._data.auto_preprocessing import open_for_training
from simclr._data.history import History
from simclr._data.image_set import ImageSet
from simclr._data.sources.dispatch import with_absolute_paths
from simclr._errors import UserError
from simclr._inputs import DataSource, EncoderSource
from simclr._models.architecture import is_hub_name
from simclr._pretraining.data import largest_side_for


@dataclass(frozen=True)
class Material:
    source: DataSource
    images: ImageSet
    labels: Labels  # those that are not drawn count as none
    given: list[EncoderSource]
    notes: list[str]  # on what could not be tried


def open_material(call: Call, settings: FitSettings, device: torch.device) -> Material:
    origins, notes = _opened(call, settings)
    source = DataSource(with_absolute_paths(settings.dataset), call.python_data)
    if origins:
        source = choose_source(call, settings.dataset, origins[0])
    history = reduce(or_, (origin.weights.history for origin in origins), History())
    source, kind = replace(source, past=source.past._replace(history=history)), TASKS[settings.task]
    catalog, side = kind.prepared(source.catalog()), largest_side_for(device)
    images = open_for_training(catalog, source.settings, side, None, source.past)
    source.show(images)

    labels = Labels.of(images, kind, source, None)
    labels.check()
    labels = without_fitted(labels, history.fitted_on)
    if labels.known:
        warn(f"an encoder was trained on {labels.known:,} of these labels, which flatters it here")
    if settings.has_budget:
        labels = replace(
            labels.keeping(labels.draw(settings, (settings.seed, 0))), valid=labels.valid[:0]
        )

    fitting = []
    for origin in origins:
        try:
            origin = sized(origin, source, images.catalog, None, device)
            source.images(images.catalog, origin.weights.preprocessing)
        except UserError as error:
            notes.append(_left_out(origin.name, error))
        else:
            fitting.append(origin)
    return Material(source, images, labels, fitting, notes)


def _opened(call: Call, settings: FitSettings) -> tuple[list[EncoderSource], list[str]]:
    """A hub may be out of reach, but a file that cannot be opened is a mistake."""
    named = {"auto": [USUAL], "none": []}.get(settings.public.lower(), [settings.public])
    origins, notes = [], []
    for name in map(str, call.ckpts or named):
        try:
            origins.append(open_origin(call, name, settings.dataset))
        except UserError as error:
            if not is_hub_name(name):
                raise
            notes.append(_left_out(name, error))
    return origins, notes


def _left_out(name: str, error: UserError) -> str:
    warn(note := f"{name} is left out: {error}")
    return note
