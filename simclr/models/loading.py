"""Reads anything that `--ckpt` and `fine_tune_from` accept, and applies the user's settings."""

import json
import os
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from simclr.config.dataset import DatasetSettings
from simclr.config.layers import from_python, load_settings
from simclr.config.schema import CommonSettings
from simclr.data.auto_preprocessing import PREPROCESSING_KEYS, with_settings
from simclr.images.raw_image import listed
from simclr.io.console import Note, print_notes
from simclr.io.errors import UserError
from simclr.io.run_folder import RUNS, RunFolder
from simclr.io.tensor_files import is_simclr_file, load_tensors
from simclr.models.architecture import JOINED, is_hub_name
from simclr.models.backbones import build_backbone
from simclr.models.encoder import Encoder
from simclr.models.foreign import read_foreign
from simclr.models.hub import CONFIG, read_hub, read_library_folder
from simclr.models.inspection import State, differences
from simclr.models.joined import check_bands
from simclr.models.weights import LOADING, Weights, read_description, read_tensor_file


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
    if weights.architecture.base_model == JOINED:
        # The bands go to the members that can take so many, preferring those without a selection.
        members = weights.members()
        counts = [each.architecture.bands for each in members]
        fits = np.array([count == len(selected) or count == 3 < len(selected) for count in counts])
        is_free = fits & [not each.preprocessing.bands for each in members]
        applies = iter(next(filter(any, (is_free, fits)), [True] * len(counts)))
        without = settings.updated(bands="auto")
        joined = weights.mapped(lambda each: adjusted(each, settings if next(applies) else without))
        check_bands([member.preprocessing for member in joined.members()])
        return joined
    if selected:
        weights = _adapt_to_bands(weights, selected)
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
        description = read_description(path.with_suffix(".json"))
        return weights.described_by(description) if description else weights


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


def _adapt_to_bands(weights: Weights, selected: tuple[int, ...]) -> Weights:
    """Makes the encoder read these bands. Extra bands get zero filters in its first layer."""
    current, channels = weights.preprocessing.bands, weights.architecture.bands
    if len(selected) > channels >= 3 and not weights.architecture.is_custom:
        places = list(range(channels))
        # Bands that it already reads keep their filters, wherever they are in the new list.
        if current and len(set(current)) == channels and set(current) <= set(selected):
            places = [selected.index(band) for band in current]
        weights = weights.with_note(
            f"{weights.origin} takes the bands {listed([selected[at] for at in places])} as its "
            f"{'red, green and blue' if channels == 3 else 'original channels'}. The filters for "
            f"the other {len(selected) - channels} start at zero, so those bands have no effect "
            "until the encoder is trained"
        )
        weights = _with_more_channels(weights, places, len(selected))
    elif len(selected) != channels and {len(selected), channels} != {1, 3}:
        raise UserError(
            f"{weights.origin} takes {channels} bands, but dataset.bands names {len(selected)}. "
            f"Name {channels}, or leave it out."
        )
    preprocessing = replace(weights.preprocessing, bands=selected)
    is_unscaled = weights.is_unscaled or not current
    return replace(weights, preprocessing=preprocessing, is_unscaled=is_unscaled)


@torch.no_grad()
def _with_more_channels(weights: Weights, places: list[int], count: int) -> Weights:
    """Widens the input to `count` channels, of which the original ones are at `places`."""
    config, old = weights.architecture.config, weights.preprocessing
    if config and weights.architecture.is_transformers:
        config = json.dumps(json.loads(config) | {"num_channels": count}, sort_keys=True)
    architecture = replace(weights.architecture, bands=count, config=config)
    with torch.random.fork_rng(devices=[]):
        blank = build_backbone(architecture)[0].state_dict()
    state = State(weights.backbone)
    for key in differences(blank, state)["of another shape"]:
        if state[key].ndim < 2 or blank[key].shape[1] != count:
            raise UserError(
                f"{weights.architecture} has no separate filter for each band, so bands cannot be "
                f"added. Name {len(places)} in dataset.bands, or start from a ResNet or a ViT."
            )
        filters = torch.zeros_like(blank[key])
        filters[:, places] = state[key].to(filters)
        state[key] = filters

    def padded(values: tuple[float, ...]) -> tuple[float, ...]:
        known = dict(zip(places, values, strict=True))
        return tuple(known.get(band, round(fmean(values), 5)) for band in range(count))

    shape = (*old.input_shape[:2], count)
    preprocessing = replace(old, input_shape=shape, mean=padded(old.mean), std=padded(old.std))
    wide = replace(
        weights, architecture=architecture, preprocessing=preprocessing, backbone=state, start=None
    )
    before, after = (each.build()[0].eval() for each in (weights, wide))
    image = wide.example_for(after)[:1]
    expected = before(image[:, places])
    if (after(image) - expected).abs().max() <= 1e-3 * expected.abs().max():
        return wide
    return wide.with_note(
        f"{weights.architecture} standardises its filters, so adding bands changes its features "
        "even before training",
        is_warning=True,
    )
