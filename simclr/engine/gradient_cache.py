"""Gradient caching (Gao et al., 2021): the exact gradient of a batch that does not fit in memory.

The micro-batches are first embedded without gradients. The loss over the whole batch then gives
the gradient of each embedding, and a second pass over each micro-batch takes it to the weights.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from simclr.engine.distributed import World
from simclr.engine.precision import Precision
from simclr.engine.training import Training


class GradientCache:
    """Runs the forward and backward passes of a step, in one micro-batch or several."""

    def __init__(self, training: Training, precision: Precision, world: World) -> None:
        self._precision, self._world, self._ddp = precision, world, None
        self.method: Callable[..., Tensor] = training.method
        if world.size > 1:
            self.method = self._ddp = _distributed(training, world)
        if training.settings.compile:
            self.method = torch.compile(self.method)
        norms = (part for part in training.method.modules() if isinstance(part, _BatchNorm))
        self._statistics = [buffer for norm in norms for buffer in norm.buffers()]
        groups = training.optimizer.param_groups
        self._weights = [each for group in groups for each in group["params"] if each.requires_grad]

    def backpropagate(
        self,
        micro_batches: Sequence[slice],
        forward: Callable[[slice], Tensor],
        loss_of: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Accumulates the gradient of the whole batch's loss, and gives that loss.

        `forward` must give the same outputs each time that it is called on a micro-batch.
        """
        if len(micro_batches) == 1:
            outputs = forward(micro_batches[0])
            loss, gradient, direct = self._differentiate(loss_of, outputs)
            self._backward(outputs, gradient, is_last=True)
        else:
            with self._statistics_updated_once() as collect_statistics:
                embedded = []
                with torch.no_grad():
                    for rows in micro_batches:
                        embedded.append(forward(rows))
                        collect_statistics((rows.stop - rows.start) / micro_batches[-1].stop)
                loss, gradient, direct = self._differentiate(loss_of, torch.cat(embedded))
                for rows in micro_batches:
                    is_last = rows is micro_batches[-1]
                    with self._ddp.no_sync() if self._ddp and not is_last else nullcontext():
                        self._backward(forward(rows), gradient[rows], is_last)
        self._add_direct_gradients(direct)
        return loss

    def _differentiate(
        self, loss_of: Callable[[Tensor], Tensor], outputs: Tensor
    ) -> tuple[Tensor, Tensor, Sequence[Tensor | None]]:
        """The loss, its gradient for the outputs, and that for any weights that it uses itself."""
        leaf = outputs.detach().float().requires_grad_()
        loss = loss_of(leaf)
        gradient, *direct = torch.autograd.grad(loss, [leaf, *self._weights], allow_unused=True)
        return loss.detach(), gradient, direct

    def _backward(self, outputs: Tensor, gradient: Tensor, is_last: bool) -> None:
        self._precision.backward((outputs.float() * gradient).sum(), is_last)

    def _add_direct_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        """Adds the gradients of weights in the loss itself, such as a learnt temperature.

        They bypass `forward`, so neither DDP nor loss scaling has seen them.
        """
        for weight, gradient in zip(self._weights, gradients, strict=True):
            if gradient is None:
                continue
            mean = torch.zeros_like(weight).add_(gradient, alpha=1 / self._world.size)
            if self._world.size > 1:
                dist.all_reduce(mean)
            weight.grad = mean if weight.grad is None else weight.grad.add_(mean)

    @contextmanager
    def _statistics_updated_once(self) -> Iterator[Callable[[float], None]]:
        """Leaves BatchNorm with the mean of the updates that each micro-batch would make alone."""
        before = [buffer.clone() for buffer in self._statistics]
        after = [torch.zeros_like(buffer) for buffer in self._statistics]

        def collect(fraction_of_batch: float) -> None:
            for buffer, start, total in zip(self._statistics, before, after, strict=True):
                if buffer.is_floating_point():
                    total.add_(buffer, alpha=fraction_of_batch)
                else:
                    total.copy_(buffer)
                buffer.copy_(start)

        yield collect
        for buffer, total in zip(self._statistics, after, strict=True):
            buffer.copy_(total)


def _distributed(training: Training, world: World) -> DistributedDataParallel:
    is_cuda = world.device.type == "cuda"
    known = signature(DistributedDataParallel).parameters  # newer versions have renamed an option
    buffer_option = (
        "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
    )
    options: dict[str, Any] = {
        "find_unused_parameters": training.custom_network or training.custom_method,
        buffer_option: False,
    }
    ddp = DistributedDataParallel(training.method, [world.device] if is_cuda else None, **options)
    if not is_cuda:
        ddp.register_comm_hook(None, _mean_in_rank_order)
    return ddp


def _mean_in_rank_order(_: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A DDP hook that averages the gradients in a fixed order, so that a resume is exact.

    The rounding of a ring all-reduce depends on DDP's buckets, which differ after a resume.
    """
    parts = [torch.empty_like(bucket.buffer()) for _ in range(dist.get_world_size())]
    gathering = dist.all_gather(parts, bucket.buffer(), async_op=True).get_future()

    def mean(gathered: torch.futures.Future[Any]) -> Tensor:
        gathered.wait()  # raises if a process has died
        return sum(parts[1:], parts[0]) / len(parts)

    return gathering.then(mean)
