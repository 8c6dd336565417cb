"""The candidates that SimCLR pretrains: one from nothing, and one from the public encoder."""

import io
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from feature_eval._data import EvalData
from feature_eval._fit.job import FitJob, absolute
from feature_eval._fit.orientation import can_be_turned
from simclr._config.dataset import DatasetSettings
from simclr._console import notice, warn
from simclr._errors import UserError
from simclr._models.loading import read_weights
from simclr._models.weights import Weights
from simclr._pretraining.api import pretrain_without
from simclr._runs.run_folder import RunFolder

_HOW_THEY_LOOK = {"satellite": "have no up and down", "photos": "may have an up and a down"}


def pretrain_own(job: FitJob, data: EvalData, seconds: float, folder: Path) -> Weights:
    """`--config fast`, from nothing."""
    return _pretrain(job, ["fast"], seconds, folder)


def adapt_public(job: FitJob, data: EvalData, seconds: float, folder: Path) -> Weights | None:
    """`--config adapt`, on the first of the given encoders, if it can be trained."""
    start = job.inputs.encoders[0].name
    try:
        return _pretrain(job, ["adapt", {"fine_tune_from": absolute(start)}], seconds, folder)
    except UserError as error:
        if RunFolder(folder).checkpoints.newest():
            raise
        warn(f"{start} is not adapted: {error}")
        return None


def _pretrain(job: FitJob, recipe: list[Any], seconds: float, folder: Path) -> Weights:
    images = job.inputs.images
    settings = job.settings.model_dump(include={"device", "precision", "seed"}) | {
        "max_minutes": seconds / 60,
        "dataset": _dataset(job),
        "monitor": {"enabled": False},  # its pictures and measures would take the time
        "checkpoint_every_n_minutes": 1,
    }
    configs, made_test = [*recipe, *_views(job), settings], images.names(images.splits.made_test)
    with redirect_stdout(io.StringIO()):  # the run's own train.log keeps its plan
        pretrain_without(made_test, configs, job.inputs.source.python_data, folder)
    return read_weights(folder)


def _dataset(job: FitJob) -> dict[str, Any]:
    usual, given = DatasetSettings().model_dump(), job.inputs.source.settings.model_dump()
    stated = {key: value for key, value in given.items() if value != usual[key]}
    if job.settings.task == "multilabel":  # to pretraining, `a|b` is one class
        stated.pop("classes", None)
    return stated | {"valid_size": 0}


def _views(job: FitJob) -> list[Any]:
    """The recipe for the views, if they are not those of photos."""
    images, views = job.inputs.images, job.settings.views

    def guess() -> str:
        rows = np.union1d(images.splits.train, images.splits.unlabeled)
        found = "satellite" if can_be_turned(images, rows) else "photos"
        notice(f"views={found}, since these images {_HOW_THEY_LOOK[found]}")
        return found

    name = job.journal.get_or_record("views", guess) if views == "auto" else views
    height, width, _ = images.preprocessing.input_shape
    return [] if name == "photos" else [name, {"augment.quarter_turns": height == width}]
