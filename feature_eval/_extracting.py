"""The extract command."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from feature_eval._shared.call import Call
from feature_eval._shared.feature_files import paths_for, write_features
from feature_eval._shared.features import Extractor, key_of
from feature_eval._shared.labels import for_task, targets_of
from feature_eval._shared.origin import Origin, Source
from feature_eval._shared.results import check_out
from feature_eval._shared.settings import ExtractSettings, Task
from simclr._console import say
from simclr._data.images import ImageSet
from simclr._engine.devices import choose_device
from simclr._engine.world import joined
from simclr._files import unused_path


def extract(call: Call) -> dict[str, dict[str, Any]]:
    settings = call.settings(ExtractSettings)
    origin = Origin.open(call.ckpts[0], settings.dataset)
    source = Source.choose(call, settings.dataset, origin)
    # A source without splits stays whole, unless the run itself set a part of it aside.
    if not source.recorded_test and "dataset.test_size" not in call.layer:
        source = source.unsplit()
    with joined(choose_device(settings.device)) as world:
        images = source.images(
            for_task(source.catalog(), settings.task), origin.weights.preprocessing
        )
        splits = images.splits.named()
        if not images.catalog.splits and len(splits) == 1:
            splits = {"all": images.splits.train}
        names = [path.name for split in splits for path in paths_for(Path(split), settings.format)]
        world.lead(lambda: check_out(call.out, names))
        has_only_numbers = not images.classes and np.isfinite(images.targets).any()
        task: Task = "regression" if has_only_numbers else settings.task
        extractor = Extractor(origin.weights, images, world, settings.dataset.may_cache)
        encoder = key_of(origin.weights.digest(), origin.weights.preprocessing)
        contents = {
            split: {"features": extractor(rows), **_columns(images, rows, task), "encoder": encoder}
            for split, rows in splits.items()
        }

        def write() -> None:
            folder = call.out or unused_path(origin.default_out("extract"))
            for split, content in contents.items():
                write_features(folder / split, settings.format, content, task == "regression")
                count, width = content["features"].shape
                say(f"{paths_for(folder / split, settings.format)[0]}: {count:,} x {width:,}")

        world.lead(write)
    return contents


def _columns(images: ImageSet, rows: np.ndarray, task: Task) -> dict[str, Any]:
    classes, targets = targets_of(images, task)
    groups = images.catalog.groups
    return {
        "targets": torch.from_numpy(targets[rows]),
        "paths": images.names(rows),
        "classes": classes,
        "groups": [groups[row] for row in rows] if groups else None,
        "digests": torch.from_numpy(images.store.facts["digest"][rows].astype(np.int64)),
    }
