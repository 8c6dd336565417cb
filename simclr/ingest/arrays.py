"""Images held as arrays: .npy and .npz files, and arrays or Datasets from Python."""

import zipfile
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from simclr.ingest.groups import group_noun
from simclr.ingest.labels import LabelSets
from simclr.ingest.split_names import (
    SPLIT_WORDS,
    parse_name,
    splits_of_names,
    splits_of_words,
)
from simclr.io.console import notice, some
from simclr.io.errors import UserError, first_line
from simclr.manifest import Manifest, labels_or_targets, member_stamps

_IMAGE_KEYS = ("images", "image", "imgs", "x", "data", "arr_0")
_LABEL_KEYS = ("labels", "label", "y", "targets", "target")
_NPZ_SPLITS = [word for word in SPLIT_WORDS if word != "pred"]  # y_pred holds no images


class Part(NamedTuple):
    """The images of one split, with their labels."""

    split: str  # "" in a source without splits
    images: Any
    labels: Any = None
    groups: Mapping[str, Any] = {}  # an id for each image, by the name of its array


class JoinedReader:
    """Reads several arrays or Datasets as one."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts, self._starts = parts, [0, *accumulate(map(len, parts))]

    def __getitem__(self, row: int) -> Any:
        part = bisect_right(self._starts, row) - 1
        return image_and_label(self._parts[part][row - self._starts[part]])[0]


def image_and_label(item: Any) -> tuple[Any, Any]:
    """Unpacks a Dataset's item: an image, a tuple that starts with one, or a dict."""
    if isinstance(item, Mapping):
        image = next((item[key] for key in (*_IMAGE_KEYS, "img") if key in item), None)
        return image, next((item[key] for key in _LABEL_KEYS if key in item), None)
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def manifest_of_parts(parts: Sequence[Part], origin: str, file: Path | None = None) -> Manifest:
    names, splits, values = [], list[str](), []
    for part in parts:
        shape = getattr(part.images, "shape", None)
        if isinstance(part.images, np.ndarray | torch.Tensor) and len(shape or ()) not in (3, 4):
            raise UserError(
                f"{origin} has the shape {shape}. Images must be [N, H, W], [N, H, W, C] "
                "or [N, C, H, W]."
            )
        count = len(part.images)
        first = splits.count(part.split)  # two parts may make up one split
        names += [f"{part.split}/{first + row}".lstrip("/") for row in range(count)]
        splits += [part.split] * count
        values += _label_values(part.labels, count, origin)
    sets = hint = None
    if any(isinstance(value, list) for value in values):
        sets = LabelSets.of_lists([value if isinstance(value, list) else None for value in values])
        hint = f"{origin} has a row of 0 and 1 for each image. Set task=multilabel."
        values = [None if isinstance(value, list) else value for value in values]
    labels, targets = labels_or_targets(values)
    return Manifest(
        JoinedReader([part.images for part in parts]),
        names,
        member_stamps(file, len(names)) if file else None,
        labels=labels,
        targets=targets,
        splits=splits if any(splits) else None,
        label_hint=hint,
        in_memory=True,
        label_sets=sets,
        group_columns={
            title: [
                str(id_)
                for part in parts
                for id_ in part.groups.get(title, [""] * len(part.images))
            ]
            for part in parts
            for title in part.groups
        },
    )


def _label_values(labels: Any, count: int, origin: str) -> list[Any]:
    if labels is None:
        return [None] * count
    array = np.asarray(labels)
    if array.shape[:1] != (count,):
        raise UserError(
            f"{origin} has {count:,} images but labels of shape {array.shape}. Give one each."
        )
    if array.ndim == 2 and array.shape[1] > 1 and np.isin(array, (0, 1)).all():
        return list(array.astype(np.int8).tolist())
    if array.size != count:
        notice(f"{origin} has several labels for each image; they are not used")
        return [None] * count
    return list((array.astype(str) if array.dtype.kind == "S" else array).ravel().tolist())


def read_array_file(path: Path) -> Manifest:
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        parts = [Part("", content)] if isinstance(content, np.ndarray) else _npz_parts(content)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(
            f"cannot read {path}: {first_line(error)}. Save plain numeric arrays with NumPy."
        ) from error
    if not parts:
        raise UserError(
            f"{path} holds {', '.join(content)}. Name the arrays images and labels, "
            "or train_images, train_labels, test_images and so on."
        )
    manifest = manifest_of_parts(parts, str(path), path)
    if not isinstance(content, np.ndarray) and all(part.labels is None for part in parts):
        manifest.label_hint = (
            f"{path} holds {some(list(content), 8)}; name its labels `labels`, or "
            "`train_labels` and so on."
        )
    return manifest


