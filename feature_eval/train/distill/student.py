"""Chooses a student's initial weights: a public model, a run, or new SimCLR pretraining."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from feature_eval.core.inputs import Inputs
from feature_eval.core.settings import DEFAULT_STUDENT, DistillSettings
from feature_eval.train.feeds import resized_for_training
from feature_eval.train.pretraining import pretrain_for
from simclr.engine import World
from simclr.io.console import notice
from simclr.io.errors import UserError
from simclr.io.run_folder import RUNS, RunFolder
from simclr.models import (
    SMALL,
    TIMM_PREFIX,
    TORCHVISION,
    Weights,
    import_timm,
    is_hub_name,
    is_resizable,
)
from simclr.training import EncoderSource

_OWN = "own"  # the subfolder of a student or a fit that holds its pretraining run
_UPSCALING, _MIN_SIDE, _MAX_CPU_SIDE = 2, 96, 160  # the input is twice a typical image, in pixels


def starting_student(
    inputs: Inputs, settings: DistillSettings, views: str, seconds: float, out: Path, world: World
) -> Weights:
    """If no suitable weights can be opened, it pretrains a network for `seconds`."""
    name, teacher = settings.student, inputs.encoders[0]
    if name != "auto" and (is_hub_name(name) or Path(name).exists() or (RUNS / name).exists()):
        return _opened(name, inputs, settings, world)
    if name not in ("auto", SMALL, *TORCHVISION):
        import_timm(name)  # this refuses an unknown name
    channels = teacher.weights.preprocessing.input_shape[2]
    if not (out / _OWN).exists() and name != SMALL and channels in (1, 3):
        try:
            public = DEFAULT_STUDENT if name == "auto" else TIMM_PREFIX + name
            return _opened(public, inputs, settings, world)
        except UserError as error:
            notice(f"the student starts from pretraining on your images, since {error}")
    if (
        name == "auto"
        and teacher.run
        and RunFolder(own := teacher.run.path / _OWN).encoder.exists()
    ):
        return _opened(str(own), inputs, settings, world)
    recipe = ["fast", {} if name == "auto" else {"model.base_model": name, "optimizer": "auto"}]
    return pretrain_for(inputs, settings, recipe, views, seconds, out / _OWN, world)


def _opened(name: str, inputs: Inputs, settings: DistillSettings, world: World) -> Weights:
    weights = EncoderSource.open(name, settings.dataset).single()
    if not weights.is_public:
        return weights
    teachers = inputs.encoders[0].weights.members()[0].preprocessing
    if teachers.input_shape[2] != 3:  # its value ranges do not suit an RGB model
        weights = inputs.source.measured(weights, inputs.images.manifest)
    else:
        weights = replace(
            weights, preprocessing=weights.preprocessing.with_value_scaling_of(teachers)
        )
    if not is_resizable(weights):
        return weights
    side = weights.preprocessing.input_shape[0]
    if settings.dataset.input_shape == "auto":
        typical = _UPSCALING * np.median(inputs.images.store.facts["size"].min(axis=1))
        largest = _MAX_CPU_SIDE if world.device.type == "cpu" else side
        side = min(side, np.clip(typical, _MIN_SIDE, largest))
    return resized_for_training(weights, side)
