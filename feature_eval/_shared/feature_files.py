"""Feature files: ours, and any with `features` and `targets`."""

import csv
import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from feature_eval._shared.spreadsheet import as_written, write_csv
from feature_eval._tasks import Numbers, Task
from simclr._interface.commands import UserError, atomic, first_line, read_text
from simclr._interface.encoders import FORMAT, check_version, load_tensors, save_tensors


class FeatureFile(NamedTuple):
    features: Tensor  # [N, D], memory-mapped
    targets: np.ndarray
    task: Task
    encoder: str | None  # tells apart the encoders that wrote our files
    groups: list[str] | None
    contents: np.ndarray | None  # [N, 2] digests
    is_fitted_on: np.ndarray  # whether the encoder was trained on each image's label
    is_pretrained_on: np.ndarray | None
    widths: tuple[int, ...]  # of each encoder, if several were joined


def paths_for(stem: Path, form: str) -> list[Path]:
    return [stem.with_suffix(suffix) for suffix in ((".pt",) if form == "pt" else (".npy", ".csv"))]


def write_features(paths: list[Path], content: dict[str, Any], task: Task) -> None:
    if paths[0].suffix == ".pt":
        save_tensors(FORMAT | content, paths[0])
        return
    with atomic(paths[0]) as draft, draft.open("wb") as file:
        np.save(file, content["features"].numpy())
    cells = task.cells(content["targets"].numpy())
    write_csv(paths[1], ["path", task.column], zip(content["paths"], cells, strict=True))


def read_features(path: Path, kind: type[Task]) -> FeatureFile:
    content = _read_numpy(path) if path.suffix in (".npy", ".npz") else load_tensors(path, True)
    if not isinstance(content, Mapping) or not {"features", "targets"} <= content.keys():
        raise UserError(f"{path} lacks `features` or `targets`. Save both, under those names.")
    check_version(content, path)
    try:
        features, targets = (
            torch.as_tensor(content["features"]).detach(),
            _array(content["targets"]),
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{path}: {first_line(error)}. Save plain numeric arrays.") from error
    if features.ndim != 2 or not features.numel() or targets.shape not in _columns(len(features)):
        raise UserError(
            f"{path} has features of shape {list(features.shape)} and targets of shape "
            f"{list(targets.shape)}. They must be [N, D] and [N], with N at least 1."
        )
    if not all(piece.isfinite().all() for piece in features.split(4096)):
        raise UserError(f"{path} has features that are NaN or infinite. Extract them again.")
    names = [] if content.get("classes") is None else list(map(str, content["classes"]))
    task, targets = kind.of_values(targets.ravel(), names, str(path))
    groups = list(content["groups"]) if content.get("groups") is not None else None
    digests, pixel_digests, fitted, pretrained = (
        None if content.get(key) is None else np.asarray(content[key])
        for key in ("digests", "pixel_digests", "fitted", "pretrained")
    )
    contents = None
    if digests is not None:
        contents = np.stack([digests, digests if pixel_digests is None else pixel_digests], axis=1)
    fitted = np.zeros(len(targets), bool) if fitted is None else fitted
    encoder, widths = content.get("encoder"), tuple(content.get("widths", ()))
    return FeatureFile(
        features, targets, task, encoder, groups, contents, fitted, pretrained, widths
    )


def _array(values: Any) -> np.ndarray:
    array = values.detach().numpy() if isinstance(values, Tensor) else np.asarray(values)
    if array.dtype.kind not in "biufSU":
        raise TypeError("the targets are not all numbers or all names")
    return array.astype(str) if array.dtype.kind == "S" else array


def _columns(count: int) -> tuple[tuple[int, ...], ...]:
    return (count,), (count, 1)


def _read_numpy(path: Path) -> dict[str, Any]:
    try:
        content = np.load(path, mmap_mode="c", allow_pickle=False)
        if not isinstance(content, np.ndarray):
            return {
                key: content[key] for key in ("features", "targets", "classes") if key in content
            }
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"cannot read {path}: {first_line(error)}. Check the file.") from error
    table = path.with_suffix(".csv")
    rows = list(csv.reader(io.StringIO(read_text(table), newline=""))) if table.is_file() else []
    if rows[:1] not in ([["path", "label"]], [["path", "target"]]) or set(map(len, rows)) != {2}:
        raise UserError(
            f"{path} needs {table.name} beside it, as extract writes it: the header path,label "
            "or path,target, then those two cells for each row of features."
        )
    cells = np.array([as_written(row[1]) for row in rows[1:]], str)
    if rows[0][1] == "label":
        return {"features": content, "targets": cells}
    return {"features": content, "targets": Numbers.of_values(cells, [], str(table))[1]}
