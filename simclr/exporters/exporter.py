"""Writes an export, loads it again, and keeps it only if its features are the source's."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from simclr.exporters.formats import WRITERS, Reloaded
from simclr.exporters.onnx_graph import write_onnx
from simclr.io.console import notice, say
from simclr.io.errors import TrainingError, UserError
from simclr.io.files import refuse_existing, unwritable
from simclr.models.encoder import Encoder
from simclr.models.weights import Weights
from simclr.preprocessing import Preprocessing

_TOLERANCE = 1e-4  # of the largest feature


@torch.no_grad()
def write_export(
    weights: Weights,
    form: str,
    path: Path,
    head: nn.Module | None = None,
    metadata: Mapping[str, str] | None = None,
    rewrite: Callable[[Path], str] | None = None,
) -> None:
    """Writes and checks one of the formats, and says how to use it.

    ONNX also takes a `head`, which maps features to a dict of further outputs, and `metadata`.
    `rewrite` may change the checked file, and then says how it compares.
    """
    if form not in (*WRITERS, "onnx"):
        raise UserError(f"there is no format called {form}. Use {', '.join(WRITERS)} or onnx.")
    refuse_existing(path)
    encoder = Encoder(weights)
    with _draft_beside(path) as draft:
        if form == "onnx":
            pairs = write_onnx(weights, draft, head, metadata or {})
        else:
            pairs = _features_of_both(WRITERS[form](weights, draft), encoder)
        error = _largest_error(pairs, form)
        compared = f"Loaded again, it gives the source's features to within {error:.1g}."
        compared = rewrite(draft) if rewrite else compared
        written = [path.with_name(file.name) for file in sorted(draft.parent.iterdir())]
    say(f"Wrote {' and '.join(map(str, written))}.")
    say(compared)
    if form == "onnx":
        _describe_onnx_input(weights.preprocessing)
    else:
        say(f"It takes images in [0, 1]: {weights.preprocessing}. Normalise them as stated.")
    if len(weights.history.fitted_on):
        notice(
            "an export does not list the images that it was trained on, so they cannot be kept "
            f"out of its test scores. Evaluate {weights.origin} itself"
        )


def _features_of_both(reloaded: Reloaded, encoder: Encoder) -> Iterator[tuple[Tensor, Tensor]]:
    height, width, bands = encoder.preprocessing.input_shape
    generator = torch.Generator().manual_seed(0)
    for count in (1, 3):
        images = torch.randn(count, bands, height, width, generator=generator)
        yield reloaded(images), encoder(images)


def _largest_error(pairs: Iterable[tuple[Tensor, Tensor]], form: str) -> float:
    errors = []
    for found, expected in pairs:
        errors.append(float((found - expected).abs().max()))
        if not errors[-1] <= _TOLERANCE * max(1.0, float(expected.abs().max())):
            raise TrainingError(
                f"the {form} export's features differ from the source's by {errors[-1]:.2g}, so "
                "it was not kept. Try --format safetensors."
            )
    return max(errors)


def _describe_onnx_input(preprocessing: Preprocessing) -> None:
    say(
        "Give it `images` as they are decoded: float32 [N, C, H, W] in [0, 1], at any height and "
        "width. It resizes, crops and normalises them itself."
    )
    if preprocessing.bands:
        say(f"Give it all bands. It picks {', '.join(map(str, preprocessing.bands))}.")
    for kind, key in (("16-bit", "uint16_range"), ("floating-point", "float_range")):
        low, high = getattr(preprocessing, key)
        if (low, high) != getattr(Preprocessing, key):
            say(f"Scale {kind} images so that {low:g} is 0 and {high:g} is 1, and clip nothing.")
    if preprocessing.nodata not in ("auto", "none"):
        say("Fill pixels without data first, with the mean of the rest of their band.")


@contextmanager
def _draft_beside(path: Path) -> Iterator[Path]:
    """Yields a path of the same name in a hidden folder, whose files then move beside `path`."""
    folder = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        folder.mkdir(parents=True)
        yield folder / path.name
        for file in filter(Path.is_file, folder.rglob("*")):
            file.chmod(folder.stat().st_mode & 0o666)  # safetensors makes its files private
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())
        # The main file comes last, so it is never there without those that it needs.
        drafts = sorted(folder.iterdir(), key=lambda draft: draft.name == path.name)
        for draft in drafts:
            refuse_existing(path.with_name(draft.name))
        for draft in drafts:
            draft.rename(path.with_name(draft.name))
    except OSError as error:
        raise unwritable(path, error) from error
    except SafetensorError as error:  # how it reports a full disk
        raise unwritable(path, OSError(str(error))) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)
