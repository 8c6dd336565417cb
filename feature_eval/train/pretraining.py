"""Runs SimCLR pretraining as a stage of another command, keeping that command's test split out."""

import io
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from feature_eval.core.inputs import Inputs
from simclr.config.dataset import DatasetSettings
from simclr.config.schema import CommonSettings
from simclr.engine import World
from simclr.io.console import notice
from simclr.io.run_folder import RunFolder
from simclr.models import Weights, read_weights
from simclr.training import Host, Views, pretrain_within

_SETUP_SECONDS, _MIN_TRAINING_SECONDS = 5.0, 2.0


def pretrain_for(
    inputs: Inputs,
    command: CommonSettings,
    recipe: list[Any],
    views: Views,
    seconds: float,
    folder: Path,
    world: World,
    **known: Any,
) -> Weights:
    """Pretrains for about `seconds`, or resumes the folder's run. `known` are fields of `Host`."""
    run, images = RunFolder(folder), inputs.images
    if world.on_rank_zero(run.encoder.exists):
        return read_weights(folder)
    notice(f"pretraining for {seconds:.0f} seconds, in {folder}")
    host = Host(images.names(images.splits.made_test), **known)
    settings = command.model_dump(include={"device", "precision", "seed"}) | {
        "dataset": _dataset(inputs),
        "monitor": {"enabled": False},  # monitoring would take time from training
        "checkpoint_every_n_minutes": 1,
    }
    teacher = host.teacher and host.teacher.origin
    # The command judges this encoder on the labels, so only its own recipe may train on them.
    plain = {"loss": {"label_weight": 0, "positives": "views"}, "teacher": teacher}
    length = {"max_minutes": max(_MIN_TRAINING_SECONDS, seconds - _SETUP_SECONDS) / 60}
    height, width, _ = images.preprocessing.input_shape
    configs = [plain, *recipe]
    if views.kind != "photos":
        configs += [views.kind, {"augment.quarter_turns": height == width}]
    configs += [{f"augment.{key}": value for key, value in views.overrides.items()}, length]
    if world.on_rank_zero(lambda: bool(run.checkpoints.newest())):  # it has all the settings
        configs = []
    with redirect_stdout(io.StringIO()):  # the run's own train.log keeps its plan
        pretrain_within(host, [*configs, settings], inputs.source.python_data, folder, world)
    return read_weights(folder)


def _dataset(inputs: Inputs) -> dict[str, Any]:
    defaults, given = DatasetSettings().model_dump(), inputs.source.settings.model_dump()
    stated = {key: value for key, value in given.items() if value != defaults[key]}
    if inputs.images.manifest.is_multilabel:  # pretraining reads the cell `a|b` as one class
        stated.pop("classes", None)
    return stated | {"valid_size": 0}
