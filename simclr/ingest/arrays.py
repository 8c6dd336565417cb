"""Reads images from .npy and .npz files, from data sets known by name, and from Python objects."""

import os
import sys
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from simclr.images import file_content
from simclr.ingest.files import reading
from simclr.ingest.groups import group_noun, with_id_columns
from simclr.ingest.labels import labels_or_targets, with_class_names
from simclr.ingest.splits import SPLIT_WORDS, parse_name, splits_of_names, splits_of_words
from simclr.ingest.untransformed import is_torch, untransformed
from simclr.io.cache import cache_folder
from simclr.io.console import Notes, some
from simclr.io.errors import UserError, first_line
from simclr.labels import LabelSets
from simclr.manifest import TEST, TRAIN, UNLABELED, Location, Manifest, SourceReader

_IMAGE_KEYS = ("images", "image", "imgs", "x", "data", "arr_0")
_MISSING = ("NAType", "NaTType")  # of pandas
_LABEL_KEYS = ("labels", "label", "y", "targets", "target")
_NPZ_SPLITS = [word for word in SPLIT_WORDS if word != "pred"]  # y_pred holds no images
BUNDLED = Path(__file__).parent / "bundled" / "fashion-mnist.npz"
# The torchvision class, the files that it needs, and their subfolder under its root.
NAMED = {
    "cifar10": ("CIFAR10", "cifar-10-python.tar.gz", ""),
    "cifar100": ("CIFAR100", "cifar-100-python.tar.gz", ""),
    "stl10": ("STL10", "stl10_binary.tar.gz", ""),
    "mnist": ("MNIST", "the four *-ubyte.gz files", "MNIST/raw"),
    "fashion-mnist": ("FashionMNIST", "the four *-ubyte.gz files", "FashionMNIST/raw"),
}


class Part(NamedTuple):
    """The images of one split, with their labels."""

    split: str  # "" in a source without splits
    images: Any
    labels: Any = None
    groups: Mapping[str, Any] = {}  # an id for each image, by the name of its array
    key: str = ""  # the name of the images' array in its file


class JoinedReader(SourceReader):
    """Reads several arrays, Datasets or table columns as one.

    `origins` gives the file and the name of each, unless they exist only in memory.
    """

    in_memory = True

    def __init__(self, parts: Sequence[Any], origins: Sequence[tuple[str, str]] = ()) -> None:
        self._parts, self._origins = parts, origins
        self._starts = [0, *accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, row: int) -> Any:
        part = bisect_right(self._starts, row) - 1
        return image_and_label(self._parts[part][row - self._starts[part]])[0]

    def locate(self, row: int) -> Location:
        if not self._origins:
            return Location("", [])
        part = bisect_right(self._starts, row) - 1
        file, name = self._origins[part]
        return Location(file, [f"{name}/{row - self._starts[part]}"])


def is_image(value: Any) -> bool:
    """Whether a value is one image or its path. A stack of grey images also passes."""
    is_array = hasattr(value, "dtype") and getattr(value, "ndim", 0) in (2, 3)
    is_file = isinstance(value, str | os.PathLike | bytes | bytearray | memoryview)
    return is_array or is_file or isinstance(value, Image.Image) or hasattr(type(value), "read")


def is_table(data: Any) -> bool:
    return hasattr(type(data), "columns") and hasattr(data, "shape")


def is_column(data: Any) -> bool:
    """Whether data is a column of a table, whose `[n]` may go by an index and not by position."""
    if isinstance(data, np.ndarray):
        return data.ndim == 1 and data.dtype.kind in "OU"
    return hasattr(data, "to_numpy") and getattr(data, "ndim", 1) == 1 and not is_table(data)


def values_of(column: Any) -> list[Any]:
    """Lists a column by position, with None for each missing value."""
    method = next(filter(partial(hasattr, column), ("to_pylist", "to_list", "tolist")), None)
    values = getattr(column, method)() if method else column
    return [None if _is_missing(value) else value for value in values]


def _is_missing(value: Any) -> bool:
    return value != value if isinstance(value, float) else type(value).__name__ in _MISSING


