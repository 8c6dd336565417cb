"""The commands as Python calls. Each imports its work late, so that --help need not wait.

`data` is what `--data` takes, or an array, a Dataset, an (images, labels) pair, or a dict of
those by split. Further keywords are settings, with a section given as a dict. The probes and
`extract_features` also take a module in place of `ckpt`.
"""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from feature_eval.core.call import Call

if TYPE_CHECKING:
    import torch

    from feature_eval.core.classifier import Classifier

Location = str | os.PathLike[str]
Encoder: TypeAlias = "Location | torch.nn.Module"


def extract_features(
    ckpt: Encoder, data: Any = None, *, out: Location | None = None, **settings: Any
) -> dict[str, dict[str, Any]]:
    """Writes the feature files, and returns their contents by split."""
    from feature_eval.commands.extract import extract

    return extract(Call.from_python(ckpt, data, out, settings))


def linear_probe(
    ckpt: "Encoder | Sequence[Encoder] | None" = None,
    data: Any = None,
    *,
    train_features: Location | None = None,
    test_features: Location | None = None,
    out: Location | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Fits a linear head on frozen features, and returns what results.json holds."""
    from feature_eval.commands.probe import linear

    call = Call.from_python(ckpt, data, out, settings)
    return linear(call, _path(train_features), _path(test_features))


def knn_probe(
    ckpt: "Encoder | Sequence[Encoder] | None" = None,
    data: Any = None,
    *,
    train_features: Location | None = None,
    test_features: Location | None = None,
    out: Location | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Lets the nearest training images vote, and returns what results.json holds."""
    from feature_eval.commands.probe import knn

    call = Call.from_python(ckpt, data, out, settings)
    return knn(call, _path(train_features), _path(test_features))


def fine_tune(
    ckpt: Location | None = None,
    data: Any = None,
    *,
    model: "torch.nn.Module | None" = None,
    loss: "Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None" = None,
    optimizer: "torch.optim.Optimizer | str | None" = None,
    out: Location | None = None,
    resume: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Trains a whole network on labels, and returns what results.json holds.

    In place of `ckpt`, `model` may be any module that gives a score for each class, or one
    value. It takes tensors as they are, is trained in place and ends with its best weights.
    `loss` takes (outputs, targets) and gives their mean loss.
    """
    from feature_eval.commands.finetune import finetune
    from feature_eval.train.finetune.plan import CustomParts

    if isinstance(optimizer, str):
        settings["optimizer"], optimizer = optimizer, None
    call = Call.from_python(ckpt, data, out, settings)
    return finetune(call, resume, CustomParts(model, loss, optimizer))


def fit_classifier(
    data: Any,
    unlabeled: Any = None,
    *,
    ckpt: Location | Sequence[Location] | None = None,
    out: Location | None = None,
    resume: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Finds the best classifier that `max_minutes` allow, and returns what results.json holds."""
    started = time.monotonic()
    from feature_eval.commands.fit import fit

    return fit(
        Call.from_python(ckpt, data, out, settings).with_unlabeled(unlabeled), resume, started
    )


def distill_classifier(
    ckpt: Location,
    data: Any = None,
    unlabeled: Any = None,
    *,
    out: Location | None = None,
    resume: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Teaches a small model what a classifier knows, and returns what results.json holds."""
    started = time.monotonic()
    from feature_eval.commands.distill import distill

    call = Call.from_python(ckpt, data, out, settings).with_unlabeled(unlabeled)
    return distill(call, resume, started)


def load_classifier(folder: Location, **preprocessing: Any) -> "Classifier":
    """Opens the classifier that a probe, a fine-tune, a fit or a distillation saved.

    Keywords such as `uint16_range` replace its preprocessing, as for `simclr.load_encoder`.
    """
    from feature_eval.core.classifier import Classifier
    from simclr.models.loading import preprocessing_settings

    return Classifier.load(folder, preprocessing_settings(preprocessing))


def _path(location: Location | None) -> Path | None:
    return None if location is None else Path(location)
