"""The training step that pretraining and fine-tuning share."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch import distributed as dist

from simclr._config.fields import resolved
from simclr._config.schema import TrainingSettings
from simclr._engine.devices import seed_generator, tensor_float32
from simclr._engine.memory import explaining_batch_errors
from simclr._engine.order import NETWORK, VIEWS, Order
from simclr._engine.passes import Passes, split_evenly, with_shared_batch_norm
from simclr._engine.precision import ApexPrecision, NativePrecision, Precision, find_apex_amp
from simclr._engine.shortcuts import Shortcuts
from simclr._engine.world import World
from simclr._errors import TrainingError
from simclr._optim.schedule import Schedule


class Objective(Protocol):
    def load(self, batches: Iterable[np.ndarray]) -> Generator[Any, None, None]:
        """The data of each batch of rows. It may read ahead."""

    def inputs(self, data: Any, piece: slice, key: tuple[int, ...], position: int) -> Tensor:
        """What the network takes for a piece that starts at `position` in the global batch."""

    def outputs(self, result: Any) -> Tensor:
        """The part of the network's result that the loss needs, with one row for each image."""

    def loss(self, outputs: Tensor, rows: np.ndarray, own: slice) -> Tensor:
        """The mean loss of the images `own`, given the outputs of the global batch."""

    def measure(self, outputs: Tensor, rows: np.ndarray) -> dict[str, float]:
        """What else to log about the global batch."""


