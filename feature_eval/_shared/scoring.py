"""Scores a saved head, with nothing fitted."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from feature_eval._shared.call import Call
from feature_eval._shared.features import Extractor
from feature_eval._shared.heads import Head, read_head
from feature_eval._shared.labels import Labels
from feature_eval._shared.opening import choose_source, open_origin
from feature_eval._shared.results import say_scores, write_results
from simclr._interface.commands import UserError, notice, say, some, unused_path
from simclr._interface.data import source_name
from simclr._interface.settings import DatasetSettings
from simclr._interface.training import World


def score_saved(
    call: Call, dataset: DatasetSettings, head_name: str | None, world: World
) -> dict[str, Any]:
    """On the test split. Without one, on all images that the head was not fitted on."""
    if len(call.ckpts) != 1:
        raise UserError("score_only takes one --ckpt. Run it once for each.")
    origin = open_origin(call, call.ckpts[0], dataset)
    head = read_head(head_name or origin.name)
    source, kind = choose_source(call, dataset, origin), type(head.task)
    source = source if source.is_own else source.unsplit()
    images = source.images(kind.prepared(source.catalog()), origin.weights.preprocessing)
    labels = Labels.of(images, kind, source_name(source.settings))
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
    task, theirs = head.named_like(labels.task, name).task, labels.targets[labels.test]
    targets = task.translated(theirs, labels.task)
    if unknown := sorted(set(labels.task.cells(theirs[~task.is_labelled(targets)]))):
        raise UserError(
            f"{name} does not know the classes {some(unknown)}; it has {some(task.classes)}. "
            "Rename them to match, or leave them out."
        )
    outputs = torch.cat([head(piece) for piece in features.split(4096)])
    is_known = head.fitted_on is not None and labels.digests is not None
    copies = int(_was_fitted_on(head, labels, labels.test).sum()) if is_known else None
    counts = {"n_train": 0, "n_test": len(targets), "n_test_copies": copies}
    return task.score(outputs, targets) | counts | {"selected": {}}


def _was_fitted_on(head: Head, labels: Labels, rows: np.ndarray) -> np.ndarray:
    digests = labels.digests_of(rows)
    if head.fitted_on is None or digests is None:
        return np.zeros(len(rows), bool)
    return torch.isin(digests, head.fitted_on).numpy()