def _npz_parts(content: Mapping[str, np.ndarray]) -> list[Part]:
    keys = {key.lower(): key for key in content}
    if len(keys) == 1 and not SPLIT_WORDS.keys() & set(next(iter(keys)).split("_")):
        return [Part("", next(iter(content.values())))]

    def find(split: str, words: Sequence[str]) -> np.ndarray | None:
        spellings = (name for word in words for name in (f"{split}_{word}", f"{word}_{split}"))
        key = next((keys[name.strip("_")] for name in spellings if name.strip("_") in keys), None)
        return content[key] if key else None

    def part(name: str) -> list[Part]:
        images = find(name, (*_IMAGE_KEYS, ""))
        labels = find(name, (*_LABEL_KEYS, "arr_1"))
        if images is None:
            return []
        rest = {key.removeprefix(f"{name}_").removesuffix(f"_{name}"): key for key in keys}
        ids = {
            title.removesuffix("s"): keys[key]
            for title, key in rest.items()
            if not name or title != key
        }
        groups = {title: content[key] for title, key in ids.items() if _is_own(title)}
        return [
            Part(
                name,
                images,
                labels,
                {t: g for t, g in groups.items() if g.shape == images.shape[:1]},
            )
        ]

    parts = [found for word in _NPZ_SPLITS for found in part(word)]
    splits = splits_of_words(found.split for found in parts)
    return [found._replace(split=splits[found.split]) for found in parts] or part("")


def _is_own(title: str) -> bool:
    """Whether an array holds groups. `train_patient_id` is that of another split."""
    return bool(group_noun(title)) and not parse_name(title).split_word


def read_python_data(data: Any) -> Manifest:
    parts, classes = python_parts(data)
    return with_class_names(manifest_of_parts(parts, "the data"), classes)


def python_parts(data: Any) -> tuple[list[Part], list[str]]:
    """The parts of an array, a Dataset or an (images, labels) pair, or of a dict of those.

    Where Datasets name their classes, the labels become positions in one list of all the names.
    """
    by_split = data if isinstance(data, Mapping) else {"": data}
    splits = splits_of_names(by_split)
    if unknown := [name for name in by_split if name and name not in splits]:
        raise UserError(f"{unknown[0]!r} is not a split. Use train, val, test or unlabeled.")
    parts, positions = [], dict[str, int]()
    for name, part in by_split.items():
        images, labels = _images_and_labels(part)
        own = [positions.setdefault(each, len(positions)) for each in _classes_of(part)]
        if own and labels is not None and np.isin(labels, range(-1, len(own))).all():
            labels = np.array([*own, -1])[np.asarray(labels).astype(np.int64)]
        parts.append(Part(splits.get(name, ""), images, labels))
    return parts, list(positions)


def _classes_of(data: Any) -> list[str]:
    while isinstance(data, torch.utils.data.Subset):
        data = data.dataset
    classes = getattr(data, "classes", None)
    if not isinstance(classes, Sequence | np.ndarray) or getattr(data, "target_transform", None):
        return []
    return list(map(str, classes))


def _images_and_labels(data: Any) -> tuple[Any, Any]:
    if isinstance(data, tuple) and len(data) == 2:
        return data
    if isinstance(data, torch.utils.data.IterableDataset):
        data = list(data)
    if not hasattr(data, "__len__") or not hasattr(data, "__getitem__"):
        raise UserError(
            f"cannot take images from a {type(data).__name__}. Give a path, an array or a Dataset."
        )
    if len(data) == 0 or (first := image_and_label(data[0])[1]) is None:
        return data, None
    if not np.isscalar(first) and getattr(first, "shape", None) not in ((), (1,)):
        notice("the Dataset's items hold no single class or number, so it counts as unlabelled")
        return data, None
    labels = getattr(data, "targets", None)  # spares loading each image for its label
    if labels is None or len(labels) != len(data) or getattr(data, "target_transform", None):
        labels = [np.asarray(image_and_label(data[row])[1]) for row in range(len(data))]
    return data, labels


def with_class_names(manifest: Manifest, classes: Sequence[Any]) -> Manifest:
    """Replaces labels that are positions in `classes` by the names there."""
    names = {str(position): str(name) for position, name in enumerate(classes)}
    if names and manifest.labels and set(manifest.labels) <= {"", "-1", *names}:
        manifest.labels = [names.get(label, "") for label in manifest.labels]
        manifest.class_order = list(names.values())
    return manifest
