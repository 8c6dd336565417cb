"""Fills in the `auto` settings that pretraining and fine-tuning share."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from simclr.config.fields import if_auto, share_of
from simclr.config.schema import AUTO_EVAL_EVERY, AUTO_WARMUP, ResolvedTraining, TrainingSettings
from simclr.engine.clock import Schedule, total_steps
from simclr.engine.devices import choose_precision, describe_device, images_that_fit
from simclr.engine.distributed import World
from simclr.engine.optimizers import scaled_learning_rate
from simclr.engine.precision import find_apex_amp
from simclr.io.console import notice
from simclr.io.errors import UserError, first_line

S = TypeVar("S", bound=TrainingSettings)
Resolved = TypeVar("Resolved", bound=ResolvedTraining)
_RATES = {"adam": 1e-3, "sgd": 0.06, "lars": 0.6, "muon": 0.02}
_DECAYS = {"adam": 0.05, "sgd": 5e-4, "lars": 1e-6, "muon": 0.01}
_COUPLED_DECAY = 1e-6
_COMPILE_STEPS, _COMPILE_MINUTES = 20_000, 20  # shorter runs do not earn the wait back


class Workload(NamedTuple):
    """What a recipe knows of its training, and what it would choose."""

    network: nn.Module
    example: Tensor  # what the network takes for one image: [views, ...]
    images: int
    default_batch_size: int
    default_lr: float
    default_epochs: Callable[[int], float]  # given the steps in an epoch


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


def with_optimizer(settings: S, suits_muon: bool) -> S:
    """Settles a fine-tune's optimizer. A rate or a decay that comes without one is for Adam."""
    is_open = settings.learning_rate == settings.weight_decay == "auto"
    usual = "muon" if suits_muon and is_open and not settings.coupled_weight_decay else "adam"
    return settings.updated(optimizer=if_auto(settings.optimizer, usual))


def default_learning_rate(settings: TrainingSettings, boost: float) -> float:
    """The default learning rate.

    `boost` is how much faster or slower than a stock ResNet this network should be moved.
    """
    at_256 = 1 / 16 if settings.learning_rate_scaling == "sqrt" else 1
    return float(f"{_RATES[settings.optimizer] * boost * at_256:.3g}")


def resolve(
    schema: type[Resolved], settings: TrainingSettings, work: Workload, world: World
) -> Resolved:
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
    # Under a time budget, no number of epochs can state a share of the run.
    warmup = float(f"{share_of(AUTO_WARMUP) * steps / per_epoch:.3g}") if steps else AUTO_WARMUP
    decay = _COUPLED_DECAY if settings.coupled_weight_decay else _DECAYS[settings.optimizer]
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
            f"{own:,} images would not fit in memory at once, so each step takes {passes} passes "
            "(micro_batch_size); the loss still covers the whole batch"
        )
    return math.ceil(own / passes)


def _is_compiled(settings: TrainingSettings, steps: int | None, world: World) -> bool:
    is_long = (steps or 0) >= _COMPILE_STEPS or (settings.max_minutes or 0) >= _COMPILE_MINUTES
    pays = is_long and world.device.type == "cuda" and settings.amp_backend == "native"
    if not if_auto(settings.compile, pays):
        return False
    obstacle = _obstacle_to_compiling(world.device)
    if not world.largest([bool(obstacle)])[0]:
        return True
    problem = f"torch cannot compile here ({obstacle or 'on another node'})"
    needs = "It needs a C++ compiler, Python's headers and, on CUDA, a card that Triton supports"
    if settings.compile is True:
        raise UserError(f"{problem}. {needs}. Install them, or set compile=false.")
    notice(f"{problem}, so the run goes without. {needs}.")
    return False


def _obstacle_to_compiling(device: torch.device) -> str | None:
    """Why torch.compile fails here, if it does. Only trying tells."""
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
    """The lines of the plan about training. `given` shows which values `auto` chose."""
    batch, micro = settings.batch_size, settings.micro_batch_size
    steps = total_steps(settings, images // batch)
    length = f"{settings.max_minutes} minutes"
    if steps:
        length = f"{steps:,} steps, {steps / (images // batch):.4g} epochs"
    split = f", in passes of {micro}" if micro * world.size < batch else ""
    rate = scaled_learning_rate(settings.learning_rate, settings)
    processes = f" x {world.size} processes" if world.size > 1 else ""
    extras = ", apex" * (settings.amp_backend == "apex") + ", compiled" * settings.compile
    return [
        ("length", length + because(given.epochs, length_rule)),
        ("batch", f"{batch:,} images{split}" + because(given.batch_size, "suits this device")),
        (
            "optimizer",
            f"{settings.optimizer}, rate {rate:.3g}, decay {settings.weight_decay:g}"
            + because(given.learning_rate, "suits this backbone"),
        ),
        ("schedule", str(Schedule.of(settings, images // batch))),
        (
            "device",
            f"{describe_device(world.device)}{processes}, {settings.precision}{extras}"
            + because(given.fp16_precision or given.precision, "the fastest precision it has"),
        ),
    ]


def because(given: object, reason: str) -> str:
    return f"  (auto: {reason})" if given == "auto" else ""
