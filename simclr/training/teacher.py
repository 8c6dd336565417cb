"""Opens a run's teacher, and computes the features that the run learns from."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from simclr.config.dataset import DatasetSettings
from simclr.config.schema import PretrainSettings
from simclr.data.image_set import ImageSet, in_batches
from simclr.engine.devices import choose_frozen_precision
from simclr.engine.distributed import World
from simclr.features import EncoderFeatures, prefetch_for
from simclr.io.clock import now
from simclr.io.console import notice
from simclr.io.errors import UserError
from simclr.io.tensor_files import FORMAT, load_tensors, save_tensors
from simclr.models.encoder import Encoder
from simclr.models.input_size import is_resizable, squashed
from simclr.models.weights import Weights
from simclr.pca import principal_axes
from simclr.training import auto
from simclr.training.data import PretrainingData
from simclr.training.inputs import DataSource, EncoderSource

_FILE = "teacher.pt"
_COMPONENTS, _PCA_ROWS = 128, 4096
_PATCH_COMPONENTS, _PCA_IMAGES, _MAX_PATCH_IMAGES = 64, 128, 20_000  # about 33 KB an image
_ALWAYS = 0.5  # an aspect ratio that every image exceeds
_NOT_THE_TEACHERS = ("input_shape", "stored_size", "center_crop", "mean", "std")


@dataclass(frozen=True)
class TeacherTargets:
    """A teacher's features of some training images. A run stores them, to resume exactly."""

    rows: np.ndarray  # any labelled ones first, and otherwise in a random order
    features: Tensor  # principal components: unit vectors [N, C], or maps of patches [N, C, h, w]
    seconds: float = 0  # that they took, which count towards `max_minutes`
    likeness: float = math.nan  # see `likeness_of`. It is not stored
    logits: Tensor | None = None  # the log-probabilities of the classes, if it is a classifier

    @classmethod
    def of(cls, rows: np.ndarray, values: Tensor, places: np.ndarray) -> Self:
        """Compresses `values[places]`, which are the pooled features of these rows."""
        sample = values[places[:_PCA_ROWS]]
        project = _projection(sample, _COMPONENTS)
        parts = [project(values[some]) for some in in_batches(places, _PCA_ROWS)]
        return cls(rows, F.normalize(torch.cat(parts)), likeness=likeness_of(sample))

    @property
    def has_patches(self) -> bool:
        return self.features.ndim == 4

    def save(self, folder: Path) -> None:
        content = {"rows": torch.from_numpy(self.rows), "features": self.features}
        more = {"seconds": self.seconds, "logits": self.logits}
        save_tensors(FORMAT | content | more, folder / _FILE)

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (folder / _FILE).exists():
            raise UserError(
                f"cannot resume {folder} without its {_FILE}. Restore that file, or start a new "
                "run from these weights with fine_tune_from and another --out."
            )
        content = load_tensors(folder / _FILE)
        rows, logits = content["rows"].numpy(), content.get("logits")
        return cls(rows, content["features"], content["seconds"], logits=logits)


def read_teacher(name: str, dataset: DatasetSettings) -> Weights:
    """Reads a teacher. It keeps its own size and normalisation, whatever the student's are."""
    try:
        own = dataset.updated(**dict.fromkeys(_NOT_THE_TEACHERS, "auto"))
        return EncoderSource.open(name, own).weights
    except UserError as error:
        raise UserError(f"teacher: {error}") from error


def teacher_features(
    teacher: Weights, side: int | str, images: ImageSet, dataset: DatasetSettings, world: World
) -> EncoderFeatures:
    """The teacher's features, on demand. A `side` applies to each public model that takes any."""
    teacher = DataSource(dataset).measured(teacher, images.manifest)
    if isinstance(side, int):
        teacher = teacher.mapped(lambda x: squashed(x, side) if _takes_any_side(x) else x)
    return EncoderFeatures(teacher, images, world, dataset)


