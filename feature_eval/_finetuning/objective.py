"""Supervised training as the engine sees it."""

from collections.abc import Callable, Generator, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feature_eval._finetuning.feeds import Feed
from feature_eval._shared.labels import Labels
from simclr._errors import UserError

Loss = Callable[[Tensor, Tensor], Tensor]


class Supervised:
    """The network regresses (target - shift) / unit, so that rates need not suit the targets."""

    def __init__(
        self, feed: Feed, labels: Labels, loss: Loss | None, shift: float, unit: float
    ) -> None:
        self._feed, self._classes, self._shift, self._unit = feed, labels.classes, shift, unit
        values = torch.from_numpy(labels.targets)
        self._targets = values if labels.classes else ((values - shift) / unit).float()
        self._loss: Loss = loss or (F.cross_entropy if labels.classes else F.mse_loss)

    def load(self, batches: Iterable[np.ndarray]) -> Generator[Any, None, None]:
        return self._feed.load(batches)

    def inputs(self, data: Any, piece: slice, key: tuple[int, ...], position: int) -> Tensor:
        return self._feed.inputs(data, piece, key, position)

    def outputs(self, result: Any) -> Tensor:
        needed = len(self._classes) or 1
        if isinstance(result, Tensor) and result.ndim == 1 and needed == 1:
            return result[:, None]
        if not isinstance(result, Tensor) or result.ndim != 2 or result.shape[1] != needed:
            given = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise UserError(
                f"the model gives {given}, and the task needs a tensor [N, {needed}]. Change its "
                "last layer, or the task."
            )
        return result

    def loss(self, outputs: Tensor, rows: np.ndarray, own: slice) -> Tensor:
        targets = self._targets[rows[own]].to(outputs.device, non_blocking=outputs.is_cuda)
        return self._loss(outputs[own] if self._classes else outputs[own, 0], targets)

    def measure(self, outputs: Tensor, rows: np.ndarray) -> dict[str, float]:
        targets, outputs = self._targets[rows], outputs.cpu()
        if self._classes:
            return {"train_top1": 100 * float((outputs.argmax(dim=1) == targets).float().mean())}
        return {"train_mae": self._unit * float((outputs[:, 0] - targets).abs().mean())}

    def in_target_units(self, outputs: Tensor) -> Tensor:
        return outputs if self._classes else outputs.double() * self._unit + self._shift
