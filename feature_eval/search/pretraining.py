"""The candidates that SimCLR pretrains: one from nothing, and one from the public encoder."""

from pathlib import Path
from typing import Any

from feature_eval.search.encoder import FitEncoder
from feature_eval.search.job import absolute
from feature_eval.search.search import Search
from feature_eval.train.pretraining import pretrain_for
from simclr.io.errors import UserError
from simclr.io.run_folder import RunFolder


def pretrain_own(search: Search, seconds: float, folder: Path) -> FitEncoder:
    """`--config fast`, from nothing."""
    return _pretrained(search, ["fast"], seconds, folder)


def adapt_public(search: Search, seconds: float, folder: Path) -> FitEncoder | None:
    """`--config adapt`, on the first of the given encoders, if it can be trained."""
    if not (start := search.start):
        return None
    try:
        return _pretrained(
            search, ["adapt", {"fine_tune_from": absolute(start.name)}], seconds, folder
        )
    except UserError as error:
        if RunFolder(folder).checkpoints.newest():
            raise
        search.job.warn(f"{start.name} is not adapted: {error}")
        return None


def _pretrained(search: Search, recipe: list[Any], seconds: float, folder: Path) -> FitEncoder:
    job = search.job
    weights = pretrain_for(job.inputs, job.settings, recipe, job.views, seconds, folder, job.world)
    return FitEncoder(folder.name, weights, job)
