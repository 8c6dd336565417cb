"""Writes an export, loads it again, and keeps it only if its features match the source's."""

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

_TOLERANCE = 1e-4  # relative to the largest feature


@torch.no_grad()
def write_export(
    weights: Weights,
    form: str,
    path: Path,
    head: nn.Module | None = None,
    metadata: Mapping[str, str] | None = None,
    rewrite: Callable[[Path], str] | None = None,
) -> None:
    """Writes an export, checks it, and prints how to use it.

    ONNX also takes a `head`, which maps features to a dict of further outputs, and `metadata`.
    `rewrite` may change the file after the check, and returns a comparison to print.
    """
    if form not in (*WRITERS, "onnx"):
        raise UserError(f"there is no format called {form}. Use {', '.join(WRITERS)} or onnx.")
    refuse_existing(path)
    encoder = Encoder(weights)  # this also refuses an input size that the network cannot take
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
            "an export does not list the images that it was trained on, so they cannot be excluded "
            f"from its test scores. To measure accuracy, evaluate {weights.origin} itself"
        )


def _features_of_both(reloaded: Reloaded, encoder: Encoder) -> Iterator[tuple[Tensor, Tensor]]:
    height, width, channels = encoder.preprocessing.input_shape
    generator = torch.Generator().manual_seed(0)
    for count in (1, 3):
        images = torch.randn(count, channels, height, width, generator=generator)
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
        say(f"Give it all bands. It selects {', '.join(map(str, preprocessing.bands))}.")
    for kind, key in (("16-bit", "uint16_range"), ("floating-point", "float_range")):
        low, high = getattr(preprocessing, key)
        if (low, high) != getattr(Preprocessing, key):
            say(f"Scale {kind} images so that {low:g} is 0 and {high:g} is 1, and clip nothing.")
    if preprocessing.nodata not in ("auto", "none"):
        say("Fill pixels without data first, with the mean of the rest of their band.")


@contextmanager
def _draft_beside(path: Path) -> Iterator[Path]:
    """Yields a path in a hidden folder. On success, that folder's files move next to `path`."""
    folder = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        folder.mkdir(parents=True)
        yield folder / path.name
        for file in filter(Path.is_file, folder.rglob("*")):
            file.chmod(folder.stat().st_mode & 0o666)  # safetensors makes its files private
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())
        # The main file moves last, so that it never exists without the files that it needs.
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
