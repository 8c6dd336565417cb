"""Scores a saved head, with nothing fitted."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from feature_eval._shared.call import Call
from feature_eval._shared.features import Extractor
from feature_eval._shared.heads import Head, read_head
from feature_eval._shared.labels import Labels, for_task
from feature_eval._shared.metrics import score
from feature_eval._shared.origin import Origin, Source
from feature_eval._shared.results import say_scores, write_results
from simclr._config.dataset import DatasetSettings
from simclr._console import notice, say, some
from simclr._data.sources.opening import source_name
from simclr._engine.world import World
from simclr._errors import UserError
from simclr._files import unused_path


def score_saved(
    call: Call, dataset: DatasetSettings, head_name: str | None, world: World
) -> dict[str, Any]:
    """On the test split. Without one, on all images that the head was not fitted on."""
    if len(call.ckpts) != 1:
        raise UserError("score_only takes one --ckpt. Run it once for each.")
    origin, head = Origin.open(call.ckpts[0], dataset), read_head(head_name or call.ckpts[0])
    source = Source.choose(call, dataset, origin)
    source = source if source.is_own else source.unsplit()
    images = source.images(for_task(source.catalog(), head.task), origin.weights.preprocessing)
    labels = Labels.of(images, head.task, source_name(source.settings))
    if not len(labels.test):
        rows = np.union1d(labels.train, labels.valid)
        labels.test = rows[~_was_fitted_on(head, labels, rows)]
        if not len(labels.test):
            raise UserError(
                f"{origin.name} was trained on all these images. Give others as --data."
            )
        if len(labels.test) < len(rows):
            notice(f"left out {len(rows) - len(labels.test):,} images that the head was trained on")
    features = Extractor(origin.weights, images, world, dataset.may_cache)(labels.test)

    def finish() -> dict[str, Any]:
        results = score_head(head, head_name or origin.name, features, labels)
        say_scores("Saved model", [(origin.name, results)])
        results = write_results(call.out or unused_path(origin.default_out("score")), results)
        say(f"Results: {results['out']}")
        return results

    return world.lead(finish)


def score_head(head: Head, name: str, features: Tensor, labels: Labels) -> dict[str, Any]:
    """`features` are those of `labels.test`."""
    head.check_width(features.shape[1], name)
    classes, targets = head_classes(head, labels.classes, name), labels.targets[labels.test]
    if classes:
        positions = {label: position for position, label in enumerate(classes)}
        present = [labels.classes[target] for target in np.unique(targets)]
        if unknown := [label for label in present if label not in positions]:
            raise UserError(
                f"{name} does not know the classes {some(unknown)}; it has {some(classes)}. "
                "Rename them to match, or leave them out."
            )
        targets = np.array([positions.get(label, -1) for label in labels.classes])[targets]
    outputs = torch.cat([head(piece) for piece in features.split(4096)])
    is_known = head.fitted_on is not None and labels.digests is not None
    copies = int(_was_fitted_on(head, labels, labels.test).sum()) if is_known else None
    counts = {"n_train": 0, "n_test": len(targets), "n_test_copies": copies}
    return score(outputs, targets, classes) | counts | {"selected": {}}


def _was_fitted_on(head: Head, labels: Labels, rows: np.ndarray) -> np.ndarray:
    digests = labels.digests_of(rows)
    if head.fitted_on is None or digests is None:
        return np.zeros(len(rows), bool)
    return torch.isin(digests, head.fitted_on).numpy()


def head_classes(head: Head, data_classes: list[str], name: str) -> list[str]:
    """A head whose file names no classes must have one row for each, in the data's order."""
    if head.classes is None and len(head.weight) != max(1, len(data_classes)):
        raise UserError(
            f"the head in {name} has {len(head.weight)} outputs, and the data needs "
            f"{max(1, len(data_classes))}. Give the head that was fitted for this task."
        )
    return data_classes if head.classes is None else head.classes
