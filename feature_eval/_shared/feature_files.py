"""Feature files: ours, and any with `features` and `targets`."""

import csv
import io
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from feature_eval._tasks import Numbers, Task
from simclr._console import warn
from simclr._errors import UserError, first_line
from simclr._files import atomic, read_text, unescape_formula, write_csv
from simclr._tensor_files import FORMAT, check_version, load_tensors, save_tensors

Contents = dict[str, dict[str, Any]]  # by split
Writers = dict[Path, Callable[[Path, Contents], None]]  # each writes its file to any path given
_PLACES: tuple[list[str], ...] = ([], ["group"], ["group", "x", "y"])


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


def place_columns(
    groups: Sequence[str] | None, positions: np.ndarray | None
) -> dict[str, Iterable[Any]]:
    """The last columns of a list of images, if they have groups."""
    if groups is None or positions is None:
        return {} if groups is None else {"group": groups}
    x, y = (map(_coordinate, each) for each in positions.T.tolist())
    return {"group": groups, "x": x, "y": y}


def _coordinate(value: float) -> float | str:
    return "" if np.isnan(value) else int(value) if value.is_integer() else value


def split_writers(form: str, folder: Path, splits: Iterable[str], task: Task) -> Writers:
    kinds: dict[str, Callable[..., None]] = {"npy": _write_array, "csv": partial(_write_list, task)}
    return {
        folder / f"{split}.{suffix}": partial(write, split)
        for split in splits
        for suffix, write in (kinds if form == "npy" else {"pt": _write_tensors}).items()
    }


def _write_tensors(split: str, path: Path, contents: Contents) -> None:
    save_tensors(FORMAT | contents[split], path)


def _write_array(split: str, path: Path, contents: Contents) -> None:
    with atomic(path) as draft, draft.open("wb") as file:
        np.save(file, contents[split]["features"].numpy())


def _write_list(task: Task, split: str, path: Path, contents: Contents) -> None:
    content = contents[split]
    positions = None if content["positions"] is None else content["positions"].numpy()
    columns = {"path": content["paths"], task.column: task.cells(content["targets"].numpy())}
    columns |= place_columns(content["groups"], positions)
    write_csv(path, list(columns), zip(*columns.values(), strict=True))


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
    are_rows = targets.ndim in (1, 2) and targets.shape[:1] == features.shape[:1]
    if features.ndim != 2 or not features.numel() or not are_rows:
        raise UserError(
            f"{path} has features of shape {list(features.shape)} and targets of shape "
            f"{list(targets.shape)}. They must be [N, D] and [N] or [N, classes], with N at "
            "least 1."
        )
    if not all(piece.isfinite().all() for piece in features.split(4096)):
        raise UserError(f"{path} has features that are NaN or infinite. Extract them again.")
    names = [] if content.get("classes") is None else list(map(str, content["classes"]))
    task, targets = kind.of_values(targets, names, str(path))
    groups = _group_names(content.get("groups"), len(targets), path)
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


def _group_names(groups: Any, count: int, path: Path) -> list[str] | None:
    if groups is None:
        return None
    groups = groups.tolist() if isinstance(groups, Tensor | np.ndarray) else groups
    if not isinstance(groups, list | tuple) or len(groups) != count:
        raise UserError(f"{path} has {count:,} rows, so `groups` must list as many names.")
    return ["" if name is None or name != name else str(name) for name in groups]


def _array(values: Any) -> np.ndarray:
    array = values.detach().numpy() if isinstance(values, Tensor) else np.asarray(values)
    if array.dtype.kind not in "biufSU":
        raise TypeError("the targets are not all numbers or all names")
    return array.astype(str) if array.dtype.kind == "S" else array


def _groups_in_npz(content: Any, targets: np.ndarray | None, path: Path) -> np.ndarray | None:
    """The first release passed over this key, so no file is refused for it."""
    if "groups" in content and targets is not None:
        with suppress(ValueError):  # Python objects, which only a pickle can hold
            if content["groups"].shape == targets.shape[:1]:
                return np.asarray(content["groups"])
        warn(f"the groups of {path} are not used. Save one for each row, as numbers or as str")
    return None


def _read_numpy(path: Path) -> dict[str, Any]:
    try:
        content = np.load(path, mmap_mode="c", allow_pickle=False)
        if not isinstance(content, np.ndarray):
            keys = ("features", "targets", "classes")
            found = {key: content[key] for key in keys if key in content}
            return found | {"groups": _groups_in_npz(content, found.get("targets"), path)}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"cannot read {path}: {first_line(error)}. Check the file.") from error
    table = path.with_suffix(".csv")
    rows = list(csv.reader(io.StringIO(read_text(table), newline=""))) if table.is_file() else []
    headers = [["path", column, *place] for column in ("label", "target") for place in _PLACES]
    if not rows or rows[0] not in headers or len(set(map(len, rows))) != 1:
        raise UserError(
            f"{path} needs {table.name} beside it, as extract writes it: the header path,label "
            "or path,target, perhaps with group or group,x,y after it, then those cells for each "
            "row of features."
        )
    columns = {name: list(map(unescape_formula, cells)) for name, *cells in zip(*rows, strict=True)}
    targets = np.array(columns[rows[0][1]], str)
    if "target" in columns:
        targets = Numbers.of_values(targets, [], str(table))[1]
    return {"features": content, "targets": targets, "groups": columns.get("group")}
