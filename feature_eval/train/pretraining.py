"""SimCLR pretraining as a stage of another command, on its images and without its test split."""

import io
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from feature_eval.core.inputs import Inputs
from simclr.config.dataset import DatasetSettings
from simclr.config.schema import CommonSettings
from simclr.engine.distributed import World
from simclr.io.console import notice
from simclr.io.run_folder import RunFolder
from simclr.models.loading import read_weights
from simclr.models.weights import Weights
from simclr.training.loop import pretrain_without

_OVERHEAD, _SHORTEST = 8.0, 2.0  # seconds to set a run up, and to train


def pretrain_for(
    inputs: Inputs,
    command: CommonSettings,
    recipe: list[Any],
    views: str,
    seconds: float,
    folder: Path,
    world: World,
) -> Weights:
    """Pretrains for about so many seconds, and resumes any run in the folder."""
    run, images = RunFolder(folder), inputs.images
    if world.on_rank_zero(run.encoder.exists):
        return read_weights(folder)
    notice(f"pretraining for {seconds:.0f} seconds, in {folder}")

    def minutes() -> float:
        begun = run.checkpoints.newest()
        return (
            begun[1]["requested"]["max_minutes"]
            if begun
            else max(_SHORTEST, seconds - _OVERHEAD) / 60
        )

    settings = command.model_dump(include={"device", "precision", "seed"}) | {
        "max_minutes": world.on_rank_zero(minutes),
        "dataset": _dataset(inputs),
        "monitor": {"enabled": False},  # its pictures and measures would take the time
        "checkpoint_every_n_minutes": 1,
    }
    height, width, _ = images.preprocessing.input_shape
    turned: list[Any] = (
        [] if views == "photos" else [views, {"augment.quarter_turns": height == width}]
    )
    configs, made_test = [*recipe, *turned, settings], images.names(images.splits.made_test)
    with redirect_stdout(io.StringIO()):  # the run's own train.log keeps its plan
        pretrain_without(made_test, configs, inputs.source.python_data, folder, world)
    return read_weights(folder)


def _dataset(inputs: Inputs) -> dict[str, Any]:
    usual, given = DatasetSettings().model_dump(), inputs.source.settings.model_dump()
    stated = {key: value for key, value in given.items() if value != usual[key]}
    if inputs.images.manifest.is_multilabel:  # to pretraining, `a|b` is one class
        stated.pop("classes", None)
    return stated | {"valid_size": 0}
