"""The extract command."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from feature_eval._shared.call import Call
from feature_eval._shared.feature_files import paths_for, write_features
from feature_eval._shared.features import Extractor
from feature_eval._shared.opening import borrowing, choose_source, open_origin
from feature_eval._shared.results import check_out
from feature_eval._shared.settings import ExtractSettings
from feature_eval._tasks import TASKS, Numbers, Task
from simclr._interface.commands import say, unused_path
from simclr._interface.data import ImageSet
from simclr._interface.encoders import fingerprint
from simclr._interface.training import choose_device, joined


def extract(call: Call) -> dict[str, dict[str, Any]]:
    settings = call.settings(ExtractSettings)
    origin = open_origin(call, call.ckpts[0], settings.dataset)
    source = choose_source(call, settings.dataset, origin)
    # A source without splits stays whole, unless the run itself set a part of it aside.
    if not source.recorded_test and "dataset.test_size" not in call.layer:
        source = source.unsplit()
    kind = TASKS[settings.task]
    with borrowing(call.ckpts), joined(choose_device(settings.device)) as world:
        images = source.images(kind.prepared(source.catalog()), origin.weights.preprocessing)
        splits = images.splits.named()
        if not images.catalog.splits and len(splits) == 1:
            splits = {"all": images.splits.train}
        names = [path.name for split in splits for path in paths_for(Path(split), settings.format)]
        world.lead(lambda: check_out(call.out, names))
        has_only_numbers = not images.classes and np.isfinite(images.targets).any()
        task, targets = (Numbers if has_only_numbers else kind).of_images(images)
        extractor = Extractor(origin.weights, images, world, settings.dataset.may_cache)
        encoder = fingerprint(origin.weights.digest(), origin.weights.preprocessing)
        contents = {
            split: {
                "features": extractor(rows),
                **_columns(images, rows, task, targets),
                "encoder": encoder,
            }
            for split, rows in splits.items()
        }

        def write() -> None:
            folder = call.out or unused_path(origin.default_out("extract"))
            for split, content in contents.items():
                write_features(folder / split, settings.format, content, task)
                count, width = content["features"].shape
                say(f"{paths_for(folder / split, settings.format)[0]}: {count:,} x {width:,}")

        world.lead(write)
    return contents


def _columns(images: ImageSet, rows: np.ndarray, task: Task, targets: np.ndarray) -> dict[str, Any]:
    groups = images.catalog.groups
    return {
        "targets": torch.from_numpy(targets[rows]),
        "paths": images.names(rows),
        "classes": task.classes,
        "groups": [groups[row] for row in rows] if groups else None,
        "digests": torch.from_numpy(images.store.facts["digest"][rows].astype(np.int64)),
    }
