"""Reads feature files: those of `extract`, and any others with `features` and `targets`."""

import csv
import io
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.eval_data import EvalData, group_numbers
from feature_eval.core.head import Head
from feature_eval.core.leakage import Identities
from feature_eval.core.tasks.kinds import Classification, Regression
from feature_eval.core.tasks.task import Columns, Task
from simclr.config.dataset import DatasetSettings
from simclr.data import WORDS, resembles
from simclr.features import FixedFeatures
from simclr.io.console import some
from simclr.io.errors import UserError, first_line
from simclr.io.files import read_text, unescape_formula
from simclr.io.tensor_files import check_version, load_tensors
from simclr.labels import SEPARATOR
from simclr.manifest import hash64


class FeatureFile(NamedTuple):
    """One split's features, and what its file records about each image."""

    features: Tensor  # [N, D], memory-mapped
    targets: np.ndarray
    task: Task
    encoder: str | None  # a fingerprint of the encoder, in the files of `extract`
    groups: list[str]  # "" for an image without one
    bags: list[str]  # what `level=group` pools, which is the groups unless the file says otherwise
    source: str | None  # a fingerprint of the images, equal in the files of one `extract`
    identities: Identities
    pretrained: np.ndarray | None  # whether the encoder saw each image without its label
    widths: tuple[int, ...]  # the number of features of each encoder, if several were joined


def place_columns(groups: list[str] | None, positions: np.ndarray | Tensor | None) -> Columns:
    """The columns `group`, `x` and `y` of a list of images, as far as they are known."""
    if groups is None or positions is None:
        return {} if groups is None else {"group": groups}
    x, y = (list(map(_coordinate, each)) for each in positions.T.tolist())
    return {"group": groups, "x": x, "y": y}


def _coordinate(value: float) -> float | str:
    return "" if np.isnan(value) else int(value) if value.is_integer() else value


def open_feature_files(
    train_path: Path | None,
    test_path: Path,
    kind: type[Task],
    settings: DatasetSettings,
    head: Head | None,
    head_knows_labels: bool = False,
) -> tuple[FixedFeatures, EvalData]:
    """Opens a training and a test file as one source, with the training file's rows first.

    Without a training file, the data is opened to score `head`. With `head_knows_labels`, folds
    hold out none of the labels that `head` was fitted on.
    """
    uses_groups = settings.groups != "none"
    test = read_features(test_path, kind, uses_groups)
    if train_path:
        train = read_features(train_path, kind, uses_groups)
        _check_pair(train, test, f"{train_path} and {test_path}")
        sets = [name for name in train.task.classes if SEPARATOR in name]
        if sets and kind is Classification and settings.label_separator != "none":
            raise UserError(
                f"{train_path} has labels such as {sets[0]}, which list several classes. Set "
                "task=multilabel, or dataset.label_separator=none if that is the name of one."
            )
    else:
        no_images = Identities(*(column[:0] for column in test.identities))
        train = test._replace(targets=test.targets[:0], groups=[], bags=[], identities=no_images)
    files, count = (train, test), len(train.targets)
    task = kind(list(dict.fromkeys(train.task.classes + test.task.classes)))
    targets = np.concatenate([task.convert_targets(file.targets, file.task) for file in files])
    rows, labelled = np.arange(len(targets)), np.flatnonzero(task.is_labelled(targets))
    if not (labelled >= count).any():
        raise UserError(f"{test_path} has no labels. Extract the features of labelled images.")
    identities = _joined_identities(train, test)
    with_head = identities.seen_by(head.history) if head else identities
    data = EvalData(
        task,
        targets,
        train=labelled[labelled < count],
        valid=rows[:0],
        test=labelled[labelled >= count],
        unlabeled=np.setdiff1d(rows[:count], labelled),
        groups=group_numbers(train.groups + test.groups),
        bag_names=train.bags + test.bags,
        identities=with_head,
        encoder_saw_label=(with_head if head_knows_labels else identities).model_saw_label,
        is_pretrained=None if test.pretrained is None else np.pad(test.pretrained, (count, 0)),
        has_pixels=bool(test.source),
    )
    data = data.checked("evaluate") if train_path else data.checked("score", head)
    blocks = [(rows[:count], train.features), (rows[count:], test.features)]
    return FixedFeatures(blocks, train.widths or (train.features.shape[1],)), data


def _joined_identities(train: FeatureFile, test: FeatureFile) -> Identities:
    """Concatenates the identities. Files from different sources are compared by sketches."""
    first, second = train.identities, test.identities
    if train.source != test.source:
        second = second._replace(resembles_fitted=resembles(second.sketches, first.sketches))
    return Identities(*map(np.concatenate, zip(first, second, strict=True)))


