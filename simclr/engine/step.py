"""One training step of any method: tensors in, tensors out. It reads nothing from the device."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Generic

import torch
from torch import Tensor, nn
from torch import distributed as dist

from simclr.config.schema import ResolvedTraining
from simclr.engine.batches import Batch, T, Views
from simclr.engine.cpu_kernels import CpuKernels
from simclr.engine.devices import explaining_batch_errors, is_out_of_memory
from simclr.engine.distributed import World
from simclr.engine.gradient_cache import GradientCache, split_evenly, with_sync_batch_norm
from simclr.engine.method import Measures, Method
from simclr.engine.precision import precision_for
from simclr.io.console import notice
from simclr.io.errors import TrainingError
from simclr.randomness import NETWORK, VIEWS, seed_generator, seed_of

_NETWORK = "network."  # left out of a checkpoint's keys


class Step(Generic[T]):
    """Makes the views of a batch, backpropagates its loss, and updates the weights."""

    def __init__(
        self,
        method: Method,
        views: Views[T],
        optimizer: torch.optim.Optimizer,
        settings: ResolvedTraining,
        world: World,
    ) -> None:
        self.method, self._views, self._settings, self._world = method, views, settings, world
        self._optimizer, self._micro_batch_size = optimizer, settings.micro_batch_size
        self._peak_rates = [group["lr"] for group in optimizer.param_groups]
        if world.size > 1 and world.device.type == "cuda":
            method.network = with_sync_batch_norm(method.network)
        self._precision = precision_for(method.network, optimizer, settings, world.device)
        self._gradient_cache = GradientCache(
            method.train(), self._precision, world, settings.compile
        )
        self._loss = torch.compile(method.loss) if settings.compile else method.loss
        self._layout = method.memory_format(world.device)
        is_plain_cpu = method.takes_cpu_shortcuts(world.device) and not settings.compile
        self._kernels = CpuKernels if is_plain_cpu else nullcontext
        self._first_bad_step = torch.zeros((), dtype=torch.int64, device=world.device)

    def __call__(self, batch: Batch[T], rate_factor: float, measured: bool) -> Measures:
        """Updates the weights. Gives `train_loss`, and if `measured`, the rest of what to log."""
        measures: Measures = {}
        for group, peak in zip(self._optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * rate_factor

        def loss_of(embeddings: Tensor) -> Tensor:
            count, own = len(batch.labels), batch.own
            embeddings = self._world.gather(embeddings, count)
            if measured:
                measures.update(self.method.measure(embeddings.detach(), batch.labels))
            weight = (own.stop - own.start) * self._world.size / count  # shares may be uneven
            return self._loss(embeddings, batch.labels, own) * weight

        loss = self._backpropagate(batch, loss_of)
        is_first_bad = (self._first_bad_step == 0) & ~loss.isfinite()
        self._first_bad_step += is_first_bad * batch.step  # read later, so as not to wait for it
        measures["train_loss"] = loss
        if measured or self._settings.clip_grad_norm:
            measures["gradient_norm"] = self._clip()
        with explaining_batch_errors(self._micro_batch_size):  # the first step makes its state
            self._precision.step()
        return measures | {"cosine_lr_decay": self._peak_rates[0] * rate_factor}

    def _backpropagate(self, batch: Batch[T], loss_of: Callable[[Tensor], Tensor]) -> Tensor:
        """Takes the gradient, and halves the micro-batch whenever memory runs out."""
        # Other processes would be left waiting in a collective, and apex in the middle of a pass.
        may_retry = self._world.size == 1 and self._settings.amp_backend == "native"
        while True:
            size = self._micro_batch_size
            self._optimizer.zero_grad()
            with explaining_batch_errors(size):
                try:
                    pieces, forward = self._micro_batches(batch), partial(self._embed, batch)
                    return self._gradient_cache.backpropagate(pieces, forward, loss_of)
                except (RuntimeError, MemoryError) as error:
                    if not (may_retry and is_out_of_memory(error) and size >= 4):
                        raise
            self._micro_batch_size = math.ceil(size / 2)
            notice(
                f"out of memory at step {batch.step:,}, so a pass now takes up to "
                f"{self._micro_batch_size:,} images; the loss still covers the whole batch"
            )

    def _micro_batches(self, batch: Batch[T]) -> list[slice]:
        """The micro-batches. Each process has as many, since synchronised BatchNorm needs it."""
        share = len(batch.labels) / self._world.size
        parts = min(math.floor(share), math.ceil(share / self._micro_batch_size))
        return split_evenly(batch.own.stop - batch.own.start, parts)

    def _embed(self, batch: Batch[T], piece: slice) -> Tensor:
        seed, position = self._settings.seed, batch.own.start + piece.start
        images = batch.images.rows(piece.start, piece.stop)
        inputs = self._views(images, (seed, VIEWS, batch.step), position)
        # Seeded here, so that dropout repeats in a replay and after a resume.
        seed_generator(self._world.device, seed_of(seed, NETWORK, batch.step, position))
        return self.through(self._gradient_cache.method, inputs)

    def through(self, network: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Calls the method, or a part of it, in the precision and the layout of training."""
        with self._precision.autocast(), self._kernels():
            return network(self.laid_out(inputs))

    def laid_out(self, inputs: Tensor) -> Tensor:
        return inputs.contiguous(memory_format=self._layout) if inputs.ndim == 4 else inputs

    def _clip(self) -> Tensor:
        """Clips the gradient if asked, and gives its norm before that."""
        weights = [weight for weight in self._precision.weights() if weight.grad is not None]
        norm = nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None])
        if self._settings.clip_grad_norm:
            nn.utils.clip_grads_with_norm_(weights, self._settings.clip_grad_norm, norm)
        return norm

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, with the lead's statistics. Every process must enter this."""
        if self._world.size > 1:
            for buffer in self.method.network.buffers():
                dist.broadcast(buffer, src=0)
        self.method.eval()
        with torch.no_grad():
            yield
        self.method.train()

    def check_loss(self) -> None:
        step = -self._world.largest([-(int(self._first_bad_step) or math.inf)])[0]
        if step < math.inf:
            raise _diverged("the loss", int(step))

    def check_weights(self, step: int) -> None:
        self.check_loss()
        tensors = self.method.network.state_dict().values()
        finite = all(tensor.isfinite().all() for tensor in tensors if tensor.is_floating_point())
        if self._world.largest([not finite])[0]:
            raise _diverged("a weight", step)

    def state_dict(self) -> dict[str, Any]:
        state = self.method.state_dict()
        return {
            "model": {key.removeprefix(_NETWORK): tensor for key, tensor in state.items()},
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._precision.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        keys = {key.removeprefix(_NETWORK): key for key in self.method.state_dict()}
        self.method.load_state_dict({keys.get(k, k): v for k, v in state["model"].items()})
        self._optimizer.zero_grad()  # apex makes its float32 weights here, and the state needs them
        self._optimizer.load_state_dict(state["optimizer"])
        self._precision.load_state_dict(state["scaler"])


def _diverged(what: str, step: int) -> TrainingError:
    error = TrainingError(
        f"{what} is not finite at step {step:,}; no checkpoint was replaced since. Likely "
        "causes: too high a learning_rate or too short a warmup_epochs; overflow in fp16 (try "
        "precision=bf16 or fp32); a tiny loss.temperature; or extreme values in the data. "
        "clip_grad_norm=1 may also help."
    )
    error.on_every_rank = True
    return error
