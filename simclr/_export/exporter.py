"""Writes an export, loads it again, and keeps it only if its features are the source's."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from simclr._config.layers import Layer, load_settings
from simclr._config.schema import CommonSettings
from simclr._console import notice, say, some
from simclr._errors import TrainingError, UserError
from simclr._export.formats import WRITERS
from simclr._export.onnx_graph import write_onnx
from simclr._export.predictor import Predictor, read_predictor
from simclr._files import atomic, refuse_existing, unwritable, write_json
from simclr._models.encoder import Encoder
from simclr._models.loading import adjusted, joined_names, read_weights
from simclr._models.weights import sidecar_of

_TOLERANCE = 1e-4  # of the largest feature
_WITH_SIDECAR = ("torchvision", "legacy")


def export(
    ckpt: str | os.PathLike[str] | Encoder, form: str, out: str | os.PathLike[str], layer: Layer
) -> None:
    settings = load_settings(CommonSettings, [layer])
    if form not in WRITERS:
        raise UserError(f"there is no format called {form}. Use {', '.join(WRITERS)}.")
    path = Path(out).expanduser()
    paths = [path, sidecar_of(path)] if form in _WITH_SIDECAR else [path]
    if len(set(paths)) < len(paths):
        raise UserError(f"{path} is where the preprocessing would go. End --out with .pth.")
    for each in paths:
        refuse_existing(each)
    weights = adjusted(read_weights(ckpt), settings.dataset)
    encoder, (height, width, bands) = Encoder(weights), weights.preprocessing.input_shape
    predictor = _predictor_for(weights.origin, form, isinstance(ckpt, Encoder))
    write = partial(write_onnx, predictor=predictor) if predictor else WRITERS[form]
    generator, worst = torch.Generator().manual_seed(settings.seed), 0.0
    with (_atomic_folder if form == "transformers" else atomic)(path) as draft, torch.no_grad():
        reloaded = write(weights, draft)
        for count in (1, 3):
            images = torch.rand(count, bands, height, width, generator=generator)
            expected = encoder(weights.preprocessing.normalise_(images.clone()))
            error = float((reloaded(images) - expected).abs().max())
            if not error <= _TOLERANCE * max(1.0, float(expected.abs().max())):
                raise TrainingError(
                    f"the {form} export's features differ from the source's by {error:.2g}, so it "
                    "was not kept. Try --format safetensors."
                )
            worst = max(worst, error)
    if form in _WITH_SIDECAR:
        description = weights.description()
        del description["head_shape"]
        write_json(sidecar_of(path), description)
    say(f"Wrote {' and '.join(map(str, paths))}.")
    say(f"Loaded again, it gives the source's features to within {worst:.1g}.")
    scaling = "The normalisation is built in" if form == "onnx" else "Normalise them as stated"
    say(f"It takes images in [0, 1]: {weights.preprocessing}. {scaling}.")
    if predictor:
        classes = f", of {some(predictor.classes, 10)}" if predictor.classes else ""
        say(f"Its outputs are `features` and `{predictor.output_name}`{classes}.")


def _predictor_for(origin: str, form: str, is_loaded: bool) -> Predictor | None:
    """The classifier that goes into the export. One that does not is named."""
    names = joined_names(origin)
    for name in names:
        if not (predictor := read_predictor(name)):
            continue
        if form != "onnx" or is_loaded or len(names) > 1:
            notice(
                f"the classifier in {name} is left out, and this is its encoder alone. To keep it, "
                "give that path by itself, with --format onnx"
            )
            continue
        if predictor.query is not None:
            notice(
                f"{name} was fitted on whole groups, so the export takes each batch for the "
                "images of one group, and gives one row of scores for it"
            )
        return predictor
    return None


@contextmanager
def _atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, which becomes `path` once all of it is safely on disk."""
    from safetensors import SafetensorError

    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        draft.mkdir(parents=True)
        yield draft
        for part in draft.iterdir():
            part.chmod(draft.stat().st_mode & 0o666)  # safetensors makes its files private
            with part.open("rb+") as file:
                os.fsync(file.fileno())
        draft.rename(path)
    except OSError as error:
        raise unwritable(path, error) from error
    except SafetensorError as error:  # how it reports a full disk
        raise unwritable(path, OSError(str(error))) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