class Engine:
    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        optimizer: torch.optim.Optimizer,
        order: Order,
        settings: TrainingSettings,
        world: World,
        is_callers_model: bool = False,
    ) -> None:
        self.objective, self.order, self.settings, self.world = objective, order, settings, world
        self.schedule = Schedule.of(settings, order.steps_per_epoch)
        self.step, self.seconds, self.progress = 0, 0.0, 0.0
        self._peak_rates = [group["lr"] for group in optimizer.param_groups]
        if world.size > 1 and world.device.type == "cuda":
            model = with_shared_batch_norm(model)
        self._precision: Precision
        if settings.amp_backend == "apex":
            amp = find_apex_amp(world.device)
            self._precision = ApexPrecision(model, optimizer, amp, settings.apex_opt_level)
        else:
            self._precision = NativePrecision(model, optimizer, world.device, settings.precision)
        self.model, self.optimizer = self._precision.model, self._precision.optimizer
        self._passes = Passes(self._precision, world, resolved(settings.compile))
        # A caller's module may rely on a memory layout, or recompute outside our context.
        self._has_shortcuts = world.device.type == "cpu" and not (
            settings.compile or is_callers_model
        )
        self._first_bad_step = torch.zeros((), dtype=torch.int64, device=world.device)

    def steps(self) -> Generator[dict[str, float], None, None]:
        """Trains to the end of the schedule. Yields after each step, with what to log, if any."""
        own = self.world.share(self.order.batch_size)
        batches, ahead = self.order.batches(self.step), self.order.batches(self.step)
        origin, window = time.monotonic() - self.seconds, _Window(self.step)
        self.model.train()
        with closing(self.objective.load(rows[own] for rows in ahead)) as loaded:
            while self.progress < 1:
                asked = time.monotonic()
                rows, data = next(batches), next(loaded)
                window.waited += time.monotonic() - asked
                clock = time.monotonic() - origin if self.world.is_lead else 0.0
                self.step, (self.seconds,) = self.step + 1, self.world.largest([clock])
                self.progress = self.schedule.progress(self.step, self.seconds)
                logged = (
                    self.step % self.settings.log_every_n_steps == 0
                    or self.step == 1
                    or self.progress == 1
                )
                with explaining_batch_errors(
                    "micro_batch_size", resolved(self.settings.micro_batch_size)
                ):
                    values = self._train(rows, data, own, logged)
                if logged:
                    self.check_loss()
                    values |= window.close(self.step, self.order.batch_size)
                yield values

    def _train(self, rows: np.ndarray, data: Any, own: slice, logged: bool) -> dict[str, float]:
        factor = self.schedule.factor(self.step, self.progress)
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * factor
        values: dict[str, float] = {}

        def forward(piece: slice) -> Tensor:
            position, seed = own.start + piece.start, self.settings.seed
            inputs = self.objective.inputs(data, piece, (seed, VIEWS, self.step), position)
            # Seeded here, so that dropout repeats in a replay and after a resume.
            entropy = np.random.SeedSequence([seed, NETWORK, self.step, position])
            seed_generator(self.world.device, int(entropy.generate_state(1)[0]))
            with tensor_float32(self.world.device), self._running_network():
                return self.objective.outputs(self._passes.model(inputs))

        def loss_of(outputs: Tensor) -> Tensor:
            outputs = self.world.gather(outputs, len(rows))
            if logged:
                values.update(self.objective.measure(outputs.detach(), rows))
            weight = (own.stop - own.start) * self.world.size / len(rows)  # shares may be uneven
            return self.objective.loss(outputs, rows, own) * weight

        self.optimizer.zero_grad()
        loss = self._passes.backpropagate(self._pieces(own), forward, loss_of)
        is_first_bad = (self._first_bad_step == 0) & ~loss.isfinite()
        self._first_bad_step += is_first_bad * self.step  # read later, so as not to wait for it
        if logged or self.settings.clip_grad_norm:
            weights = [weight for weight in self._precision.weights() if weight.grad is not None]
            norm = nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None])
            if self.settings.clip_grad_norm:
                nn.utils.clip_grads_with_norm_(weights, self.settings.clip_grad_norm, norm)
            if logged:
                values["train_loss"] = self.world.mean([loss.item()])[0]
                values["gradient_norm"] = norm.item()
                values["cosine_lr_decay"] = self._peak_rates[0] * factor
        self._precision.step()
        return values

    @contextmanager
    def _running_network(self) -> Iterator[None]:
        with self._precision.autocast(), Shortcuts() if self._has_shortcuts else nullcontext():
            yield

    def _pieces(self, own: slice) -> list[slice]:
        """As many on every process, since synchronised BatchNorm meets in each."""
        fewest, most = (f(self.order.batch_size / self.world.size) for f in (math.floor, math.ceil))
        parts = min(fewest, math.ceil(most / resolved(self.settings.micro_batch_size)))
        return split_evenly(own.stop - own.start, parts)

    def check_loss(self) -> None:
        step = -self.world.largest([-(int(self._first_bad_step) or math.inf)])[0]
        if step < math.inf:
            raise self._diverged("the loss", int(step))

    def check_weights(self) -> None:
        self.check_loss()
        tensors = (*self.model.parameters(), *self.model.buffers())
        finite = all(tensor.isfinite().all() for tensor in tensors if tensor.is_floating_point())
        if self.world.largest([not finite])[0]:
            raise self._diverged("a weight", self.step)

    def _diverged(self, what: str, step: int) -> TrainingError:
        error = TrainingError(
            f"{what} is not finite at step {step:,}; no checkpoint was replaced since. Likely "
            "causes: too high a learning_rate or too short a warmup_epochs; overflow in fp16 (try "
            "precision=bf16 or fp32); a tiny loss.temperature; or extreme values in the data. "
            "clip_grad_norm=1 may also help."
        )
        error.on_every_rank = True
        return error

    @contextmanager
    def evaluating(self) -> Iterator[Callable[[Tensor], Any]]:
        """The lead's model in eval mode, as a function. Every process must enter this."""
        self.check_weights()
        if self.world.size > 1:
            for buffer in self.model.buffers():
                dist.broadcast(buffer, src=0)

        @torch.no_grad()
        def predict(inputs: Tensor) -> Any:
            with self._running_network():
                return self.model(inputs)

        self.model.eval()
        yield predict
        self.model.train()

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self._precision.state_dict(),
            "clock": [self.step, self.seconds, self.progress, self.schedule.peak_at],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.zero_grad()  # apex makes its float32 weights here, and the state needs them
        self.optimizer.load_state_dict(state["optimizer"])
        self._precision.load_state_dict(state["scaler"])
        self.step, self.seconds, self.progress, self.schedule.peak_at = state["clock"]


class _Window:
    """The speed since the last logged step."""

    def __init__(self, step: int) -> None:
        self._step, self._opened, self.waited = step, time.monotonic(), 0.0

    def close(self, step: int, batch_size: int) -> dict[str, float]:
        seconds = max(time.monotonic() - self._opened, 1e-9)
        values = {
            "images_per_second": (step - self._step) * batch_size / seconds,
            "data_wait_share": self.waited / seconds,
        }
        self._step, self._opened, self.waited = step, time.monotonic(), 0.0
        return values
