"""Reads images from .npy and .npz files, from data sets known by name, and from Python objects."""

import sys
from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from simclr.ingest.files import reading
from simclr.ingest.groups import group_noun, with_id_columns
from simclr.ingest.labels import labels_or_targets, with_class_names
from simclr.ingest.splits import SPLIT_WORDS, parse_name, splits_of_names, splits_of_words
from simclr.io.cache import cache_folder
from simclr.io.console import Notes, some
from simclr.io.errors import UserError, first_line
from simclr.labels import LabelSets
from simclr.manifest import TEST, TRAIN, UNLABELED, Location, Manifest, SourceReader

_IMAGE_KEYS = ("images", "image", "imgs", "x", "data", "arr_0")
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


def _is_torch(value: Any, class_name: str) -> bool:
    """Whether a value is an instance of the named torch class, without importing torch."""
    bases = type(value).__mro__
    return any(x.__name__ == class_name and x.__module__.startswith("torch") for x in bases)


def image_and_label(item: Any) -> tuple[Any, Any]:
    """Unpacks a Dataset's item: an image, a tuple that starts with one, or a dict."""
    if isinstance(item, Mapping):
        image = next((item[key] for key in (*_IMAGE_KEYS, "img") if key in item), None)
        return image, next((item[key] for key in _LABEL_KEYS if key in item), None)
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _manifest_of_parts(parts: Sequence[Part], origin: str, file: str = "") -> Manifest:
    """Joins the parts into a manifest. `origin` names the data in messages, `file` holds it."""
    names, splits, values, notes = [], list[str](), [], Notes()
    for part in parts:
        is_array = isinstance(part.images, np.ndarray) or _is_torch(part.images, "Tensor")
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
    array = np.asarray(labels)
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
    manifest = _manifest_of_parts(parts, str(path), str(path))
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


def read_python_data(data: Any) -> Manifest:
    notes = Notes()
    parts, classes = python_parts(data, notes)
    return with_class_names(_manifest_of_parts(parts, "the data"), classes).with_notes(notes)


def python_parts(data: Any, notes: Notes | None = None) -> tuple[list[Part], list[str]]:
    """Unpacks an array, a Dataset, an (images, labels) pair, or a dict of those by split.

    Returns the parts and the class names. If Datasets name their classes, their labels become
    indices into that one list.
    """
    by_split = data if isinstance(data, Mapping) else {"": data}
    splits = splits_of_names(by_split)
    if unknown := [name for name in by_split if name and name not in splits]:
        raise UserError(f"{unknown[0]!r} is not a split. Use train, val, test or unlabeled.")
    parts, positions = [], dict[str, int]()
    for name, part in by_split.items():
        images, labels = _images_and_labels(part, Notes() if notes is None else notes)
        own = [positions.setdefault(each, len(positions)) for each in _classes_of(part)]
        if own and labels is not None and np.isin(labels, range(-1, len(own))).all():
            labels = np.array([*own, -1])[np.asarray(labels).astype(np.int64)]
        parts.append(Part(splits.get(name, ""), images, labels))
    return parts, list(positions)


def _classes_of(data: Any) -> list[str]:
    while _is_torch(data, "Subset"):
        data = data.dataset
    classes = getattr(data, "classes", None)
    if not isinstance(classes, Sequence | np.ndarray) or getattr(data, "target_transform", None):
        return []
    return list(map(str, classes))


def _images_and_labels(data: Any, notes: Notes) -> tuple[Any, Any]:
    if isinstance(data, tuple) and len(data) == 2:
        return data
    if _is_torch(data, "IterableDataset"):
        data = list(data)
    if not hasattr(data, "__len__") or not hasattr(data, "__getitem__"):
        raise UserError(
            f"cannot take images from a {type(data).__name__}. Give a path, an array or a Dataset."
        )
    if len(data) == 0 or (first := image_and_label(data[0])[1]) is None:
        return data, None
    if not np.isscalar(first) and getattr(first, "shape", None) not in ((), (1,)):
        notes.add("the Dataset's items hold no single class or number, so it counts as unlabelled")
        return data, None
    labels = getattr(data, "targets", None)  # avoids loading each image just for its label
    if labels is None or len(labels) != len(data) or getattr(data, "target_transform", None):
        labels = [np.asarray(image_and_label(data[row])[1]) for row in range(len(data))]
    return data, labels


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
    return with_class_names(_manifest_of_parts(parts, name, str(folder / name)), data.classes)