def _check_pair(train: FeatureFile, test: FeatureFile, both: str) -> None:
    first, second = train.features.shape[1], test.features.shape[1]
    if first != second:
        raise UserError(
            f"{both} have {first} features a row and {second}. Extract both with one encoder."
        )
    if train.encoder and test.encoder and train.encoder != test.encoder:
        raise UserError(
            f"{both} come from different weights or preprocessing. Extract both with one encoder."
        )
    ours, theirs = set(train.task.classes), set(test.task.classes)
    if ours and theirs and not ours & theirs:
        raise UserError(
            f"{both} have no class in common. Give both the same `classes`, or neither."
        )
    if divided := sorted(set(train.groups) & set(test.groups) - {""}):
        raise UserError(
            f"{both} share the groups {some(divided)}, which would inflate the score. Move each "
            "group into one file. If only their names are alike, set dataset.groups=none."
        )


def read_features(path: Path, kind: type[Task], uses_groups: bool = True) -> FeatureFile:
    is_numpy = path.suffix in (".npy", ".npz")
    content = _read_numpy(path) if is_numpy else load_tensors(path, True)
    if not isinstance(content, Mapping) or not {"features", "targets"} <= content.keys():
        raise UserError(f"{path} lacks `features` or `targets`. Save both, under those names.")
    check_version(content, path)
    try:
        features = torch.as_tensor(content["features"]).detach()
        targets = content["targets"]
        targets = np.asarray(targets.detach().numpy() if torch.is_tensor(targets) else targets)
        if targets.dtype.kind not in "biufSU":
            raise TypeError("the targets are not all numbers or all names")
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
    targets = targets.astype(str) if targets.dtype.kind == "S" else targets
    task, targets = kind.from_values(targets, names, str(path))
    grouping = content if uses_groups else {}
    groups = _group_names(grouping.get("groups"), [""] * len(targets), path)
    bags = _group_names(grouping.get("bags"), groups, path)
    pretrained = None if content.get("pretrained") is None else np.asarray(content["pretrained"])
    encoder, widths = content.get("encoder"), tuple(content.get("widths", ()))
    about = content.get("source"), _identities_in(content, features), pretrained, widths
    return FeatureFile(features, targets, task, encoder, groups, bags, *about)


def _identities_in(content: Mapping[str, Any], features: Tensor) -> Identities:
    """Reads the images' identities. Without digests, equal features count as equal images."""
    if (digests := content.get("digests")) is None:
        rows = (row for piece in features.split(4096) for row in piece.float().numpy())
        digests = np.fromiter((hash64(row.tobytes()) for row in rows), np.uint64).view(np.int64)
    digests = np.asarray(digests)
    pixels = np.asarray(content.get("pixel_digests", digests))
    sketches = np.asarray(content.get("sketches", np.zeros((len(digests), WORDS), np.int64)))
    families = np.asarray(content.get("families", pixels))
    identities = Identities.of(families, np.stack([digests, pixels], axis=1), sketches)
    return identities._replace(is_fitted=np.asarray(content.get("fitted", identities.is_fitted)))


def _group_names(groups: Any, default: list[str], path: Path) -> list[str]:
    if groups is None:
        return default
    groups = groups.tolist() if isinstance(groups, Tensor | np.ndarray) else groups
    if not isinstance(groups, list | tuple) or len(groups) != len(default):
        raise UserError(
            f"`groups` in {path} is not a number or a str for each row. Save it so, or set "
            "dataset.groups=none to do without."
        )
    return ["" if name is None or name != name else str(name) for name in groups]


def _read_numpy(path: Path) -> dict[str, Any]:
    try:
        content = np.load(path, mmap_mode="c", allow_pickle=False)
        if not isinstance(content, np.ndarray):
            found = {x: content[x] for x in ("features", "targets", "classes") if x in content}
            if "groups" in content:
                found["groups"] = []
                with suppress(ValueError):  # an object array, which would need pickle
                    found["groups"] = content["groups"]
            return found
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"cannot read {path}: {first_line(error)}. Check the file.") from error
    table = path.with_suffix(".csv")
    rows = list(csv.reader(io.StringIO(read_text(table), newline=""))) if table.is_file() else []
    is_table = len(set(map(len, rows))) == 1 and set(rows[0][2:]) <= {"group", "x", "y", "bag"}
    if not is_table or rows[0][:2] not in (["path", "label"], ["path", "target"]):
        raise UserError(
            f"{path} needs {table.name} beside it, as extract writes it: the header path,label "
            "or path,target, perhaps with group, x, y and bag after it, then those cells for each "
            "row of features."
        )
    columns = {name: list(map(unescape_formula, cells)) for name, *cells in zip(*rows, strict=True)}
    targets = np.array(columns[rows[0][1]], str)
    if "target" in columns:
        targets = Regression.from_values(targets, [], str(table))[1]
    places = {"groups": columns.get("group"), "bags": columns.get("bag")}
    return {"features": content, "targets": targets, **places}
