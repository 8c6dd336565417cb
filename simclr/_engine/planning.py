"""Fills in the `auto` settings that pretraining and fine-tuning share."""

import math
import shutil
from importlib.util import find_spec
from typing import TypeVar

from torch import Tensor, nn

from simclr._config.fields import or_else, resolved
from simclr._config.schema import TrainingSettings
from simclr._console import notice
from simclr._engine.devices import choose_precision, describe_device
from simclr._engine.memory import inputs_that_fit
from simclr._engine.precision import find_apex_amp
from simclr._engine.world import World
from simclr._errors import UserError
from simclr._optim.factory import scaled_rate
from simclr._optim.schedule import AUTO_WARMUP, total_steps

S = TypeVar("S", bound=TrainingSettings)
_RATES = {"adam": 1e-3, "sgd": 0.06, "lars": 0.6, "muon": 0.02}
_DECAYS = {"adam": 0.05, "sgd": 5e-4, "lars": 1e-6, "muon": 0.01}
_COUPLED_DECAY = 1e-6
_COMPILE_STEPS, _COMPILE_MINUTES = 20_000, 20  # shorter runs do not earn the wait back


def with_precision(settings: S, world: World) -> S:
    name = "fp16" if settings.fp16_precision else settings.precision
    if settings.amp_backend == "apex":
        find_apex_amp(world.device)
        own = "fp32" if settings.apex_opt_level == "O0" else "fp16"
        if name not in ("auto", own):
            raise UserError(
                f"apex at {settings.apex_opt_level} trains in {own}, but the precision is {name}. "
                "Drop one of the two."
            )
        return settings.updated(precision=own)
    return settings.updated(precision=choose_precision(name, world.device))


def with_batch(settings: S, usual: int, images: int, world: World) -> S:
    batch = or_else(settings.batch_size, min(max(usual, 2 * world.size), images))
    if batch > images:
        notice(f"batch_size is reduced from {batch:,} to {images:,}, the number of training images")
    if min(batch, images) < world.size:
        raise UserError(
            f"a batch of {min(batch, images)} cannot be shared by {world.size} processes. "
            "Raise batch_size, or use fewer processes."
        )
    return settings.updated(batch_size=min(batch, images))


def with_rates(settings: S, boost: float) -> S:
    """`boost` is how much faster or slower than a stock ResNet this network should be moved."""
    at_256 = 1 / 16 if settings.learning_rate_scaling == "sqrt" else 1
    decay = _COUPLED_DECAY if settings.coupled_weight_decay else _DECAYS[settings.optimizer]
    rate = float(f"{_RATES[settings.optimizer] * boost * at_256:.3g}")
    return settings.updated(
        learning_rate=or_else(settings.learning_rate, rate),
        weight_decay=or_else(settings.weight_decay, decay),
    )


def with_length(settings: S, usual_epochs: int, images: int, world: World) -> S:
    if settings.epochs == "auto":
        settings = settings.updated(epochs=usual_epochs)
    per_epoch = images // resolved(settings.batch_size)
    if steps := total_steps(settings, per_epoch):
        warmup = float(f"{AUTO_WARMUP * steps / per_epoch:.3g}")
        settings = settings.updated(warmup_epochs=or_else(settings.warmup_epochs, warmup))
    is_long = (steps or 0) >= _COMPILE_STEPS or (settings.max_minutes or 0) >= _COMPILE_MINUTES
    pays = is_long and world.device.type == "cuda" and settings.amp_backend == "native"
    return settings.updated(compile=or_else(settings.compile, pays and _can_compile()))


def _can_compile() -> bool:
    return find_spec("triton") is not None and any(map(shutil.which, ("cc", "gcc", "clang")))


def with_micro_batch(settings: S, model: nn.Module, example: Tensor, views: int, world: World) -> S:
    own = math.ceil(resolved(settings.batch_size) / world.size)
    if settings.micro_batch_size != "auto":
        return settings.updated(micro_batch_size=min(own, settings.micro_batch_size))
    fit = max(1, inputs_that_fit(model, example, world.device, settings.precision) // views)
    passes = int(world.largest([math.ceil(own / fit)])[0])
    if passes > 1:
        notice(
            f"{own:,} images would not fit in memory at once, so each step takes {passes} passes "
            "(micro_batch_size); the loss still covers the whole batch"
        )
    return settings.updated(micro_batch_size=math.ceil(own / passes))


def training_rows(settings: S, given: S, images: int, world: World) -> list[tuple[str, str]]:
    """The lines of the plan about training. `given` shows which values `auto` chose."""
    batch, micro = resolved(settings.batch_size), resolved(settings.micro_batch_size)
    steps = total_steps(settings, images // batch)
    length = f"{settings.max_minutes} minutes"
    if steps:
        length = f"{steps:,} steps, {steps / (images // batch):.4g} epochs"
    split = f", in passes of {micro}" if micro * world.size < batch else ""
    rate = scaled_rate(resolved(settings.learning_rate), settings)
    processes = f" x {world.size} processes" if world.size > 1 else ""
    extras = ", apex" * (settings.amp_backend == "apex") + ", compiled" * (settings.compile is True)
    return [
        ("length", length + because(given.epochs, "suits this device and data")),
        ("batch", f"{batch:,} images{split}" + because(given.batch_size, "suits this device")),
        (
            "optimizer",
            f"{settings.optimizer}, rate {rate:.3g}, decay {settings.weight_decay:g}"
            + because(given.learning_rate, "suits this backbone"),
        ),
        (
            "device",
            f"{describe_device(world.device)}{processes}, {settings.precision}{extras}"
            + because(given.fp16_precision or given.precision, "the fastest precision it has"),
        ),
    ]


def because(given: object, reason: str) -> str:
    return f"  (auto: {reason})" if given == "auto" else ""
