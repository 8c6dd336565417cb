"""One training step of any Method. It never waits for a value from the device."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from simclr.engine.cpu_kernels import CpuKernels
from simclr.engine.devices import explaining_batch_errors, is_out_of_memory
from simclr.engine.distributed import World
from simclr.engine.gradient_cache import GradientCache
from simclr.engine.method import Batch, Measures
from simclr.engine.precision import ApexPrecision, Precision
from simclr.engine.training import Training, memory_format
from simclr.io.console import notice
from simclr.io.errors import TrainingError, UserError
from simclr.io.migrations import stored_method_state
from simclr.randomness import NETWORK, VIEWS, seed_generator, seed_of


class Step:
    """Makes the views of a batch, backpropagates its loss, and updates the weights."""

    def __init__(self, training: Training, world: World) -> None:
        self.method, self._views, self._world = training.method, training.views, world
        self._settings = settings = training.settings
        self._optimizer, self._micro_batch_size = training.optimizer, settings.micro_batch_size
        if world.size > 1 and world.device.type == "cuda":
            _convert_to_sync_batch_norm(self.method)
        self._precision = Precision(self._optimizer, world.device, settings.precision)
        if settings.amp_backend == "apex":
            level = settings.apex_opt_level
            self._precision = ApexPrecision(
                self.method.network, self._optimizer, world.device, level
            )
        # A method's own modules, such as a frozen teacher, stay in eval mode if it put them there.
        own_modules = set(self.method.modules()) - {self.method, *self.method.network.modules()}
        self._in_eval_mode = [module for module in own_modules if not module.training]
        self._frozen = [weight for weight in self.method.parameters() if not weight.requires_grad]
        self._enter_train_mode()
        self._gradient_cache = GradientCache(training, self._precision, world)
        self._loss = torch.compile(self.method.loss) if settings.compile else self.method.loss
        self._memory_format = memory_format(world.device, training.custom_network)
        needs_torchs_kernels = (
            training.custom_network or settings.compile or world.device.type != "cpu"
        )
        self._kernels = nullcontext if needs_torchs_kernels else CpuKernels
        self._first_bad_step = torch.zeros((), dtype=torch.int64, device=world.device)

    def __call__(self, batch: Batch, is_logged: bool) -> Measures:
        """Updates the weights. Gives `train_loss`, and on a logged step the other values to log."""
        measures: dict[str, Tensor | float] = {}
        gathered = torch.empty(0)

        def loss_of(own_outputs: Tensor) -> Tensor:
            nonlocal gathered
            count, own = len(batch.labels), batch.own
            outputs = self._world.gather(own_outputs, count)
            gathered = outputs.detach()
            if is_logged:
                with torch.no_grad():
                    measures.update(self.method.measure(gathered, batch))
            weight = (own.stop - own.start) * self._world.size / count  # slices may be uneven
            return self._loss(outputs, batch) * weight

        measures["train_loss"] = loss = self._backpropagate(batch, loss_of)
        is_first_bad = (self._first_bad_step == 0) & ~loss.isfinite()
        self._first_bad_step += is_first_bad * batch.step  # `check_loss` reads it later
        if is_logged or self._settings.clip_grad_norm:
            measures["gradient_norm"] = self._clip_gradient()
        with explaining_batch_errors(self._micro_batch_size):  # the first step allocates its state
            self._precision.step()  # optimizer.step(), with any loss scaling
        with torch.no_grad():
            self.method.after_step(gathered, batch)
        if any(weight.requires_grad for weight in self._frozen):
            raise UserError(
                "a parameter was unfrozen during the run, but the optimizer holds only those that "
                "required a gradient at the start. Leave it trainable, and detach it at first."
            )
        return measures | {"cosine_lr_decay": self._optimizer.param_groups[0]["lr"]}

    def _backpropagate(self, batch: Batch, loss_of: Callable[[Tensor], Tensor]) -> Tensor:
        """Runs the forward and backward passes, and halves the micro-batch if memory runs out."""
        # A retry would leave other processes waiting, and apex in the middle of a backward pass.
        may_retry = self._world.size == 1 and self._settings.amp_backend == "native"
        while True:
            size = self._micro_batch_size
            self._optimizer.zero_grad()
            with explaining_batch_errors(size):
                try:
                    slices, forward = self._micro_batches(batch), partial(self._forward, batch)
                    return self._gradient_cache.backpropagate(slices, forward, loss_of)
                except (RuntimeError, MemoryError) as error:
                    if not (may_retry and is_out_of_memory(error) and size >= 4):
                        raise
            self._micro_batch_size = math.ceil(size / 2)
            notice(
                f"out of memory at step {batch.step:,}, so a micro-batch now has up to "
                f"{self._micro_batch_size:,} images; the loss still covers the whole batch"
            )

    def _micro_batches(self, batch: Batch) -> list[slice]:
        """Every process gets the same number of them, which synchronised BatchNorm needs."""
        per_process = len(batch.labels) / self._world.size
        parts = min(math.floor(per_process), math.ceil(per_process / self._micro_batch_size))
        ends = ((batch.own.stop - batch.own.start) * part // parts for part in range(parts + 1))
        return [slice(*pair) for pair in pairwise(ends)]

    def _forward(self, batch: Batch, rows: slice) -> Tensor:
        seed, position = self._settings.seed, batch.own.start + rows.start
        views = self._views(
            batch.images.rows(rows.start, rows.stop), (seed, VIEWS, batch.step), position
        )
        # Seeding here makes dropout repeat in the second pass over a micro-batch, and on a resume.
        seed_generator(self._world.device, seed_of(seed, NETWORK, batch.step, position))
        inputs = [views] if isinstance(views, Tensor) else views
        return self.call(self._gradient_cache.method, *inputs)

    def call(self, network: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Calls the method, or a part of it, in the precision and memory format of training."""
        with self._precision.autocast(), self._kernels():
            return network(*map(self.prepared, inputs))

    def prepared(self, inputs: Tensor) -> Tensor:
        """Images [N, C, H, W] or views [N, V, C, H, W], as the network's weights expect them."""
        if inputs.ndim == 5:
            return self.prepared(inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2])
        inputs = self._precision.cast(inputs)
        return inputs.contiguous(memory_format=self._memory_format) if inputs.ndim == 4 else inputs

    def _clip_gradient(self) -> Tensor:
        """Clips the gradient if the settings ask for it, and gives its norm before clipping."""
        weights = [weight for weight in self._precision.weights() if weight.grad is not None]
        norm = nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None])
        if self._settings.clip_grad_norm:
            nn.utils.clip_grads_with_norm_(weights, self._settings.clip_grad_norm, norm)
        return norm

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, with the BatchNorm statistics of rank 0. Every process must enter this."""
        if self._world.size > 1:
            for buffer in self.method.network.buffers():
                dist.broadcast(buffer, src=0)
        self.method.eval()
        with torch.no_grad():
            yield
        self._enter_train_mode()

    def _enter_train_mode(self) -> None:
        self.method.train()
        for module in self._in_eval_mode:
            module.training = False

    def check_loss(self) -> None:
        """Stops the run if the loss of any step, on any process, was not finite."""
        step = -self._world.largest([-(int(self._first_bad_step) or math.inf)])[0]
        if step < math.inf:
            raise _diverged("the loss", int(step))

    def check_weights(self, step: int) -> None:
        """Stops the run if a loss or a weight is not finite."""
        self.check_loss()
        tensors = [*self.method.parameters(), *self.method.network.buffers()]
        is_finite = all(each.isfinite().all() for each in tensors if each.is_floating_point())
        if self._world.largest([not is_finite])[0]:
            raise _diverged("a weight", step)

    def state_dict(self) -> dict[str, Any]:
        own = self.method.state_dict().items()
        return {
            "model": self.method.network.state_dict(),
            "method": {key: value for key, value in own if not key.startswith("network.")},
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._precision.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, needed = stored_method_state(state), self.method.state_dict()
        if differing := saved.keys() ^ needed.keys():
            raise UserError(
                f"cannot resume, since only one of the checkpoint and {type(self.method).__name__} "
                f"has {min(differing)}. Give the method, model and loss that the run began with."
            )
        self.method.load_state_dict(saved)
        self._optimizer.zero_grad()  # apex makes its float32 weights here, and the state needs them
        self._optimizer.load_state_dict(state["optimizer"])
        # Fused optimizers assume that a weight and its state share a memory format, and the
        # checkpoint may come from a device that trains in another one.
        for weight, its_state in self._optimizer.state.items():
            for key, value in its_state.items():
                if isinstance(value, Tensor) and value.ndim > 1 and value.shape == weight.shape:
                    its_state[key] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
        self._precision.load_state_dict(state["scaler"])


def _convert_to_sync_batch_norm(method: nn.Module) -> None:
    # timm's BatchNorm holds an activation, which torch's conversion would drop.
    if any(type(part).__module__.startswith("timm.") for part in method.modules()):
        from timm.layers import convert_sync_batchnorm

        convert_sync_batchnorm(method)
    else:
        nn.SyncBatchNorm.convert_sync_batchnorm(method)


def _diverged(what: str, step: int) -> TrainingError:
    error = TrainingError(
        f"{what} is not finite at step {step:,}. The last checkpoint is from before that. Likely "
        "causes: too high a learning_rate or too short a warmup_epochs; overflow in fp16 (try "
        "precision=bf16 or fp32); a tiny loss.temperature; or extreme values in the data. "
        "clip_grad_norm=1 may also help."
    )
    error.on_every_rank = True
    return error
