"""The weights that a student starts from: public ones, a run's, or else new SimCLR pretraining."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from feature_eval.core.inputs import Inputs
from feature_eval.core.settings import USUAL_STUDENT, DistillSettings
from feature_eval.train.pretraining import pretrain_for
from simclr.engine.distributed import World
from simclr.io.console import notice
from simclr.io.errors import UserError
from simclr.io.run_folder import RUNS, RunFolder
from simclr.models.adaptation import is_resizable, squashed
from simclr.models.architecture import SMALL, TIMM_PREFIX, TORCHVISION, is_hub_name
from simclr.models.backbones import import_timm
from simclr.models.weights import Weights
from simclr.training.inputs import EncoderSource

OWN = "own"  # the folder of any pretraining
_ENLARGEMENT, _SIDES_ON_A_CPU = 2, (96, 160)


def starting_student(
    inputs: Inputs, settings: DistillSettings, views: str, seconds: float, out: Path, world: World
) -> Weights:
    """`seconds` are for pretraining, if it comes to that."""
    name, teacher = settings.student, inputs.encoders[0]
    if name != "auto" and (is_hub_name(name) or Path(name).exists() or (RUNS / name).exists()):
        return _opened(name, inputs, settings, world)
    if name not in ("auto", SMALL, *TORCHVISION):
        import_timm(name)  # which refuses a name that it does not know
    bands = teacher.weights.preprocessing.input_shape[2]
    if not (out / OWN).exists() and name != SMALL and bands in (1, 3):
        try:
            public = USUAL_STUDENT if name == "auto" else TIMM_PREFIX + name
            return _opened(public, inputs, settings, world)
        except UserError as error:
            notice(f"the student starts from pretraining on your images, since {error}")
    if name == "auto" and teacher.run and RunFolder(own := teacher.run.path / OWN).encoder.exists():
        return _opened(str(own), inputs, settings, world)
    recipe = ["fast", {} if name == "auto" else {"model.base_model": name, "optimizer": "auto"}]
    return pretrain_for(inputs, settings, recipe, views, seconds, out / OWN, world)


def _opened(name: str, inputs: Inputs, settings: DistillSettings, world: World) -> Weights:
    weights = EncoderSource.open(name, settings.dataset).single()
    if not weights.is_public:
        return weights
    reading = inputs.encoders[0].weights.members()[0].preprocessing
    if reading.input_shape[2] != 3:  # whose ranges were chosen for another kind of encoder
        weights = inputs.source.measured(weights, inputs.images.manifest)
    else:
        weights = replace(weights, preprocessing=weights.preprocessing.reading_as(reading))
    if not is_resizable(weights):
        return weights
    side = weights.preprocessing.input_shape[0]
    if settings.dataset.input_shape == "auto":
        typical = _ENLARGEMENT * np.median(inputs.images.store.facts["size"].min(axis=1))
        smallest, largest = _SIDES_ON_A_CPU
        side = min(
            side, np.clip(typical, smallest, largest if world.device.type == "cpu" else side)
        )
    weights = squashed(weights, side)  # with the filter that training's views have
    return replace(weights, preprocessing=replace(weights.preprocessing, interpolation="bilinear"))
