"""Reads anything that `--ckpt` and `fine_tune_from` accept."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from simclr.config.dataset import DatasetSettings
from simclr.config.layers import from_python, load_settings
from simclr.config.schema import CommonSettings
from simclr.data.auto_preprocessing import PREPROCESSING_KEYS, with_settings
from simclr.io.console import Note, print_notes
from simclr.io.errors import UserError
from simclr.io.run_folder import RUNS, RunFolder
from simclr.io.tensor_files import is_simclr_file, load_tensors
from simclr.models.architecture import is_hub_name
from simclr.models.band_selection import adapt_to_bands, members_for_bands
from simclr.models.encoder import Encoder
from simclr.models.export_files import (
    read_description,
    read_tensor_file,
    sidecar_of,
    with_description,
)
from simclr.models.foreign.reader import read_foreign
from simclr.models.hub import CONFIG, read_hub, read_library_folder
from simclr.models.joined import check_bands
from simclr.models.weights import LOADING, JoinedWeights, Weights


def load_encoder(
    ckpt: str | os.PathLike[str], *, model: nn.Module | None = None, **preprocessing: Any
) -> Encoder:
    """Loads a trained backbone together with its preprocessing.

    Loading never runs code from a file or a repository. Anything that has to be assumed, such as
    the normalisation of another tool's checkpoint, is printed to standard error.

    Args:
        ckpt: A run folder or its name under `runs/`, a weights file, a transformers or timm
            folder, `hf:OWNER/NAME`, `timm:NAME`, or several of these joined by `+`.
        model: For a run that trained your own module, an instance to load the weights into.
        **preprocessing: `dataset.*` settings that override the stored preprocessing, such as
            `input_shape`, `mean`, `std`, `center_crop`, `bands` or `uint16_range`.

    Returns:
        An `Encoder` on the CPU, in eval mode.

    Example:
        >>> encoder = simclr.load_encoder("hf:facebook/dinov2-small", input_shape=(112, 112, 3))
        >>> encoder.embed(["a.jpg", "b.jpg"]).shape
        torch.Size([2, 384])
    """
    settings = preprocessing_settings(preprocessing)
    weights = adjusted(read_weights(ckpt), settings)
    print_notes(weights.notes)
    return Encoder(replace(weights, module=model))


def preprocessing_settings(keywords: dict[str, Any]) -> DatasetSettings:
    """Validates the preprocessing keywords of `load_encoder` or `load_classifier`."""
    if unknown := keywords.keys() - set(PREPROCESSING_KEYS):
        raise UserError(f"{min(unknown)} is not one of {', '.join(PREPROCESSING_KEYS)}.")
    return load_settings(CommonSettings, [from_python({"dataset": keywords})]).dataset


def adjusted(weights: Weights, settings: DatasetSettings) -> Weights:
    """Overrides the preprocessing with the user's settings, and notes what is still assumed."""
    selected = () if settings.bands == "auto" else tuple(settings.bands)
    if isinstance(weights, JoinedWeights):
        applies = iter(members_for_bands(selected, weights.members()))
        without = settings.updated(bands="auto")
        joined = weights.mapped(lambda each: adjusted(each, settings if next(applies) else without))
        check_bands([member.preprocessing for member in joined.members()])
        return joined
    if selected:
        weights = adapt_to_bands(weights, selected)
    channels = weights.architecture.bands
    if settings.input_shape != "auto" and settings.input_shape[2] != channels:
        raise UserError(
            f"{weights.origin} takes {channels} channels, but dataset.input_shape has "
            f"{settings.input_shape[2]}. End it with {channels}, or select bands with "
            "dataset.bands. RGB weights can be trained on more bands: list red, green and blue "
            "first."
        )
    preprocessing = with_settings(weights.preprocessing, settings)
    if weights.is_preprocessing_assumed:
        weights = weights.with_note(
            f"{weights.origin} looks like {weights.architecture}. It does not state its "
            f"preprocessing, so this is assumed: {preprocessing}. To change it, set "
            "dataset.input_shape, dataset.center_crop, dataset.mean and dataset.std."
        )
    return replace(weights, preprocessing=preprocessing, is_preprocessing_assumed=False)


def read_weights(ckpt: str | os.PathLike[str] | Encoder) -> Weights:
    """Reads a run, a file, a library's folder, a hub model, or several of them joined by +."""
    if isinstance(ckpt, Encoder):
        return ckpt.current_weights()
    name = os.fspath(ckpt)
    if len(names := joined_names(name)) > 1:
        return Weights.joined([read_weights(each) for each in names])
    with LOADING:
        if is_hub_name(name):
            return read_hub(name)
        if ((path := _locate(name)) / CONFIG).is_file() and not RunFolder.around(path):
            return read_library_folder(path)
        path, content, notes = read_saved(name)
        if is_simclr_file(content):
            return replace(Weights.from_content(content, str(path)), notes=notes)
        weights = read_foreign(content, path)
        description = read_description(sidecar_of(path))
        return with_description(weights, description) if description else weights


def joined_names(ckpt: str) -> list[str]:
    """Splits `a+b` into its names. A + inside the path of an existing file is not a separator."""
    pieces = ckpt.split("+")
    for count in range(len(pieces), 0, -1):
        first = "+".join(pieces[:count])
        if count == 1 or os.path.exists(os.path.expanduser(first)) or os.path.exists(RUNS / first):
            break
    rest = joined_names("+".join(pieces[count:])) if count < len(pieces) else []
    if rest and not all([first, *rest]):
        raise UserError(f"{ckpt} lacks an encoder on one side of a +. Write it as a+b.")
    return [first, *rest]


class SavedFile(NamedTuple):
    path: Path
    content: Any
    notes: tuple[Note, ...] = ()


def read_saved(ckpt: str) -> SavedFile:
    """Loads the file that a `--ckpt` names. The content is {} for a hub model or for `a+b`."""
    if is_hub_name(ckpt) or len(joined_names(ckpt)) > 1:
        return SavedFile(Path(ckpt), {})
    path = _locate(ckpt)
    with LOADING:
        if path.is_dir():
            return _read_run(RunFolder(path))
        return SavedFile(path, read_tensor_file(path))


def _locate(ckpt: str) -> Path:
    """Finds a file or folder, first as given and then under runs/."""
    for path in (Path(ckpt).expanduser(), RUNS / ckpt):
        if ckpt and path.exists():
            return path
    raise UserError(
        f"there are no weights at {ckpt}, nor at {RUNS / ckpt}. Give a run folder, a weights "
        "file, a transformers folder, hf:NAME or timm:NAME."
    )


def _read_run(run: RunFolder) -> SavedFile:
    for path in (run.encoder, run.model):
        if path.is_file():
            return SavedFile(path, load_tensors(path))
    if found := run.checkpoints.newest():
        text = f"{run.path} is unfinished; using its checkpoint of step {found[1]['step']:,}"
        return SavedFile(*found, (Note(text),))
    for path in (run.checkpoints.folder / "model.pth", run.path / "model.pth"):  # sthalles/SimCLR
        if path.is_file():
            return SavedFile(path, load_tensors(path))
    raise UserError(
        f"{run.path} holds no encoder.pt, model.pt or checkpoint. Give a run that has saved one, "
        "or the weights file itself."
    )
