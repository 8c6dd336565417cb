"""Splits a labelled data set into the folders that a user with few labels would have."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.measuring import timed

_MAX_TESTED, _TEST_FRACTION = 400, 0.2


class Draw(NamedTuple):
    """Files, each in a folder that is named after its class."""

    labelled: list[Path]
    unlabelled: list[Path]
    test: list[Path]


def usual_labels(data: Path) -> int:
    classes = len({file.parent.name for file in images_in(data)})
    return 50 if data.name == "pcam" else 5 if classes > 30 else 10


def images_in(folder: Path, seed: int = 0) -> list[Path]:
    files = sorted(x for x in folder.rglob("*") if x.suffix.lower() in (".jpg", ".jpeg", ".png"))
    return [files[at] for at in np.random.default_rng(seed).permutation(len(files))]


def labels_of(files: Sequence[Path]) -> np.ndarray:
    return np.array([file.parent.name for file in files])


def draw(data: Path, per_class: int | None, seed: int) -> Draw:
    """Draws `per_class` labels of each class, or takes all. Every draw has the same test images."""
    if (data / "test").is_dir():
        train, test = images_in(data / "train"), images_in(data / "test")
    else:
        files = images_in(data)
        count = int(_TEST_FRACTION * len(files))
        train, test = files[count:], files[:count]
    train = [train[at] for at in np.random.default_rng(seed).permutation(len(train))]
    labels = labels_of(train)
    chosen = {at for name in set(labels) for at in np.flatnonzero(labels == name)[:per_class]}
    others = [file for at, file in enumerate(train) if at not in chosen]
    return Draw([train[at] for at in sorted(chosen)], others, test[:_MAX_TESTED])


def lay_out(found: Draw, folder: Path) -> list[str]:
    """Links the files into a folder, and gives the arguments that name them."""
    places = {"labelled/train": found.labelled, "labelled/test": found.test}
    links = {folder / place / x.parent.name / x.name: x for place in places for x in places[place]}
    links |= {folder / "pool" / f"{at}{x.suffix}": x for at, x in enumerate(found.unlabelled)}
    for link, file in links.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.exists():
            link.symlink_to(file.resolve())
    pool = ["--unlabeled", str(folder / "pool")] if found.unlabelled else []
    return ["--data", str(folder / "labelled"), *pool]


def run(cache: Path, module: str, *arguments: Any) -> tuple[float, float]:
    """Runs a command with this cache, and gives its minutes and its peak memory in GB."""
    models = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    environment = os.environ | {"XDG_CACHE_HOME": str(cache), "HF_HOME": models}
    words = [sys.executable, "-m", module, *map(str, arguments)]
    process = subprocess.Popen(words, stdout=sys.stderr, env=environment)
    seconds, (_, status, usage) = timed(lambda: os.wait4(process.pid, 0))
    if status:
        raise SystemExit(f"{' '.join(words)} failed")
    return seconds / 60, usage.ru_maxrss * 1024 / 1e9


def kept(file: Path, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Caches a measurement in a file, so that an interrupted benchmark can be resumed."""
    if not file.exists():
        found = measure()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(found))
    return dict(json.loads(file.read_text()))