def image_and_label(item: Any) -> tuple[Any, Any]:
    """Unpacks a Dataset's item: an image, a tuple that starts with one, or a dict."""
    if isinstance(item, Mapping):
        image = next((item[key] for key in (*_IMAGE_KEYS, "img", "bytes") if key in item), None)
        return image, next((item[key] for key in _LABEL_KEYS if key in item), None)
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def manifest_of_parts(parts: Sequence[Part], origin: str, file: str = "") -> Manifest:
    """Joins the parts into a manifest. `origin` names the data in messages, `file` holds it."""
    names, splits, values, notes = [], list[str](), [], Notes()
    for part in parts:
        is_array = isinstance(part.images, np.ndarray) or is_torch(part.images, "Tensor")
        if is_array and part.images.ndim not in (3, 4):
            raise UserError(
                f"{origin} has the shape {part.images.shape}. Images must be [N, H, W], "
                "[N, H, W, C] or [N, C, H, W]."
            )
        count = len(part.images)
        first = splits.count(part.split)  # two parts may make up one split
        names += [f"{part.split}/{first + row}".lstrip("/") for row in range(count)]
        splits += [part.split] * count
        values += _label_values(part.labels, count, origin, notes)
    sets = hint = None
    if any(isinstance(value, list) for value in values):
        sets = LabelSets.of_lists([value if isinstance(value, list) else None for value in values])
        hint = f"{origin} has a row of 0 and 1 for each image. Set task=multilabel."
        values = [None if isinstance(value, list) else value for value in values]
    labels, targets = labels_or_targets(values)
    origins = [(file, part.key) for part in parts if file]
    reader = JoinedReader([part.images for part in parts], origins)
    manifest = Manifest.of(reader, names, labels=labels, targets=targets, label_sets=sets)
    manifest = manifest.with_columns(splits=splits if any(splits) else None).with_notes(notes)
    for title in dict.fromkeys(title for part in parts for title in part.groups):
        ids = (part.groups.get(title, [""] * len(part.images)) for part in parts)
        manifest = with_id_columns(manifest, {title: list(map(str, chain(*ids)))})
    return replace(manifest, label_hint=hint)


def _label_values(labels: Any, count: int, origin: str, notes: Notes) -> list[Any]:
    if labels is None:
        return [None] * count
    array = np.asarray(values_of(labels) if is_column(labels) else labels)
    if array.shape[:1] != (count,):
        raise UserError(
            f"{origin} has {count:,} images but labels of shape {array.shape}. Give one each."
        )
    if array.ndim == 2 and array.shape[1] > 1 and np.isin(array, (0, 1)).all():
        return list(array.astype(np.int8).tolist())
    if array.size != count:
        notes.add(f"{origin} has several labels for each image; they are not used")
        return [None] * count
    return list((array.astype(str) if array.dtype.kind == "S" else array).ravel().tolist())


