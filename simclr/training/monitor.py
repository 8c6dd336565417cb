"""Measures a network between steps, on fixed samples, and warns when a run goes wrong."""

import math
import shutil
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from simclr.augment.views import RandomViews
from simclr.config.fields import if_auto
from simclr.config.schema import VOTE_TEMPERATURE, ResolvedPretraining
from simclr.data.image_set import ImageSet, in_batches, sample
from simclr.engine.step import Step
from simclr.io.console import warn
from simclr.io.errors import UserError
from simclr.method import SimCLR
from simclr.metrics import alignment, effective_rank, uniformity
from simclr.models.encoder import batch_for
from simclr.models.inspection import device_of
from simclr.neighbours import nearest, votes
from simclr.randomness import FIXED_VIEWS
from simclr.training.thumbnails import grid, thumbnails, view_grid

_SAMPLE, _BANK, _NEIGHBOURS = 1024, 2048, 20
_PROJECTOR_AXES = 128
_FEWER_WHEN_ADAPTING = 8  # divides both samples, where a CPU adapts a large public encoder
_CLOSE_UP = 0.25  # of the area. Whole images cost much more than such views, so samples are halved
_BUDGET = 0.025  # the share of training that `auto` spends on evaluation


class Monitor:
    """Evaluates the network during pretraining, and writes pictures to TensorBoard."""

    def __init__(
        self,
        method: SimCLR,
        views: RandomViews,
        images: ImageSet,
        train: np.ndarray,
        valid: np.ndarray,
        settings: ResolvedPretraining,
    ) -> None:
        self._method, self._views, self._images, self._train = method, views, images, train
        self._settings, self._device = settings, device_of(method)
        self._has_validation = len(valid) > 1
        # Shuffled, so that no batch is all of one class.
        shuffled = np.random.default_rng(0).permutation(valid if self._has_validation else train)
        self._area = math.prod(views.size) / math.prod(images.preprocessing.input_shape[:2])
        fewer = 2 if self._area < _CLOSE_UP else 1
        if settings.model.train_blocks != "all" and self._device.type == "cpu":
            fewer = _FEWER_WHEN_ADAPTING
        self._sample = shuffled[: max(_SAMPLE // fewer, settings.batch_size)]
        labelled = train[images.labels[train] >= 0]
        self._has_labels = bool(
            self._has_validation and len(labelled) and (images.labels[self._sample] >= 0).any()
        )
        self._bank = sample(labelled if self._has_labels else train, _BANK // fewer)
        self._pass = batch_for(images.preprocessing.input_shape, self._device)
        self._check_best_by()

    def _check_best_by(self) -> None:
        watch = self._settings.monitor
        is_measured, need = {
            "validation_loss": (self._has_validation, "dataset.valid_size above 0"),
            "knn_top1": (
                watch.enabled and self._has_labels,
                "monitor.enabled and labelled validation",
            ),
            "effective_rank": (watch.enabled, "monitor.enabled"),
        }[watch.best_by]
        if not is_measured and (watch.patience or watch.best_by != "validation_loss"):
            raise UserError(f"watching {watch.best_by} needs {need}. Or change monitor.best_by.")

    def score(self, values: dict[str, float]) -> float | None:
        """The value that `monitor.best_by` names, signed so that higher is better."""
        name = self._settings.monitor.best_by
        return values[name] * (-1 if name == "validation_loss" else 1) if name in values else None

    def fewest_steps_between(self) -> float:
        """The steps between evaluations that keep them a small share of the run."""
        if self._settings.monitor.patience:
            return 0
        per_image, batch = self._views.count * self._area, self._settings.batch_size
        looked_at = len(self._sample) * (per_image + 1) + len(self._bank)
        passes = 3 if self._settings.model.train_blocks == "all" else 1  # forward and backward
        replays = if_auto(self._settings.replay_passes, 1)
        return replays * looked_at / (passes * batch * per_image) / _BUDGET

    def write_start(self, board: SummaryWriter) -> None:
        picture = view_grid(self._images, self._train, self._views, self._settings.seed)
        board.add_image("views", picture, 0, dataformats="HWC")
        # Chance depends on the batch's size, and validation may have fewer images than a batch.
        charts = {
            "training": ["Multiline", ["^train_loss$", "^chance_loss$"]],
            "validation": ["Multiline", ["^validation_loss$", "^validation_chance_loss$"]],
        }
        board.add_custom_scalars({"loss and its chance level": charts})

    def evaluate(self, step: Step[Any], board: SummaryWriter, number: int) -> dict[str, float]:
        values, is_enabled = dict[str, float](), self._settings.monitor.enabled
        if not (is_enabled or self._has_validation):
            return values
        z = self._project_fixed_views(step)
        if self._has_validation:
            values |= self._validation_loss(z)
        if is_enabled:
            features, bank = self._embed(step, self._sample), self._embed(step, self._bank)
            values["effective_rank"] = effective_rank(
                torch.cat([features, bank])[:_SAMPLE].nan_to_num()
            )
            values["alignment"], values["uniformity"] = (
                alignment(z[:, 0], z[:, 1]),
                uniformity(z[:, 0].cpu()),
            )
            similarities, places = nearest(features, [bank], _NEIGHBOURS)
            if self._has_labels:
                values["knn_top1"] = self._knn_top1(similarities, self._bank[places.numpy()])
            lines = np.column_stack([self._sample[:8], self._bank[places[:8, :8].numpy()]])
            picture = grid(thumbnails(self._images, lines.ravel(), 48), lines.shape[1])
            board.add_image("nearest_neighbours", picture, number, dataformats="HWC")
        return values

    def write_projector(self, step: Step[Any], board: SummaryWriter, number: int) -> None:
        images, rows, folder = self._images, self._sample[:_SAMPLE], Path(board.get_logdir())
        shutil.rmtree(
            folder / f"{number:05d}", ignore_errors=True
        )  # left by a kill at the very end
        classes = [images.classes[label] if label >= 0 else "none" for label in images.labels[rows]]
        board.add_embedding(
            _on_main_axes(self._embed(step, rows)),
            [
                [_one_line(text) for text in pair]
                for pair in zip(classes, images.names(rows), strict=True)
            ],
            thumbnails(images, rows, 32) / 255,
            number,
            tag="features",
            metadata_header=["label", "image"],
        )

    def _project_fixed_views(self, step: Step[Any]) -> Tensor:
        size = max(1, self._pass // self._views.count)
        key, projections = (self._settings.seed, FIXED_VIEWS), []
        loaded = self._images.load(in_batches(self._sample, size), self._device)
        for number, pixels in enumerate(loaded):
            projections.append(step.through(self._method, self._views(pixels, key, number * size)))
        return torch.cat(projections).float()

    def _validation_loss(self, z: Tensor) -> dict[str, float]:
        """The loss in batches of the training size, or of all there are, and its chance level."""
        size = min(len(z), self._settings.batch_size)
        labels = torch.from_numpy(self._images.labels[self._sample]).to(z.device)
        starts = [min(start, len(z) - size) for start in range(0, len(z), size)]
        batches = [(z[at : at + size], labels[at : at + size]) for at in starts]
        losses = [self._method.loss(*batch, slice(0, size)) for batch in batches]
        values = {"validation_loss": float(torch.stack(losses).mean())}
        if chance := self._method.measure(*batches[0]).get("chance_loss"):
            values["validation_chance_loss"] = float(chance)
        return values

    def _embed(self, step: Step[Any], rows: np.ndarray) -> Tensor:
        inputs = self._images.plain(in_batches(rows, self._pass), self._device)
        return torch.cat([step.through(self._method.features, x) for x in inputs]).float().cpu()

    def _knn_top1(self, similarities: Tensor, neighbours: np.ndarray) -> float:
        labels, classes = torch.from_numpy(self._images.labels), len(self._images.classes)
        guesses = votes(similarities, labels[neighbours], classes, VOTE_TEMPERATURE).argmax(dim=1)
        truth = labels[self._sample]
        return 100 * float((guesses == truth)[truth >= 0].float().mean())


def _on_main_axes(features: Tensor) -> Tensor:
    """Projects on the main singular vectors, since TensorBoard keeps each value as text."""
    features = features.nan_to_num()
    return features @ torch.linalg.svd(features, full_matrices=False).Vh[:_PROJECTOR_AXES].T


def _one_line(text: str) -> str:
    return " ".join(text.encode("utf-8", "replace").decode().split())


_SETTLING_STEPS = 30  # before this, a healthy run can look like any of these
_EARLY_STEPS, _EARLY_SHARE = 400, 0.5
_ALIKE, _LOWEST_RANK = 0.99, 2.0
_LEAST_GAIN = 0.05  # of the most that the loss could fall
_SOLVED_TOP1 = 99.0
_LONGEST_WAIT = 0.4

_ADVICE = {
    "collapse": "the features have collapsed: all images get nearly the same ones. Lower "
    "learning_rate or weight_decay, lengthen warmup_epochs, and check that the images differ.",
    "stuck": "the loss is stuck at chance, so nothing is being learnt. Look at the views "
    "(--dry-run), and weaken them (dataset.s, augment.crop_scale) if you cannot match them "
    "yourself. Otherwise try learning_rate ten times higher or lower.",
    "easy": "the views are so easy to match that little will be learnt. Strengthen them: raise "
    "dataset.s, lower augment.crop_scale, or raise batch_size.",
    "starved": "the device is starved: it spends much of its time waiting for data. Keep "
    "dataset.cache on and on a fast disk (XDG_CACHE_HOME), or raise dataset.num_workers.",
}


class HealthCheck:
    """Warns once of each usual problem, from the values that are logged."""

    def __init__(self, temperature: float) -> None:
        self._found: list[str] = []
        self._temperature = temperature
        self._recent: deque[Mapping[str, float]] = deque(maxlen=3)

    def check(self, values: Mapping[str, float], step: int, progress: float) -> None:
        if step < _SETTLING_STEPS:
            return
        signs = {"collapse": values.get("effective_rank", _LOWEST_RANK) < _LOWEST_RANK}
        if "train_loss" in values:
            self._recent.append(values)
            if len(self._recent) == self._recent.maxlen or progress == 1:
                signs = self._signs(step, progress, signs["collapse"])
        for name, is_shown in signs.items():
            if is_shown and name not in self._found:
                self._found.append(name)
                warn(f"at step {step:,}, {_ADVICE[name]}")

    def _signs(self, step: int, progress: float, has_low_rank: bool) -> dict[str, bool]:
        def recent(name: str) -> float:
            return mean(values[name] for values in self._recent)

        is_early = step <= _EARLY_STEPS and (progress <= _EARLY_SHARE or step <= _EARLY_STEPS / 4)
        is_stuck = False
        if "chance_loss" in self._recent[-1]:  # that of a caller's own loss is not known
            chance = recent("chance_loss")
            # Similarities are bounded, so a high temperature leaves the loss little room to fall.
            room = min(chance, 1 / self._temperature)
            is_stuck = chance - recent("train_loss") < _LEAST_GAIN * room and progress > 0.1
        return {
            "collapse": has_low_rank or recent("negative_similarity") > _ALIKE,
            "stuck": is_stuck,
            "easy": recent("contrastive_top1") > _SOLVED_TOP1 and is_early,
            "starved": min(values["data_wait_share"] for values in self._recent) > _LONGEST_WAIT,
        }
