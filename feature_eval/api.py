"""SHIM: each function moves to the file of its command."""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from feature_eval.core.call import Call, Location

if TYPE_CHECKING:
    import torch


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
