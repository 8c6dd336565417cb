"""The candidates that SimCLR pretrains: one from nothing, and one from the public encoder."""

import io
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from feature_eval._fit.encoder import FitEncoder
from feature_eval._fit.job import FitJob, absolute
from feature_eval._fit.search import Search
from simclr._config.dataset import DatasetSettings
from simclr._console import notice, warn
from simclr._errors import UserError
from simclr._models.loading import read_weights
from simclr._models.weights import Weights
from simclr._pretraining.api import pretrain_without
from simclr._runs.run_folder import RunFolder

_OVERHEAD, _SHORTEST = 8.0, 2.0  # seconds to set a run up, and to train


def pretrain_own(search: Search, seconds: float, folder: Path) -> FitEncoder:
    """`--config fast`, from nothing."""
    return FitEncoder(folder.name, _pretrain(search.job, ["fast"], seconds, folder), search.job)


def adapt_public(search: Search, seconds: float, folder: Path) -> FitEncoder | None:
    """`--config adapt`, on the first of the given encoders, if it can be trained."""
    if not (start := search.start):
        return None
    recipe = ["adapt", {"fine_tune_from": absolute(start.name)}]
    try:
        return FitEncoder(folder.name, _pretrain(search.job, recipe, seconds, folder), search.job)
    except UserError as error:
        if RunFolder(folder).checkpoints.newest():
            raise
        warn(f"{start.name} is not adapted: {error}")
        return None


def _pretrain(job: FitJob, recipe: list[Any], seconds: float, folder: Path) -> Weights:
    if RunFolder(folder).encoder.exists():
        return read_weights(folder)
    notice(f"pretraining the {folder.name} encoder for {seconds:.0f} seconds, in {folder}")
    images = job.inputs.images
    settings = job.settings.model_dump(include={"device", "precision", "seed"}) | {
        "dataset": _dataset(job),
        "monitor": {"enabled": False},  # its pictures and measures would take the time
        "checkpoint_every_n_minutes": 1,
    }
    begun = RunFolder(folder).checkpoints.newest()  # which keeps the length that it has
    length = max(_SHORTEST, seconds - _OVERHEAD) / 60
    settings["max_minutes"] = begun[1]["requested"]["max_minutes"] if begun else length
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
    height, width, _ = job.inputs.images.preprocessing.input_shape
    return [] if job.views == "photos" else [job.views, {"augment.quarter_turns": height == width}]
