"""Reads the data sets that are known by name: the bundled sample, and torchvision's."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

from simclr.ingest.arrays import JoinedReader, Part, manifest_of_parts, read_array_file
from simclr.ingest.labels import with_class_names
from simclr.io.cache import cache_folder
from simclr.io.errors import UserError, first_line
from simclr.manifest import TEST, TRAIN, UNLABELED, Manifest, hash64

BUNDLED = Path(__file__).parent / "bundled" / "fashion-mnist.npz"
# The torchvision class, the files that it needs, and their subfolder under its root.
NAMED = {
    "cifar10": ("CIFAR10", "cifar-10-python.tar.gz", ""),
    "cifar100": ("CIFAR100", "cifar-100-python.tar.gz", ""),
    "stl10": ("STL10", "stl10_binary.tar.gz", ""),
    "mnist": ("MNIST", "the four *-ubyte.gz files", "MNIST/raw"),
    "fashion-mnist": ("FashionMNIST", "the four *-ubyte.gz files", "FashionMNIST/raw"),
}


def read_bundled() -> Manifest:
    return with_class_names(read_array_file(BUNDLED), np.load(BUNDLED)["classes"].tolist())


class _NamedReader(JoinedReader):
    def stamps(self, rows: np.ndarray) -> np.ndarray:
        """Hashes the pixels, since torchvision does not say which files they came from."""
        return np.array([hash64(self[row].tobytes()) for row in rows.tolist()], np.uint64)


def read_named(name: str, root: str | None) -> Manifest:
    """Loads a torchvision data set from `root` or the cache, and downloads it if necessary."""
    from filelock import FileLock
    from torchvision import datasets

    class_name, files, subfolder = NAMED[name]
    folder = Path(root).expanduser() if root else cache_folder("datasets")
    options: dict[str, dict[str, object]] = {TRAIN: {"train": True}, TEST: {"train": False}}
    if name == "stl10":
        options = {split: {"split": split} for split in (TRAIN, TEST, UNLABELED)}
    parts = []
    try:
        lock = cache_folder("datasets") / f"{name}.lock"  # only one rank downloads
        lock.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock), redirect_stdout(sys.stderr):
            for split, option in options.items():
                data = getattr(datasets, class_name)(str(folder), download=True, **option)
                labels = data.labels if name == "stl10" else data.targets
                parts.append(Part(split, np.asarray(data.data), labels))
    except (OSError, RuntimeError, EOFError) as error:
        raise UserError(
            f"could not download {name} ({first_line(error)}). Put {files} in "
            f"{folder / subfolder}, or set dataset.root to where the data set is."
        ) from error
    reader = _NamedReader([part.images for part in parts], str(folder / name), list(options))
    return with_class_names(manifest_of_parts(parts, name, reader), data.classes)
