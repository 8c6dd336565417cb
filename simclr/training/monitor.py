"""Evaluates the network during pretraining, on fixed samples, and draws for TensorBoard."""

import math
import shutil
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from simclr.config.schema import VOTE_TEMPERATURE
from simclr.data.image_set import in_batches, sample
from simclr.engine.method import Batch
from simclr.engine.run import Run
from simclr.engine.step import Step
from simclr.io.errors import UserError
from simclr.metrics import alignment, effective_rank, uniformity
from simclr.models.encoder import inference_batch_size
from simclr.models.inspection import device_of
from simclr.neighbours import nearest, votes
from simclr.randomness import FIXED_VIEWS
from simclr.training.plan import Plan, make_views
from simclr.training.thumbnails import grid, make_thumbnails, view_grid

_QUERIES, _BANK, _NEIGHBOURS = 1024, 2048, 20  # the sizes of the kNN evaluation
# Both samples are smaller where whole images are costly beside the views: by 8 if a CPU adapts a
# large encoder, and by 2 if a view has under a quarter of the input's area.
_ADAPTING_DIVISOR, _SMALL_VIEW_DIVISOR, _SMALL_VIEW_AREA = 8, 2, 0.25
# The most of the training time for the validation loss, and for the measures of the features.
_LOSS_BUDGET, _FEATURE_BUDGET = 0.1, 0.025
_PROJECTOR_AXES = 128


