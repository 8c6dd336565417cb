"""Resolves the `auto` settings that pretraining, fine-tuning and distillation share."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from simclr.config.fields import if_auto, parse_percentage
from simclr.config.schema import AUTO_EVAL_EVERY, AUTO_WARMUP, ResolvedTraining, TrainingSettings
from simclr.engine.clock import Schedule, total_steps
from simclr.engine.devices import choose_precision, describe_device, images_that_fit
from simclr.engine.distributed import World
from simclr.engine.optimizers import scaled_learning_rate
from simclr.engine.precision import find_apex_amp
from simclr.io.console import notice, pluralize
from simclr.io.errors import UserError, first_line

S = TypeVar("S", bound=TrainingSettings)
Resolved = TypeVar("Resolved", bound=ResolvedTraining)
_LEARNING_RATES = {"adam": 1e-3, "sgd": 0.06, "lars": 0.6, "muon": 0.02}
_WEIGHT_DECAYS = {"adam": 0.05, "sgd": 5e-4, "lars": 1e-6, "muon": 0.01}
_COUPLED_WEIGHT_DECAY = 1e-6
# In a shorter run, compiling costs more than it saves.
_COMPILE_STEPS, _COMPILE_MINUTES = 20_000, 20


class Workload(NamedTuple):
    """What is to be trained, with the values that suit it where a setting is `auto`."""

    network: nn.Module
    example: Tensor  # what the network takes for one image: [views, ...]
    images: int
    default_batch_size: int
    default_lr: float
    default_epochs: Callable[[int], float]  # given the steps in an epoch


def with_precision(settings: S, world: World) -> S:
    """Resolves `precision` for this device, and checks that it agrees with apex."""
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


def resolve_optimizer(settings: S, suits_muon: bool) -> S:
    """Resolves `optimizer`. A learning rate or weight decay that is set alone is meant for Adam."""
    is_auto = settings.learning_rate == settings.weight_decay == "auto"
    default = "muon" if suits_muon and is_auto and not settings.coupled_weight_decay else "adam"
    return settings.updated(optimizer=if_auto(settings.optimizer, default))


def default_learning_rate(settings: TrainingSettings, factor: float) -> float:
    """The default learning rate: `factor` times that of a stock ResNet from scratch."""
    at_256 = 1 / 16 if settings.learning_rate_scaling == "sqrt" else 1
    return float(f"{_LEARNING_RATES[settings.optimizer] * factor * at_256:.3g}")


def resolve(
    schema: type[Resolved], settings: TrainingSettings, work: Workload, world: World
) -> Resolved:
    """Resolves the batch size, length, learning rate, weight decay, warm-up and compilation."""
    world.wait_for_all()  # another node may have been decoding for hours
    batch = _batch_size(settings, work, world)
    per_epoch = work.images // batch
    if settings.epochs == "auto":
        epochs = work.default_epochs(per_epoch)
        if epochs >= 1:
            settings = settings.updated(epochs=round(epochs))
        else:
            settings = settings.updated(epochs=None, max_steps=math.ceil(epochs * per_epoch))
    steps = total_steps(settings, per_epoch)
    # Under a time limit the number of epochs is unknown, so the warm-up stays a percentage.
    warmup = (
        float(f"{parse_percentage(AUTO_WARMUP) * steps / per_epoch:.3g}") if steps else AUTO_WARMUP
    )
    decay = (
        _COUPLED_WEIGHT_DECAY
        if settings.coupled_weight_decay
        else _WEIGHT_DECAYS[settings.optimizer]
    )
    chosen = {
        "batch_size": batch,
        "micro_batch_size": _micro_batch_size(settings, batch, work, world),
        "learning_rate": if_auto(settings.learning_rate, work.default_lr),
        "weight_decay": if_auto(settings.weight_decay, decay),
        "warmup_epochs": if_auto(settings.warmup_epochs, warmup),
        "eval_every_n_epochs": if_auto(settings.eval_every_n_epochs, AUTO_EVAL_EVERY),
        "compile": _is_compiled(settings, steps, world),
    }
    return schema.model_validate(settings.model_dump() | chosen)


def _batch_size(settings: TrainingSettings, work: Workload, world: World) -> int:
    images = work.images
    batch = if_auto(settings.batch_size, min(max(work.default_batch_size, 2 * world.size), images))
    if batch > images:
        notice(f"batch_size is reduced from {batch:,} to {images:,}, the number of training images")
    if min(batch, images) < world.size:
        raise UserError(
            f"a batch of {min(batch, images)} cannot be shared by {world.size} processes. "
            "Raise batch_size, or use fewer processes."
        )
    return min(batch, images)


def _micro_batch_size(settings: TrainingSettings, batch: int, work: Workload, world: World) -> int:
    own = math.ceil(batch / world.size)
    if settings.micro_batch_size != "auto":
        return min(own, settings.micro_batch_size)
    fit = images_that_fit(work.network, work.example, world.device, settings.precision)
    passes = int(world.largest([math.ceil(own / fit)])[0])
    if passes > 1:
        notice(
            f"{own:,} images would not fit in memory at once, so each step has {passes} "
            "micro-batches (micro_batch_size); the loss still covers the whole batch"
        )
    return math.ceil(own / passes)


def _is_compiled(settings: TrainingSettings, steps: int | None, world: World) -> bool:
    is_long = (steps or 0) >= _COMPILE_STEPS or (settings.max_minutes or 0) >= _COMPILE_MINUTES
    is_worthwhile = is_long and world.device.type == "cuda" and settings.amp_backend == "native"
    if not if_auto(settings.compile, is_worthwhile):
        return False
    obstacle = _obstacle_to_compiling(world.device)
    if not world.largest([bool(obstacle)])[0]:
        return True
    problem = f"torch cannot compile here ({obstacle or 'on another node'})"
    needs = "It needs a C++ compiler, Python's headers and, on CUDA, a card that Triton supports"
    if settings.compile is True:
        raise UserError(f"{problem}. {needs}. Install them, or set compile=false.")
    notice(f"{problem}, so the run is not compiled. {needs}.")
    return False


def _obstacle_to_compiling(device: torch.device) -> str | None:
    """Tries torch.compile on a tiny function, and gives the reason if that fails."""
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.zeros(4, device=device))
    except Exception as error:  # each missing tool has an error of its own
        return first_line(error)
    return None


def training_rows(
    settings: ResolvedTraining,
    given: TrainingSettings,
    images: int,
    world: World,
    length_rule: str = "suits this device and data",
) -> list[tuple[str, str]]:
    """The plan's rows about training. `given` shows which values `auto` chose."""
    batch, micro = settings.batch_size, settings.micro_batch_size
    steps = total_steps(settings, images // batch)
    length = f"{settings.max_minutes} minutes"
    if steps:
        length = f"{pluralize(steps, 'step')}, {steps / (images // batch):.4g} epochs"
    split = f", in micro-batches of {micro}" if micro * world.size < batch else ""
    lr = scaled_learning_rate(settings.learning_rate, settings)
    processes = f" x {world.size} processes" if world.size > 1 else ""
    extras = ", apex" if settings.amp_backend == "apex" else ""
    if settings.compile:
        extras += ", compiled"
    return [
        ("length", length + because(given.epochs, length_rule)),
        ("batch", f"{batch:,} images{split}" + because(given.batch_size, "suits this device")),
        (
            "optimizer",
            f"{settings.optimizer}, learning rate {lr:.3g}, weight decay {settings.weight_decay:g}"
            + because(given.learning_rate, "suits this backbone"),
        ),
        ("schedule", str(Schedule.of(settings, images // batch))),
        (
            "device",
            f"{describe_device(world.device)}{processes}, {settings.precision}{extras}"
            + because(given.fp16_precision or given.precision, "the device's fastest precision"),
        ),
    ]


def because(given: object, reason: str) -> str:
    """The reason for a value in a printed plan, if `auto` chose it."""
    return f"  (auto: {reason})" if given == "auto" else ""
