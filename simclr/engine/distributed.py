"""The processes of a job, and the collective operations between them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional as F

from simclr.engine.core_sharing import sharing_cores
from simclr.engine.devices import full_float32, job_size, without_autocast
from simclr.io.errors import ReportedError, TrainingError, UserError, first_line
from simclr.io.processes import reusing_freed_memory

T = TypeVar("T")
_STEP_TIMEOUT = timedelta(minutes=30)
_RANK_ZERO_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class World:
    """This process's device and rank, among `size` processes. Rank 0 prints and writes."""

    device: torch.device
    rank: int = 0
    size: int = 1
    _cpu_group: Any = None  # a gloo group, so that exchanging values never waits for a GPU
    frozen_precision: str = "fp32"  # the precision in which frozen encoders run

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def share(self, count: int, rank: int | None = None) -> slice:
        """A process's slice of `count` rows. The slices differ by one row at most."""
        rank = self.rank if rank is None else rank
        return slice(count * rank // self.size, count * (rank + 1) // self.size)

    def gather(self, own: Tensor, count: int) -> Tensor:
        """Concatenates the processes' slices of `count` rows. Gradients flow back to each."""
        return own if self.size == 1 else _Gather.apply(own, count, self)

    def largest(self, values: Sequence[float]) -> list[float]:
        """The maximum of each value over all processes."""
        return self._reduce(values, dist.ReduceOp.MAX)

    def mean(self, values: Sequence[float]) -> list[float]:
        return [total / self.size for total in self._reduce(values, dist.ReduceOp.SUM)]

    def _reduce(self, values: Sequence[float], operation: Any) -> list[float]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, operation, self._cpu_group, async_op=True).wait(_STEP_TIMEOUT)
        return tensor.tolist()

    def wait_for_all(self) -> None:
        """A barrier. Unlike a step, it may take as long as decoding a data set does."""
        if self.size > 1:
            dist.barrier(self._cpu_group)

    def collect(self, own: T) -> list[T]:
        """Gives every process's object on rank 0, and an empty list on the other ranks."""
        if self.size == 1:
            return [own]
        everyone: list[Any] = [None] * self.size if self.is_rank_zero else []
        dist.gather_object(own, everyone or None, dst=0, group=self._cpu_group)
        return everyone

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        """Runs `action` on rank 0. Every process gets its result, or its error."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None]
        if self.is_rank_zero:
            try:
                outcome[0] = action()
            except ReportedError as error:
                error.on_every_rank = True
                outcome[0] = error
        dist.broadcast_object_list(outcome, src=0, group=self._cpu_group)
        if isinstance(outcome[0], ReportedError):
            raise outcome[0]
        return outcome[0]


class _Gather(torch.autograd.Function):
    """An all-gather of uneven slices that passes gradients back."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, count: int, world: World) -> Tensor:
        ctx.own = world.share(count)
        longest = -(-count // world.size)
        padded = F.pad(own, [0, 0] * (own.ndim - 1) + [0, longest - len(own)]).contiguous()
        parts = [torch.empty_like(padded) for _ in range(world.size)]
        dist.all_gather(parts, padded)
        shares = (world.share(count, rank) for rank in range(world.size))
        return torch.cat(
            [part[: at.stop - at.start] for part, at in zip(parts, shares, strict=True)]
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient)
        return gradient[ctx.own], None, None


@contextmanager
def joined_world(device: torch.device) -> Iterator[World]:
    """Prepares the device, and joins any distributed job that the environment describes."""
    alone = nullcontext(World(device))
    with (
        # The caller's generators are restored, and its grad mode and autocast do not apply.
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.inference_mode(False),
        torch.enable_grad(),
        without_autocast("cpu"),
        without_autocast(device.type),
        reusing_freed_memory(),
        sharing_cores(),
        full_float32() if device.type == "cuda" else nullcontext(),
        alone if job_size() == 1 else _process_group(device) as world,
    ):
        yield world


@contextmanager
def _process_group(device: torch.device) -> Iterator[World]:
    if device.type == "cuda" and not dist.is_nccl_available():
        raise UserError(
            "several GPUs need NCCL, which this torch lacks, as it does on Windows. Use one GPU, "
            "or run in WSL."
        )
    ours = not dist.is_initialized()
    if ours:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_STEP_TIMEOUT)
    cpu_group = dist.new_group(backend="gloo", timeout=_RANK_ZERO_TIMEOUT)
    try:
        yield World(device, dist.get_rank(), dist.get_world_size(), cpu_group)
    except RuntimeError as error:
        from_transport = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
        if isinstance(error, ReportedError) or not from_transport:
            raise
        raise TrainingError(
            f"lost contact with another process of the job ({first_line(error)}). Its own output "
            "says why. To resume from the last checkpoint, run the job again with --resume."
        ) from error
    dist.destroy_process_group(None if ours else cpu_group)