class Monitor:
    """Each evaluation gives the validation loss. Only some measure the features too."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._images, self._settings = plan, plan.data.images, plan.settings
        settings, labels, train = plan.settings, self._images.labels, plan.data.train
        self._device, self._has_validation = device_of(plan.method), len(plan.data.valid) > 1
        self._batch_size = inference_batch_size(
            self._images.preprocessing.input_shape, self._device
        )
        input_pixels = math.prod(self._images.preprocessing.input_shape[:2])
        areas = [math.prod(each.size) / input_pixels for each in plan.views]
        divisor = _SMALL_VIEW_DIVISOR if areas[0] < _SMALL_VIEW_AREA else 1
        if settings.model.train_blocks != "all" and self._device.type == "cpu":
            divisor = _ADAPTING_DIVISOR

        # The queries are shuffled, so that no batch of them is all of one class.
        pool = plan.data.valid if self._has_validation else train
        count = max(_QUERIES // divisor, settings.batch_size)
        self._queries = np.random.default_rng(0).permutation(pool)[:count]
        classes, labelled = labels[self._queries], train[labels[train] >= 0]
        classes = classes[classes >= 0]
        self._has_labels = bool(self._has_validation and len(labelled) and len(classes))
        self._bank = sample(labelled if self._has_labels else train, _BANK // divisor)
        self.majority_top1 = math.nan  # what kNN must beat, if there is a choice of classes
        if len(set(classes)) > 1:
            self.majority_top1 = 100 * np.bincount(classes).max() / len(classes)

        # Costs are counted in forward passes over one whole image.
        view_cost = sum(each.count * area for each, area in zip(plan.views, areas, strict=True))
        passes = 3 if settings.model.train_blocks == "all" else 1  # a backward pass costs two
        step_cost = passes * settings.batch_size * view_cost
        loss_steps = len(self._queries) * view_cost / step_cost
        all_steps = loss_steps + (len(self._queries) + len(self._bank)) / step_cost
        self._feature_interval = math.ceil(all_steps / _FEATURE_BUDGET)
        self.min_steps_between_losses = loss_steps / _LOSS_BUDGET
        if settings.monitor.patience or not isinstance(settings.eval_every_n_epochs, str):
            self._feature_interval, self.min_steps_between_losses = 1, 0
        self._check_best_by()

    def _check_best_by(self) -> None:
        watch = self._settings.monitor
        is_measured, requirement = {
            "validation_loss": (self._has_validation, "dataset.valid_size above 0"),
            "knn_top1": (
                watch.enabled and self._has_labels,
                "monitor.enabled and labelled validation",
            ),
            "effective_rank": (watch.enabled, "monitor.enabled"),
        }[watch.best_by]
        if not is_measured and (watch.patience or watch.best_by != "validation_loss"):
            raise UserError(
                f"watching {watch.best_by} needs {requirement}. Or change monitor.best_by."
            )

    def score(self, values: dict[str, float]) -> float | None:
        """The value that `monitor.best_by` names, signed so that higher is better."""
        name = self._settings.monitor.best_by
        return values[name] * (-1 if name == "validation_loss" else 1) if name in values else None

    def write_start(self, board: SummaryWriter) -> None:
        plan = self._plan
        picture = view_grid(self._images, plan.data.train, plan.views[0], self._settings.seed)
        board.add_image("views", picture, 0, dataformats="HWC")
        # Chance depends on the batch size, and validation may have fewer images than a batch.
        charts = {
            "training": ["Multiline", ["^(train|contrastive)_loss$", "^chance_loss$"]],
            "validation": ["Multiline", ["^validation_loss$", "^validation_chance_loss$"]],
        }
        board.add_custom_scalars({"loss and its chance level": charts})

    def evaluate(self, step: Step, run: Run) -> dict[str, float]:
        clock, interval = run.clock, self._feature_interval
        is_due = clock.progress == 1 or clock.step // interval > run.last_evaluation[0] // interval
        measures_features = self._settings.monitor.enabled and is_due
        if not (measures_features or self._has_validation):
            return {}
        outputs = self._outputs_of_fixed_views(step)
        values = self._validation_loss(outputs, run) if self._has_validation else {}
        if measures_features:
            values |= self._measure_features(step, run)
        if measures_features and outputs.ndim == 3 and outputs.shape[1] > 1:  # [N, V, P]
            values["alignment"] = alignment(outputs[:, 0], outputs[:, 1])
            values["uniformity"] = uniformity(outputs[:, 0].cpu())
        return values

    def write_projector(self, step: Step, board: SummaryWriter, number: int) -> None:
        """Writes the features of some images for TensorBoard's embedding projector."""
        images, rows = self._images, self._queries[:_QUERIES]
        # A run that was killed at its very end has left this folder.
        shutil.rmtree(Path(board.get_logdir(), f"{number:05d}"), ignore_errors=True)
        classes = [images.classes[label] if label >= 0 else "none" for label in images.labels[rows]]
        texts = [
            list(map(_one_line, pair)) for pair in zip(classes, images.names(rows), strict=True)
        ]
        # TensorBoard stores each value as text, so only the main singular vectors are kept.
        features = self._embed(step, rows).nan_to_num()
        features = features @ torch.linalg.svd(features, full_matrices=False).Vh[:_PROJECTOR_AXES].T
        pictures = make_thumbnails(images, rows, 32) / 255
        board.add_embedding(features, texts, pictures, number, "features", ["label", "image"])

    def _outputs_of_fixed_views(self, step: Step) -> Tensor:
        plan, key, outputs = self._plan, (self._settings.seed, FIXED_VIEWS), []
        size = max(1, self._batch_size // plan.views[0].count)
        loaded = self._images.load(in_batches(self._queries, size), self._device)
        for number, pixels in enumerate(loaded):
            outputs.append(
                step.call(plan.method, *make_views(plan.views, pixels, key, number * size))
            )
        return torch.cat(outputs).float()

    def _validation_loss(self, outputs: Tensor, run: Run) -> dict[str, float]:
        """The loss in batches of the training size, or of all there are, and its chance level."""
        method, size = self._plan.method, min(len(outputs), self._settings.batch_size)
        labels = self._plan.labels(self._queries).to(outputs.device)
        losses = []
        for start in range(0, len(outputs), size):
            rows = slice(first := min(start, len(outputs) - size), first + size)
            batch = Batch(run.clock.step, None, labels[rows], slice(0, size), run.clock.progress)
            losses.append(method.loss(outputs[rows], batch))
        values = {"validation_loss": float(torch.stack(losses).mean())}
        if chance := method.measure(outputs[rows], batch).get("chance_loss"):
            values["validation_chance_loss"] = float(chance)
        return values

    def _measure_features(self, step: Step, run: Run) -> dict[str, float]:
        """Gives the effective rank and the kNN accuracy, and draws some nearest neighbours."""
        queries, bank = self._embed(step, self._queries), self._embed(step, self._bank)
        features = torch.cat([queries, bank])[:_QUERIES].nan_to_num()
        values = {"effective_rank": effective_rank(features)}
        similarities, places = nearest(queries, [bank], _NEIGHBOURS)
        neighbours = self._bank[places.numpy()]
        if self._has_labels:
            labels, classes = torch.from_numpy(self._images.labels), len(self._images.classes)
            shares = votes(similarities, labels[neighbours], classes, VOTE_TEMPERATURE)
            truth = labels[self._queries]
            is_right = (shares.argmax(dim=1) == truth)[truth >= 0]
            values["knn_top1"] = 100 * float(is_right.double().mean())
        lines = np.column_stack([self._queries[:8], neighbours[:8, :8]])
        picture = grid(make_thumbnails(self._images, lines.ravel(), 48), lines.shape[1])
        run.board.add_image("nearest_neighbours", picture, run.clock.step, dataformats="HWC")
        return values

    def _embed(self, step: Step, rows: np.ndarray) -> Tensor:
        inputs = self._images.plain(in_batches(rows, self._batch_size), self._device)
        return torch.cat([step.call(self._plan.network.features, x) for x in inputs]).float().cpu()


def _one_line(text: str) -> str:
    return " ".join(text.encode("utf-8", "replace").decode().split())