def consult_teacher(
    teacher: Weights,
    settings: PretrainSettings,
    data: PretrainingData,
    first: np.ndarray,
    world: World,
    began: float,
) -> tuple[PretrainSettings, TeacherTargets]:
    """Embeds the training images that the budget allows, starting with the rows `first`.

    Also returns the settings with the teacher's `auto` values resolved.
    """
    images, side = data.images, settings.teacher_side
    resizable = [each for each in teacher.members() if _takes_any_side(each)]
    if side == "auto" and resizable:
        side = auto.teacher_side(settings, resizable, images, len(data.train), world.device)
    elif side != "auto" and not resizable:
        raise UserError(f"{settings.teacher} has a fixed input size. Drop teacher_side.")
    precision = "fp32" if settings.precision == "fp32" else "auto"
    world = replace(world, frozen_precision=choose_frozen_precision(precision, world.device))
    store = teacher_features(teacher, side, images, data.settings, world)
    if resizable:  # the side was rounded to suit its patches
        members = zip(teacher.members(), store.weights.members(), strict=True)
        side = max(x.preprocessing.input_shape[0] for y, x in members if _takes_any_side(y))
    rows = np.concatenate([images.shuffled(x) for x in (first, np.setdiff1d(data.train, first))])
    rows = rows[: auto.max_teacher_images(settings, world.device)]
    seconds = math.inf
    if settings.max_minutes and settings.teacher_images == "auto":
        seconds = auto.TEACHER_FRACTION * 60 * settings.max_minutes - (now() - began)
    notice(f"computing the features of the teacher, {settings.teacher}")
    embed = _patch_targets if settings.loss.dense_weight else _pooled_targets
    found = embed(store, rows, seconds)
    return settings.updated(teacher_side=side, teacher_images=len(found.rows)), found


def _pooled_targets(store: EncoderFeatures, rows: np.ndarray, seconds: float) -> TeacherTargets:
    rows = rows[: prefetch_for(seconds, [store], rows)]
    return store.world.on_rank_zero(lambda: TeacherTargets.of(rows, *store.locate(rows)))


def likeness_of(features: Tensor) -> float:
    """The mean cosine similarity between rows of features."""
    return float(F.normalize(features).mean(dim=0).square().sum())


def _patch_targets(store: EncoderFeatures, rows: np.ndarray, seconds: float) -> TeacherTargets:
    """The teacher's last feature map of each whole image. The first images give the projection."""
    world, end, rows = store.world, now() + seconds, rows[:_MAX_PATCH_IMAGES]
    whole: dict[str, Any] = {"center_crop": 1.0, "crop_mode": "squash", "squash_above": _ALWAYS}
    images = store.images.seen_as(replace(store.weights.preprocessing, **whole), store.settings)

    @torch.no_grad()
    def targets() -> TeacherTargets:
        encoder, device = Encoder(store.weights).to(world.device), world.device
        batches = in_batches(rows, encoder.batch_size)

        def patches_of(batch: Tensor) -> Tensor:
            with torch.autocast(device.type, torch.bfloat16, world.frozen_precision == "bf16"):
                return encoder.feature_maps(batch)[-1].permute(0, 2, 3, 1).float().cpu()

        with closing(images.plain(batches, device)) as inputs:
            patches = map(patches_of, inputs)
            first = torch.cat([*islice(patches, math.ceil(_PCA_IMAGES / encoder.batch_size))])
            project = _projection(first.flatten(0, 2), _PATCH_COMPONENTS)
            in_time = chain([first], takewhile(lambda _: now() < end, patches))
            maps = torch.cat([project(each).half() for each in in_time]).permute(0, 3, 1, 2)
        return TeacherTargets(rows[: len(maps)], maps.contiguous())

    return world.on_rank_zero(targets)


def _projection(sample: Tensor, components: int) -> Callable[[Tensor], Tensor]:
    """Projects features onto the principal axes of a sample of them."""
    if not (sample != sample[0]).any():
        raise UserError(
            "the teacher gives every image the same features. Check the images with --dry-run, or "
            "name another teacher."
        )
    mean = sample.mean(dim=0)
    axes, _ = principal_axes(sample - mean, components)
    return lambda values: (values - mean) @ axes


def _takes_any_side(weights: Weights) -> bool:
    return weights.is_public and is_resizable(weights)
