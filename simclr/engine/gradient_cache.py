"""The gradient of one step, in one pass or, by gradient caching, in several."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from inspect import signature
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from simclr.engine.distributed import World
from simclr.engine.method import Method
from simclr.engine.precision import Precision


class GradientCache:
    """Runs the forward and backward passes of a step, over its micro-batches."""

    def __init__(self, method: Method, precision: Precision, world: World, compiled: bool) -> None:
        self._precision, self._parallel = precision, None
        self.method: Callable[[Tensor], Tensor] = method
        if world.size > 1:
            self.method = self._parallel = _replicated(method, world)
        if compiled:
            self.method = torch.compile(self.method)
        norms = (part for part in method.modules() if isinstance(part, _BatchNorm))
        self._statistics = [buffer for norm in norms for buffer in norm.buffers()]

    def backpropagate(
        self,
        pieces: Sequence[slice],
        forward: Callable[[slice], Tensor],
        loss_of: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Accumulates the gradient of the whole batch's loss, and gives that loss.

        `forward` must give the same outputs each time that it is called on a piece.
        """
        if len(pieces) == 1:
            outputs = forward(pieces[0])
            loss, gradient = _loss_and_gradient(outputs, loss_of)
            self._backward(outputs, gradient, last=True)
            return loss
        with self._statistics_updated_once() as note_statistics:
            embedded = []
            with torch.no_grad():
                for piece in pieces:
                    embedded.append(forward(piece))
                    note_statistics((piece.stop - piece.start) / pieces[-1].stop)
            loss, gradient = _loss_and_gradient(torch.cat(embedded), loss_of)
            for piece in pieces:
                last = piece is pieces[-1]
                with self._parallel.no_sync() if self._parallel and not last else nullcontext():
                    self._backward(forward(piece), gradient[piece], last)
        return loss

    def _backward(self, outputs: Tensor, gradient: Tensor, last: bool) -> None:
        self._precision.backward((outputs.float() * gradient).sum(), last)

    @contextmanager
    def _statistics_updated_once(self) -> Iterator[Callable[[float], None]]:
        """Leaves BatchNorm with the mean of the updates that each piece would make alone."""
        before = [buffer.clone() for buffer in self._statistics]
        after = [torch.zeros_like(buffer) for buffer in self._statistics]

        def note(share: float) -> None:
            for buffer, start, total in zip(self._statistics, before, after, strict=True):
                if buffer.is_floating_point():
                    total.add_(buffer, alpha=share)
                else:
                    total.copy_(buffer)
                buffer.copy_(start)

        yield note
        for buffer, total in zip(self._statistics, after, strict=True):
            buffer.copy_(total)


def with_sync_batch_norm(model: nn.Module) -> nn.Module:
    """Converts a model to synchronised BatchNorm.

    timm's BatchNorm holds an activation, which torch's conversion would drop.
    """
    if any(type(part).__module__.startswith("timm.") for part in model.modules()):
        from timm.layers import convert_sync_batchnorm

        return convert_sync_batchnorm(model)
    return nn.SyncBatchNorm.convert_sync_batchnorm(model)


def split_evenly(count: int, parts: int) -> list[slice]:
    return [slice(*ends) for ends in pairwise(count * part // parts for part in range(parts + 1))]


def _loss_and_gradient(
    outputs: Tensor, loss_of: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    leaf = outputs.detach().float().requires_grad_()
    loss = loss_of(leaf)
    loss.backward()
    assert leaf.grad is not None
    return loss.detach(), leaf.grad


def _replicated(method: Method, world: World) -> DistributedDataParallel:
    on_gpu = world.device.type == "cuda"
    options: dict[str, Any] = {"find_unused_parameters": method.is_custom}
    known = signature(DistributedDataParallel).parameters  # newer torches have renamed this
    options["forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"] = (
        False
    )
    parallel = DistributedDataParallel(method, [world.device] if on_gpu else None, **options)
    if not on_gpu:
        parallel.register_comm_hook(None, _mean_in_rank_order)
    return parallel


def _mean_in_rank_order(_: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A DDP hook that averages the gradients in a fixed order.

    A ring's rounding depends on DDP's buckets, which differ on the step after a resume.
    """
    parts = [torch.empty_like(bucket.buffer()) for _ in range(dist.get_world_size())]
    gathering = dist.all_gather(parts, bucket.buffer(), async_op=True).get_future()

    def mean(gathered: torch.futures.Future[Any]) -> Tensor:
        gathered.wait()  # raises if a process has died
        return sum(parts[1:], parts[0]) / len(parts)

    result: torch.futures.Future[Tensor] = gathering.then(mean)
    return result