@contextmanager
def _loaded(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    """Yields the arrays of a .npz file by name, or the one array of a .npy file as `images`."""
    with reading(path, "Save plain numeric arrays with NumPy."):
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        yield {"images": content} if isinstance(content, np.ndarray) else content


def open_arrays(path: str, names: Collection[str]) -> SourceReader:
    """Returns a reader of those arrays of a file that have one of the given names."""
    with _loaded(Path(path)) as content:
        keys = [key for key in content if key in names]
        return JoinedReader([content[key] for key in keys], [(path, key) for key in keys])


def read_array_file(path: Path, with_groups: bool = True) -> Manifest:
    """Reads a .npy or .npz file. `with_groups` also reads arrays such as `patient_ids`."""
    with _loaded(path) as content:
        parts = [part if with_groups else part._replace(groups={}) for part in _npz_parts(content)]
    if not parts:
        raise UserError(
            f"{path} holds {', '.join(content)}. Name the arrays images and labels, "
            "or train_images, train_labels, test_images and so on."
        )
    manifest = manifest_of_parts(parts, str(path), str(path))
    if isinstance(content, dict) or any(part.labels is not None for part in parts):
        return manifest
    hint = f"{path} holds {some(list(content), 8)}; name its labels `labels` or `train_labels`."
    return replace(manifest, label_hint=hint)


def _npz_parts(content: Mapping[str, np.ndarray]) -> list[Part]:
    """Finds each split's arrays by names such as `train_images`, `y_test` or `images`."""
    keys = {key.lower(): key for key in content}
    if len(keys) == 1 and not SPLIT_WORDS.keys() & set(next(iter(keys)).split("_")):
        return [Part("", images, key=key) for key, images in content.items()]

    def find(split: str, words: Sequence[str]) -> str | None:
        spellings = (name for word in words for name in (f"{split}_{word}", f"{word}_{split}"))
        return next((keys[name.strip("_")] for name in spellings if name.strip("_") in keys), None)

    def part(split: str) -> list[Part]:
        if not (image_key := find(split, (*_IMAGE_KEYS, ""))):
            return []
        images, label_key, groups = content[image_key], find(split, (*_LABEL_KEYS, "arr_1")), {}
        for key in keys:
            title = key.removeprefix(f"{split}_").removesuffix(f"_{split}")
            is_own, title = title != key or not split, title.removesuffix("s")
            holds_ids = is_own and group_noun(title) and not parse_name(title).split_word
            if holds_ids and (ids := content[keys[key]]).shape == images.shape[:1]:
                groups[title] = ids
        return [Part(split, images, content[label_key] if label_key else None, groups, image_key)]

    parts = [found for word in _NPZ_SPLITS for found in part(word)]
    splits = splits_of_words(found.split for found in parts)
    return [found._replace(split=splits[found.split]) for found in parts] or part("")


def python_parts(data: Any, notes: Notes, is_raw: bool = False) -> tuple[list[Part], list[str]]:
    """Unpacks an array, a Dataset, a table, an (images, labels) pair, or a dict of those by split.

    Returns the parts and the class names. If Datasets name their classes, their labels become
    indices into that one list. `is_raw` reads Datasets without their transforms.
    """
    by_split = data if isinstance(data, Mapping) else {"": data}
    splits = splits_of_names(by_split)
    if unknown := [name for name in by_split if name and name not in splits]:
        raise UserError(f"{unknown[0]!r} is not a split. Use train, val, test or unlabeled.")
    parts, positions = [], dict[str, int]()
    for name, part in by_split.items():
        images, labels = part if isinstance(part, tuple) and len(part) == 2 else (part, None)
        images = collection_of(images, notes, is_raw)
        if not (isinstance(part, tuple) and len(part) == 2 or is_tabular(images)):
            labels = _labels_of(images, notes)
        own = [positions.setdefault(each, len(positions)) for each in _classes_of(part)]
        if own and labels is not None and np.isin(labels, range(-1, len(own))).all():
            labels = np.array([*own, -1])[np.asarray(labels).astype(np.int64)]
        parts.append(Part(splits.get(name, ""), images, labels))
    return parts, list(positions)


def _classes_of(data: Any) -> list[str]:
    while is_torch(data, "Subset"):
        data = data.dataset
    classes = getattr(data, "classes", None)
    if not isinstance(classes, Sequence | np.ndarray) or getattr(data, "target_transform", None):
        return []
    return list(map(str, classes))


def collection_of(data: Any, notes: Notes, is_raw: bool) -> Any:
    """Returns one image, or a sequence or stream of them, as a table or as something to index."""
    if is_tabular(data) or hasattr(data, "dtype"):
        return data
    if is_image(data):
        return [file_content(data)]
    given, data = data, untransformed(data) if is_raw else data
    try:
        if is_torch(data, "IterableDataset"):
            data = list(data)
        if data is not given and len(data) and not is_image(image_and_label(data[0])[0]):
            raise TypeError("its items are no images")
    except (TypeError, AttributeError, KeyError) as error:
        raise UserError(
            f"cannot read the {type(given).__name__} without its transforms ({first_line(error)}). "
            "Give one that does not resize, augment or normalise its images, or give their files."
        ) from error
    is_stream = isinstance(data, Iterable) and not hasattr(data, "__getitem__")
    if is_stream or isinstance(data, list | tuple):
        data = list(map(file_content, data))  # an open file may be readable only once
    if not hasattr(data, "__len__") or not hasattr(data, "__getitem__"):
        raise UserError(
            f"cannot take images from a {type(data).__name__}. Give a path, an array or a Dataset."
        )
    if is_raw and len(data) and is_torch(data, "Dataset"):
        one, two = (image_and_label(data[0])[0] for _ in range(2))
        if getattr(one, "ndim", 0) and (one.shape != two.shape or (abs(one * 1.0 - two) > 0).any()):
            raise UserError(
                f"the {type(data).__name__} changes its images at random. Give one that does not "
                "augment them, or that keeps its augmentation in the attribute `transform`."
            )
    if data is not given and is_torch(data, "Dataset"):
        notes.add("the Dataset's transforms are not applied, since image files do not get them")
    return data


def is_tabular(data: Any) -> bool:
    return is_table(data) or is_column(data)


def _labels_of(data: Any, notes: Notes) -> Any:
    if len(data) == 0 or (first := image_and_label(data[0])[1]) is None:
        return None
    if not np.isscalar(first) and getattr(first, "shape", None) not in ((), (1,)):
        notes.add("the Dataset's items hold no single class or number, so it counts as unlabelled")
        return None
    labels = getattr(data, "targets", None)  # avoids loading each image just for its label
    if labels is None or len(labels) != len(data) or getattr(data, "target_transform", None):
        labels = [np.asarray(image_and_label(data[row])[1]) for row in range(len(data))]
    return labels


def read_bundled() -> Manifest:
    return with_class_names(read_array_file(BUNDLED), np.load(BUNDLED)["classes"].tolist())


def read_named(name: str, root: str | None) -> Manifest:
    """Loads a torchvision data set from `root` or the cache, and downloads it if necessary."""
    from filelock import FileLock
    from torchvision import datasets

    class_name, files, subfolder = NAMED[name]
    folder = Path(root).expanduser() if root else cache_folder("datasets")
    splits = (TRAIN, TEST, UNLABELED) if name == "stl10" else (TRAIN, TEST)
    parts = []
    try:
        lock = cache_folder("datasets") / f"{name}.lock"  # only one rank downloads
        lock.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock), redirect_stdout(sys.stderr):
            for split in splits:
                option = {"split": split} if name == "stl10" else {"train": split == TRAIN}
                data = getattr(datasets, class_name)(str(folder), download=True, **option)
                labels = data.labels if name == "stl10" else data.targets
                parts.append(Part(split, np.asarray(data.data), labels, key=split))
    except (OSError, RuntimeError, EOFError) as error:
        raise UserError(
            f"could not download {name} ({first_line(error)}). Put {files} in "
            f"{folder / subfolder}, or set dataset.root to where the data set is."
        ) from error
    return with_class_names(manifest_of_parts(parts, name, str(folder / name)), data.classes)
