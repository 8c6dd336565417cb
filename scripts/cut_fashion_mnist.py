"""Builds the bundled sample from the IDX files of Debian's package dataset-fashion-mnist.

python scripts/cut_fashion_mnist.py [FOLDER]
"""

import gzip
import sys
from pathlib import Path

import numpy as np

DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"
TARGET = Path(__file__).parent.parent / "simclr/ingest/bundled/fashion-mnist.npz"
CLASSES = [
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
]


def read_idx(path: Path) -> np.ndarray:
    content = gzip.decompress(path.read_bytes())
    dimensions = content[3]
    shape = np.frombuffer(content, ">u4", dimensions, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)


def main(folder: Path) -> None:
    np.savez_compressed(
        TARGET,
        train_images=read_idx(folder / "train-images-idx3-ubyte.gz")[:10_000],
        train_labels=read_idx(folder / "train-labels-idx1-ubyte.gz")[:10_000],
        test_images=read_idx(folder / "t10k-images-idx3-ubyte.gz")[:5_000],
        test_labels=read_idx(folder / "t10k-labels-idx1-ubyte.gz")[:5_000],
        classes=np.array(CLASSES),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else DEBIAN_FOLDER))
