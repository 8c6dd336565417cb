"""The extract command."""

import filecmp
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from feature_eval._groups.bag_files import bag_writers
from feature_eval._shared.call import Call
from feature_eval._shared.feature_files import Contents, Writers, split_writers
from feature_eval._shared.features import Extractor, world_for
from feature_eval._shared.opening import borrowing, choose_source, open_origin, sized
from feature_eval._shared.results import check_out
from feature_eval._shared.settings import ExtractSettings
from feature_eval._tasks import TASKS, Numbers
from simclr._console import Progress, say, warn
from simclr._data.history import is_among
from simclr._data.image_set import ImageSet
from simclr._files import refuse_existing, unused_path
from simclr._fingerprints import fingerprint
from simclr._inputs import EncoderSource


def extract(call: Call) -> Contents:
    settings = call.settings(ExtractSettings)
    origin = open_origin(call, call.ckpts[0], settings.dataset)
    source = choose_source(call, settings.dataset, origin)
    # A source without splits stays whole, unless the run itself set a part of it aside.
    if not source.past.recorded_test and "dataset.test_size" not in call.layer:
        source = source.unsplit()
    kind = TASKS[settings.task]
    with borrowing(call.ckpts), world_for(settings) as world:
        catalog = kind.prepared(source.catalog())
        origin = sized(origin, source, catalog, None, world.device)
        images = source.images(catalog, origin.weights.preprocessing)
        source.show(images)
        splits = images.splits.named()
        if not images.catalog.splits and len(splits) == 1:
            splits = {"all": images.splits.train}
        folder = call.out or unused_path(origin.default_out("extract"))
        has_only_numbers = not images.classes and np.isfinite(images.targets).any()
        task, targets = (Numbers if has_only_numbers else kind).of_images(images)
        if settings.format in ("pt", "npy"):
            writers = split_writers(settings.format, folder, splits, task)
        else:
            writers = bag_writers(settings.format, folder, images.catalog, splits, task, targets)
        world.lead(lambda: _check_out(folder, list(writers)))
        extractor = Extractor(origin.weights, images, world, settings.dataset)
        # Where a file keeps its bands is no part of what the encoder does with them.
        preprocessing = replace(origin.weights.preprocessing, band_axis="auto")
        about = {
            "classes": task.classes,
            "widths": list(extractor.widths),
            "encoder": fingerprint(origin.weights.digest(), preprocessing),
        }
        contents = {
            split: {"features": extractor(rows), **_columns(images, rows, targets, origin), **about}
            for split, rows in splits.items()
        }
        if "test" in contents and (fitted := int(contents["test"]["fitted"].sum())):
            warn(f"{origin.name} was trained on the labels of {fitted:,} of these test images")
        world.lead(lambda: _write(writers, contents))
    for split, content in contents.items():
        count, width = content["features"].shape
        where = folder / f"{split}.{settings.format}"
        say(f"{where if where in writers else f'{folder} ({split})'}: {count:,} x {width:,}")
    return contents


def _columns(
    images: ImageSet, rows: np.ndarray, targets: np.ndarray, origin: EncoderSource
) -> dict[str, Any]:
    groups, positions = images.catalog.groups, images.catalog.positions
    contents, is_seen = images.contents(rows), origin.pretrained_on(images)
    return {
        "targets": torch.from_numpy(targets[rows]),
        "paths": images.names(rows),
        "groups": [groups[row] for row in rows] if groups else None,
        "positions": None if positions is None else torch.from_numpy(positions[rows]),
        "digests": torch.tensor(contents[:, 0]),
        "pixel_digests": torch.tensor(contents[:, 1]),
        "fitted": torch.from_numpy(is_among(contents, origin.weights.history.fitted_on)),
        "pretrained": None if is_seen is None else torch.from_numpy(is_seen[rows]),
    }


def _check_out(folder: Path, paths: list[Path]) -> None:
    """Some of the files may be there from a run of this command that was killed."""
    is_whole = all(map(Path.exists, paths))
    check_out(folder, [str(path.relative_to(folder)) for path in paths if is_whole])


def _write(writers: Writers, contents: Contents) -> None:
    found = set(filter(Path.exists, writers))
    with Progress("writing", len(writers)) as progress:
        for path in sorted(writers, key=lambda path: path not in found):
            if path in found:
                with tempfile.TemporaryDirectory() as scratch:
                    writers[path](again := Path(scratch, path.name), contents)
                    if not filecmp.cmp(path, again, shallow=False):
                        refuse_existing(path)
            else:
                writers[path](path, contents)
            progress.advance(1)
