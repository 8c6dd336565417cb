"""Looks at a network between steps. It works on fixed samples, so its cost is bounded."""

import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from simclr._config.fields import resolved
from simclr._config.schema import VOTE_TEMPERATURE, PretrainSettings
from simclr._data.images import ImageSet, in_batches, sample
from simclr._data.views.pipeline import ViewMaker, center_view
from simclr._engine.order import FIXED_VIEWS
from simclr._loss import chance_level, nt_xent
from simclr._models.encoder import batch_for
from simclr._monitor.measures import alignment, effective_rank, uniformity
from simclr._monitor.neighbours import nearest, votes
from simclr._monitor.pictures import grid, thumbnails

Predict = Callable[[Tensor], tuple[Tensor, Tensor]]
_WATCHED, _BANK, _NEIGHBOURS = 1024, 2048, 20
_BUDGET = 0.025  # the share of training that `auto` spends on looking


class Monitor:
    def __init__(
        self,
        images: ImageSet,
        train: np.ndarray,
        valid: np.ndarray,
        settings: PretrainSettings,
        device: torch.device,
    ) -> None:
        self._images, self._settings, self._device = images, settings, device
        self._views = ViewMaker(settings.augment, settings.dataset.s, images.preprocessing)
        self._has_validation = len(valid) > 1
        # Shuffled, so that no batch is all of one class.
        shuffled = np.random.default_rng(0).permutation(valid if self._has_validation else train)
        self._watched = shuffled[: max(_WATCHED, resolved(settings.batch_size))]
        labelled = train[images.labels[train] >= 0]
        self.has_labels = bool(
            self._has_validation and len(labelled) and (images.labels[self._watched] >= 0).any()
        )
        self._bank = sample(labelled if self.has_labels else train, _BANK)
        self._pass = batch_for(images.preprocessing.input_shape, device)

    def fewest_steps_between(self) -> float:
        augment, batch = self._settings.augment, resolved(self._settings.batch_size)
        per_image = augment.views * resolved(augment.view_scale) ** 2
        looked_at = len(self._watched) * (per_image + 1) + len(self._bank)
        return looked_at / (3 * batch * per_image) / _BUDGET  # training is three passes' work

    def evaluate(self, predict: Predict, board: SummaryWriter, step: int) -> dict[str, float]:
        values, is_enabled = dict[str, float](), self._settings.monitor.enabled
        if not (is_enabled or self._has_validation):
            return values
        z = self._project_fixed_views(predict)
        if self._has_validation:
            values |= self._validation_loss(z)
        if is_enabled:
            features, bank = self._embed(predict, self._watched), self._embed(predict, self._bank)
            values["effective_rank"] = effective_rank(
                torch.cat([features, bank])[:_WATCHED].nan_to_num()
            )
            values["alignment"], values["uniformity"] = (
                alignment(z[:, 0], z[:, 1]),
                uniformity(z[:, 0]),
            )
            similarities, places = nearest(features, [bank], _NEIGHBOURS)
            if self.has_labels:
                values["knn_top1"] = self._knn_top1(similarities, self._bank[places.numpy()])
            lines = np.column_stack([self._watched[:8], self._bank[places[:8, :8].numpy()]])
            picture = grid(thumbnails(self._images, lines.ravel(), 48), lines.shape[1])
            board.add_image("nearest_neighbours", picture, step, dataformats="HWC")
        return values

    def write_projector(self, predict: Predict, board: SummaryWriter, step: int) -> None:
        images, rows, folder = self._images, self._watched[:_WATCHED], Path(board.get_logdir())
        shutil.rmtree(folder / f"{step:05d}", ignore_errors=True)  # left by a kill at the very end
        classes = [images.classes[label] if label >= 0 else "none" for label in images.labels[rows]]
        board.add_embedding(
            self._embed(predict, rows),
            [
                [_one_line(text) for text in pair]
                for pair in zip(classes, images.names(rows), strict=True)
            ],
            thumbnails(images, rows, 32) / 255,
            step,
            tag="features",
            metadata_header=["label", "image"],
        )

    def _project_fixed_views(self, predict: Predict) -> Tensor:
        views, projections, position = self._settings.augment.views, [], 0
        batches = in_batches(self._watched, max(1, self._pass // views))
        for rows, pixels in self._images.batches(batches, self._device):
            made = self._views(pixels, (self._settings.seed, FIXED_VIEWS), position)
            projections.append(predict(made)[1].float().unflatten(0, (len(rows), views)))
            position += len(rows)
        return torch.cat(projections).cpu()

    def _validation_loss(self, z: Tensor) -> dict[str, float]:
        """Over each run of one batch's length, so that it compares with the training loss."""
        size, loss = min(len(z), resolved(self._settings.batch_size)), self._settings.loss
        starts = [min(start, len(z) - size) for start in range(0, len(z), size)]
        losses = [
            nt_xent(z[at : at + size], loss.temperature, loss.use_cosine_similarity)
            for at in starts
        ]
        return {
            "validation_loss": float(torch.stack(losses).mean()),
            "validation_chance_loss": chance_level(size, z.shape[1]),
        }

    def _embed(self, predict: Predict, rows: np.ndarray) -> Tensor:
        preprocessing = self._images.preprocessing
        batches = self._images.batches(in_batches(rows, self._pass), self._device)
        inputs = (preprocessing.normalise_(center_view(p, preprocessing)) for _, p in batches)
        return torch.cat([predict(batch)[0].float() for batch in inputs]).cpu()

    def _knn_top1(self, similarities: Tensor, neighbours: np.ndarray) -> float:
        labels, classes = torch.from_numpy(self._images.labels), len(self._images.classes)
        guesses = votes(similarities, labels[neighbours], classes, VOTE_TEMPERATURE).argmax(dim=1)
        truth = labels[self._watched]
        return 100 * float((guesses == truth)[truth >= 0].float().mean())


def _one_line(text: str) -> str:
    return " ".join(text.encode("utf-8", "replace").decode().split())
