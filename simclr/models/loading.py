"""Opens whatever `--ckpt` and `fine_tune_from` may name."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from simclr.config.dataset import DatasetSettings
from simclr.config.layers import from_python, load_settings
from simclr.config.schema import CommonSettings
from simclr.data.auto_preprocessing import PREPROCESSING_KEYS, with_settings
from simclr.io.console import notice
from simclr.io.errors import UserError
from simclr.io.run_folder import RUNS, RunFolder
from simclr.io.tensor_files import is_simclr_file, load_tensors
from simclr.models.adaptation import adapt_to_bands, members_for_bands
from simclr.models.architecture import is_hub_name
from simclr.models.encoder import Encoder
from simclr.models.foreign.reader import read_foreign
from simclr.models.hub import CONFIG, read_hub, read_library_folder
from simclr.models.joined import check_bands
from simclr.models.weights import (
    LOADING,
    Weights,
    read_description,
    read_tensor_file,
    sidecar_of,
    with_description,
)


def load_encoder(
    ckpt: str | os.PathLike[str], *, model: nn.Module | None = None, **preprocessing: Any
) -> Encoder:
    """Loads a backbone in eval mode. Keywords such as `input_shape` replace its preprocessing.

    `model` is a module of your own, which is filled with the weights.
    """
    settings = preprocessing_settings(preprocessing)
    return Encoder(replace(adjusted(read_weights(ckpt), settings), module=model))


def preprocessing_settings(keywords: dict[str, Any]) -> DatasetSettings:
    """The settings that a loading function's keywords state."""
    if unknown := keywords.keys() - set(PREPROCESSING_KEYS):
        raise UserError(f"{min(unknown)} is not one of {', '.join(PREPROCESSING_KEYS)}.")
    return load_settings(CommonSettings, [from_python({"dataset": keywords})]).dataset


def adjusted(weights: Weights, settings: DatasetSettings) -> Weights:
    """Applies the preprocessing that the settings state, and says what is still assumed."""
    if weights.parts:
        return _adjusted_members(weights, settings)
    if settings.bands != "auto":
        weights = adapt_to_bands(weights, tuple(settings.bands))
    bands = weights.architecture.bands
    if settings.input_shape != "auto" and settings.input_shape[2] != bands:
        raise UserError(
            f"{weights.origin} takes {bands} bands, but dataset.input_shape has "
            f"{settings.input_shape[2]}. End it with {bands}, or name the bands to use as "
            "dataset.bands. RGB weights can be trained on more, with red, green and blue first."
        )
    preprocessing = with_settings(weights.preprocessing, settings)
    if weights.assumed:
        notice(
            f"{weights.origin} looks like {weights.architecture}. It does not state its "
            f"preprocessing, so this is assumed: {preprocessing}. To change it, set "
            "dataset.input_shape, dataset.center_crop, dataset.mean and dataset.std."
        )
    return replace(weights, preprocessing=preprocessing, assumed=False)


def _adjusted_members(weights: Weights, settings: DatasetSettings) -> Weights:
    chosen = () if settings.bands == "auto" else tuple(settings.bands)
    takes = iter(members_for_bands(chosen, weights.members()))
    without = settings.updated(bands="auto")
    weights = weights.mapped(lambda each: adjusted(each, settings if next(takes) else without))
    check_bands([part.preprocessing for part in weights.parts])
    return weights


def read_weights(ckpt: str | os.PathLike[str] | Encoder) -> Weights:
    """Reads a run, a file, a model library's folder or a hub's model, or several joined by +."""
    if isinstance(ckpt, Encoder):
        return ckpt._weights()
    with LOADING:
        return _read_named(ckpt)


def _read_named(ckpt: str | os.PathLike[str]) -> Weights:
    if len(names := joined_names(os.fspath(ckpt))) > 1:
        return Weights.joined([read_weights(name) for name in names])
    if is_hub_name(str(ckpt)):
        return read_hub(str(ckpt))
    path = locate(ckpt)
    if (path / CONFIG).is_file() and not RunFolder.around(path):
        return read_library_folder(path)
    path, content = read_content(path)
    if is_simclr_file(content):
        return Weights.from_content(content, str(path))
    weights = read_foreign(content, path)
    description = read_description(sidecar_of(path))
    return with_description(weights, description) if description else weights


def joined_names(ckpt: str) -> list[str]:
    """The names in `a+b`. A + that is part of an existing path splits nothing."""
    pieces = ckpt.split("+")
    for count in range(len(pieces), 0, -1):
        first = "+".join(pieces[:count])
        if count == 1 or os.path.exists(os.path.expanduser(first)) or os.path.exists(RUNS / first):
            break
    rest = joined_names("+".join(pieces[count:])) if count < len(pieces) else []
    if rest and not all([first, *rest]):
        raise UserError(f"{ckpt} lacks an encoder on one side of a +. Write it as a+b.")
    return [first, *rest]


def read_content(path: Path) -> tuple[Path, Any]:
    """The file that a path stands for, and what it holds."""
    with LOADING:
        return _read_folder(RunFolder(path)) if path.is_dir() else (path, read_tensor_file(path))


def locate(ckpt: str | os.PathLike[str]) -> Path:
    """The file or folder that a `--ckpt` names, here or under runs/."""
    for path in (Path(ckpt).expanduser(), RUNS / ckpt):
        if os.fspath(ckpt) and path.exists():
            return path
    raise UserError(
        f"there are no weights at {ckpt}, nor at {RUNS / ckpt}. Give a run folder, a weights "
        "file, a transformers folder, hf:NAME or timm:NAME."
    )


def _read_folder(run: RunFolder) -> tuple[Path, Any]:
    for path in (run.encoder, run.model):
        if path.is_file():
            return path, load_tensors(path)
    if found := run.checkpoints.newest():
        notice(f"{run.path} is unfinished; using its checkpoint of step {found[1]['step']:,}")
        return found
    for path in (run.checkpoints.folder / "model.pth", run.path / "model.pth"):
        if path.is_file():
            return path, load_tensors(path)
    raise UserError(
        f"{run.path} holds no encoder.pt, model.pt or checkpoint. Give a run that has saved one, "
        "or the weights file itself."
    )
