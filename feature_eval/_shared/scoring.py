"""Scores a saved head, with nothing fitted."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from feature_eval._shared.call import Call
from feature_eval._shared.fairness import with_near_copies, without_fitted
from feature_eval._shared.features import Extractor
from feature_eval._shared.heads import Head, read_head
from feature_eval._shared.labels import Labels
from feature_eval._shared.opening import choose_source, open_origin, sized
from feature_eval._shared.results import name_with_size, say_scores, write_results
from feature_eval._tasks import TASKS
from simclr._config.dataset import DatasetSettings
from simclr._console import say, some
from simclr._data.history import is_among
from simclr._data.image_set import ImageSet
from simclr._engine.distributed import World
from simclr._errors import UserError
from simclr._files import unused_path


class _Whole(NamedTuple):
    features: Tensor

    @property
    def places(self) -> np.ndarray:
        return np.arange(len(self.features))


def score_head(head: Head, features: Tensor, labels: Labels) -> dict[str, Any]:
    """`features` are those of `labels.test`."""
    head.check_width(features.shape[1])
    return score_outputs(head, torch.cat([head(piece) for piece in features.split(4096)]), labels)


def score_outputs(head: Head, outputs: Tensor, labels: Labels) -> dict[str, Any]:
    task, theirs = head.named_like(labels.task).task, labels.targets[labels.test]
    if unknown := sorted(set(labels.task.present(theirs)) - set(task.classes)):
        raise UserError(
            f"{head.name} does not know the classes {some(unknown)}; it has {some(task.classes)}. "
            "Rename them to match, or leave them out."
        )
    labels = replace(labels, task=task, targets=task.translated(labels.targets, labels.task))
    return labels.score(outputs) | {"n_train": 0, **labels.test_counts(), "selected": {}}


def score_saved(
    call: Call,
    dataset: DatasetSettings,
    head_name: str | None,
    world: World,
    score: Callable[[Head, Tensor, Labels], dict[str, Any]] = score_head,
) -> dict[str, Any]:
    """On the test split. Without one of use, on all images that the head was not fitted on."""
    if len(call.ckpts) != 1:
        raise UserError("score_only takes one --ckpt. Run it once for each.")
    origin = open_origin(call, call.ckpts[0], dataset)
    head = read_head(head_name or origin.name)
    if not head.kind and "task" in call.layer:  # else the head's width tells the task
        head = replace(head, kind=TASKS[call.layer["task"].value])
    source, kind = choose_source(call, dataset, origin), type(head.task)
    source = source if source.is_own else source.unsplit()
    catalog = kind.prepared(source.catalog())
    origin = sized(origin, source, catalog, head, world.device)
    images = source.images(catalog, origin.weights.preprocessing)
    source.show(images)
    labels = Labels.of(images, kind, source, origin)
    fitted_on = np.union1d(head.fitted_on, origin.weights.history.fitted_on)
    is_spoilt = is_among(images.contents(images.splits.made_test), fitted_on).all()
    if not len(labels.test) or (len(images.splits.made_test) and is_spoilt):
        labels.test = reduce(np.union1d, (labels.train, labels.valid, labels.test))
    labels = without_fitted(labels, fitted_on, is_fitting=False)
    extract = Extractor(origin.weights, images, world, dataset)
    features, fitted_rows = extract(labels.test), _rows_among(images, fitted_on)
    fitted = extract(fitted_rows)

    def finish() -> dict[str, Any]:
        counted = labels
        if len(fitted_rows):
            counted = with_near_copies(labels, _Whole(fitted), _Whole(features))
        results = score(head, features, counted)
        say_scores("Saved model", [(name_with_size(origin.name, origin.weights), results)])
        results = write_results(call.out or unused_path(origin.default_out("score")), results)
        say(f"Results: {results['out']}")
        return results

    return world.lead(finish)


def _rows_among(images: ImageSet, digests: np.ndarray) -> np.ndarray:
    rows = reduce(np.union1d, images.splits.named().values())
    return np.asarray(rows[is_among(images.contents(rows), digests)])
