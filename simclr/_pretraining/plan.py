"""Opens the data, settles every `auto`, and says what the run will do."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from simclr._config.fields import or_else
from simclr._config.schema import PretrainSettings
from simclr._console import table
from simclr._data.choosing import open_for_training
from simclr._data.images import ImageSet
from simclr._data.sources.opening import open_catalog, source_name
from simclr._data.splits import training_and_validation
from simclr._data.views.pipeline import ViewMaker
from simclr._engine import planning
from simclr._engine.planning import because
from simclr._engine.world import World
from simclr._errors import UserError
from simclr._models.architecture import SMALL
from simclr._models.network import ResNetSimCLR, check_input
from simclr._models.weights import Weights, state_of
from simclr._pretraining.network import build_network, with_model, with_view_scale

_FEWEST_IMAGES = 4
_CPU_SIDE, _GPU_SIDE = 64, 224
_BLUR_FROM = 96
# Images that `epochs: auto` trains on with a CPU: about three minutes of the default run.
_CPU_IMAGES = {"bf16": 160_000, "other": 70_000}
_GPU_EPOCHS, _MOST_EPOCHS = 100, 200


@dataclass
class Plan:
    settings: PretrainSettings
    images: ImageSet
    train: np.ndarray
    valid: np.ndarray
    network: ResNetSimCLR
    views: ViewMaker

    def weights(self) -> dict[str, Any]:
        network = self.network
        return Weights(
            network._architecture,
            self.images.preprocessing,
            state_of(network.backbone),
            network._head_shape,
            state_of(network.head),
        ).to_content()

    def fingerprints(self) -> dict[str, tuple[int, str]]:
        parts = {"training images": self.train, "validation images": self.valid}
        return {name: (len(rows), self.images.fingerprint(rows)) for name, rows in parts.items()}

    def describe(self, given: PretrainSettings, world: World) -> str:
        settings, images, network = self.settings, self.images, self.network
        classes = f"{len(images.classes):,} classes" if images.classes else "no classes"
        place = "streamed" if images.store.pixels is None else "decoded once"
        made = "made from the training images, " * bool(len(images.splits.made_test))
        test = f", {len(images.splits.test):,} test ({made}left out)" * bool(
            len(images.splits.test)
        )
        weights = sum(weight.numel() for weight in network.backbone.parameters())
        start = f"; from {settings.fine_tune_from}" if settings.fine_tune_from else ""
        inherited = "as in those weights" if start else None
        on_cpu = "sized for a CPU" if world.device.type == "cpu" else "a stock ResNet for a GPU"
        size = " x ".join(map(str, self.views.size))
        rows = [
            ("data", f"{source_name(settings.dataset)}: {classes}, {place}"),
            ("splits", f"{len(self.train):,} training, {len(self.valid):,} validation{test}"),
            (
                "input",
                f"{images.preprocessing}{_scales(images)}"
                + because(given.dataset.input_shape, inherited or "from the images and device"),
            ),
            (
                "views",
                f"{settings.augment.views} of {size}, temperature {settings.loss.temperature}"
                + because(given.augment.view_scale, "suits this backbone and length"),
            ),
            (
                "model",
                f"{network._architecture}, {weights / 1e6:.1f}M weights{start}"
                + because(given.model.base_model, inherited or on_cpu),
            ),
            ("head", str(network._head_shape)),
            *planning.training_rows(settings, given, len(self.train), world),
        ]
        return f"Plan\n{table(rows)}"


def make_plan(
    settings: PretrainSettings, source: Weights | None, python_data: Any, world: World
) -> Plan:
    settings, on_cpu = planning.with_precision(settings, world), world.device.type == "cpu"
    catalog = open_catalog(settings.dataset, python_data)
    inherited = source.preprocessing if source else None
    images = open_for_training(
        catalog, settings.dataset, _CPU_SIDE if on_cpu else _GPU_SIDE, inherited
    )
    train, valid = _training_and_validation(images, settings)
    settings = _with_data(settings, images)
    shape = images.preprocessing.input_shape

    network = build_network(settings, shape, source, world.device)
    settings = with_view_scale(settings, network._architecture, max(shape[:2]), world.device)
    views = ViewMaker(settings.augment, settings.dataset.s, images.preprocessing)
    for size in {views.size, shape[:2]}:
        check_input(network.backbone, network._architecture, size)
    network.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    settings = with_model(settings, network)

    usual_batch = 128 if on_cpu else 512 if max(shape[:2]) <= _CPU_SIDE else 256
    settings = planning.with_batch(settings, usual_batch, len(train), world)
    is_small = network._architecture.base_model == SMALL
    boost = (5 if is_small else 1) * (0.2 if settings.fine_tune_from else 1)
    settings = planning.with_rates(settings, boost)
    cpu_images = _CPU_IMAGES.get(settings.precision, _CPU_IMAGES["other"])
    epochs = (
        int(np.clip(round(cpu_images / len(train)), 1, _MOST_EPOCHS)) if on_cpu else _GPU_EPOCHS
    )
    settings = planning.with_length(settings, epochs, len(train), world)
    example = torch.zeros(shape[2], *views.size)
    settings = planning.with_micro_batch(settings, network, example, settings.augment.views, world)
    return Plan(settings, images, train, valid, network, views)


def _training_and_validation(
    images: ImageSet, settings: PretrainSettings
) -> tuple[np.ndarray, np.ndarray]:
    pool = np.union1d(images.splits.train, images.splits.unlabeled)
    train, valid = training_and_validation(
        images.catalog, images.splits, pool, images.strata, settings.dataset
    )
    if len(pool) < _FEWEST_IMAGES or len(train) < 2:
        raise UserError(
            f"too few images: {source_name(settings.dataset)} leaves {len(train)} to train on, "
            f"outside its validation and test splits. At least {_FEWEST_IMAGES} are needed, and "
            "hundreds to learn much. Add images."
        )
    return train, valid


def _with_data(settings: PretrainSettings, images: ImageSet) -> PretrainSettings:
    height, width, _ = images.preprocessing.input_shape
    if settings.augment.quarter_turns and height != width:
        raise UserError(
            f"augment.quarter_turns needs a square input, and dataset.input_shape is {height} x "
            f"{width}. Change one of the two."
        )
    blur = 0.5 if min(height, width) >= _BLUR_FROM else 0.0
    return settings.updated(
        dataset=images.settings_used(settings.dataset),
        augment=settings.augment.updated(
            blur_probability=or_else(settings.augment.blur_probability, blur)
        ),
    )


def _scales(images: ImageSet) -> str:
    depths, preprocessing = set(images.store.facts["depth"].tolist()), images.preprocessing
    ranges = {1: ("16-bit", preprocessing.uint16_range), 2: ("float", preprocessing.float_range)}
    return "".join(
        f"; {name} values from {low:g} to {high:g}"
        for depth, (name, (low, high)) in ranges.items()
        if depth in depths
    )
