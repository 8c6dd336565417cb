"""Plans what a run learns from besides its views: a teacher, labels, or both (see guided.py)."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from simclr.config.layers import flatten, from_python, load_settings
from simclr.config.schema import DEFAULT_STUDENT, PretrainSettings
from simclr.data.splits import split_units
from simclr.engine.batches import Quota
from simclr.engine.distributed import World
from simclr.guided import DenseTerm, LabelTerm, PatchTerm, Targets, TeacherTerm, Term
from simclr.ingest.dispatch import source_name
from simclr.ingest.labels import refuse_label_sets
from simclr.io.clock import now
from simclr.io.errors import UserError
from simclr.model import ResNetSimCLR
from simclr.models.architecture import is_hub_name
from simclr.models.feature_maps import FeatureMaps
from simclr.models.input_size import squashed
from simclr.models.loading import joined_names
from simclr.models.weights import Weights
from simclr.training import auto
from simclr.training.data import PretrainingData
from simclr.training.inputs import DataSource, EncoderSource
from simclr.training.teacher import TeacherTargets, consult_teacher
from simclr.training.view_choice import Evidence, choose_views

# The least fractions of a batch that have a label, and that the teacher has seen.
_LABELLED_FRACTION, _TAUGHT_FRACTION = 0.25, 0.5
_JUDGED_COMPONENTS = 16  # the teacher's largest principal components, by which views are chosen
# DINOv2 finds everyday photos 0.1 to 0.3 alike, and tiles, cells, signs and X-rays 0.4 to 0.9.
_MAX_LIKENESS = 0.38
# Stating any of these means that the user has chosen the network.
_NETWORK_KEYS = {
    *("fine_tune_from", "model.base_model", "model.width", "model.extra_layers", "model.stem"),
    *("model.norm", "model.readout"),
}


@dataclass(frozen=True)
class Host:
    """What a command that pretrains in one of its stages has already decided, or computed."""

    test: Collection[str]  # the names of the test images that it set aside
    labelled: np.ndarray | None = None  # the only rows whose labels the run may see
    teacher: Weights | None = None
    targets: TeacherTargets | None = None  # of that teacher

    def restricted(self, data: PretrainingData) -> PretrainingData:
        """The data without the labels that the run may not see."""
        if self.labelled is None:
            return data
        labels = np.full_like(data.images.labels, -1)
        labels[self.labelled] = data.images.labels[self.labelled]
        return replace(data, images=replace(data.images, labels=labels))


@dataclass(frozen=True)
class Guidance:
    """The targets of a run. Plain SimCLR has none."""

    data: PretrainingData
    labelled: np.ndarray  # the training rows whose labels enter the cross-entropy
    teacher: TeacherTargets | None = None
    host: Host | None = None

    @classmethod
    def of_labels(cls, settings: PretrainSettings, data: PretrainingData) -> "Guidance":
        if not settings.loss.label_weight:
            return cls(data, data.train[:0])
        refuse_label_sets(data.images.manifest, data.settings, "loss.label_weight=0")
        labelled = data.train[data.images.labels[data.train] >= 0]
        if len(np.unique(data.images.labels[labelled])) < 2:
            raise UserError(
                "--config semi (loss.label_weight) needs training images of at least two classes, "
                f"with one class an image, and {source_name(data.settings)} has fewer. Give the "
                "labelled images as --data, and the others as dataset.unlabeled, or set "
                "loss.label_weight=0."
            )
        return cls(data, labelled)

    def terms(self, settings: PretrainSettings, network: ResNetSimCLR) -> dict[str, Term]:
        images, loss, terms = self.data.images, settings.loss, dict[str, Term]()
        features, shape = network.feature_dim, images.preprocessing.input_shape
        if loss.dense_weight:
            maps = FeatureMaps(network.backbone, network.architecture, shape)
            terms["dense"] = DenseTerm(maps, loss.temperature, loss.dense_weight)
        prior = None
        if teacher := self.teacher:
            rows, count = torch.from_numpy(teacher.rows), len(images.manifest)
            targets = Targets(rows, teacher.features, count)
            if teacher.has_patches:  # only a run with the dense loss has those
                terms["teacher"] = PatchTerm(maps, targets, loss.teacher_weight)
            else:
                terms["teacher"] = TeacherTerm(features, targets, loss.teacher_weight)
            prior = None if teacher.logits is None else Targets(rows, teacher.logits, count)
        if len(self.labelled):
            terms["labels"] = LabelTerm(features, len(images.classes), loss.label_weight, prior)
        return terms

    @property
    def quotas(self) -> list[Quota]:
        quotas = [Quota(self.labelled, _LABELLED_FRACTION)] if len(self.labelled) else []
        return quotas + ([Quota(self.teacher.rows, _TAUGHT_FRACTION)] if self.teacher else [])

    def views(self) -> dict[str, Any]:
        """The settings of the views that keep what the labels, or else the teacher, show."""
        rows = self.labelled
        if self.host and self.host.labelled is not None:
            rows = self.host.labelled
        return choose_views(self._evidence(rows), self.data.train, has_labels=bool(len(rows)))

    def wants_pretrained_student(self, settings: PretrainSettings, stated: Collection[str]) -> bool:
        """Whether to start from a public student, unless the user has chosen the network.

        It learns far faster on images like those that public models know. A teacher that finds all
        the images alike does not know their kind, and a small network then learns more.
        """
        is_free = not (_NETWORK_KEYS & {*stated} or "model" in settings.own_parts)
        is_free &= "optimizer" not in stated or settings.optimizer == "adam"
        has_hub = any(map(is_hub_name, joined_names(settings.teacher or "")))
        channels = self.data.images.preprocessing.input_shape[2]
        takes_images = channels == 3 or (channels == 1 and "dataset.input_shape" not in stated)
        is_familiar = self.teacher and self.teacher.likeness < _MAX_LIKENESS
        return bool(is_familiar and is_free and has_hub and takes_images)

    def with_pretrained_student(
        self, settings: PretrainSettings, source: DataSource, device: torch.device
    ) -> tuple["Guidance", Weights]:
        """Gives the student's initial weights, and the same images as it takes them."""
        try:
            weights = EncoderSource.open(DEFAULT_STUDENT, source.settings).single()
        except UserError as error:
            raise UserError(
                f"the default student cannot be loaded: {error} To train a small network from "
                "scratch instead, set model.base_model=resnet_small."
            ) from error
        weights = source.measured(weights, self.data.images.manifest)
        if source.settings.input_shape == "auto":
            weights = squashed(weights, auto.student_side(settings, self.data.images, device))
        data = self.data.decoded_for(weights.preprocessing, source.settings)
        return replace(self, data=data), weights

    def _evidence(self, rows: np.ndarray) -> Evidence:
        images = self.data.images
        if len(rows):
            rows = np.intersect1d(rows, self.teacher.rows) if self.teacher else rows
            strata = images.labels[rows]
            targets = strata[:, None] == np.unique(strata)
        else:
            assert self.teacher
            rows, strata = self.teacher.rows, np.zeros(len(self.teacher.rows), np.int64)
            largest = self.teacher.features[:, -_JUDGED_COMPONENTS:].float().numpy()
            targets = largest.mean(axis=(2, 3)) if self.teacher.has_patches else largest
        units = split_units(images.manifest, images.copies.families())
        return Evidence(images, rows, targets, strata, units[rows])


def choose_guidance(
    settings: PretrainSettings,
    stated: set[str],
    guidance: Guidance,
    teacher: Weights | None,
    source: DataSource,
    world: World,
    began: float,
) -> tuple[PretrainSettings, Guidance, Weights | None]:
    """Consults the teacher, and chooses the views and any pretrained student to start from."""
    if guidance.host:
        guidance = replace(guidance, teacher=guidance.host.targets)
    elif teacher:
        data, labelled = guidance.data, guidance.labelled
        settings, targets = consult_teacher(teacher, settings, data, labelled, world, began)
        guidance = replace(guidance, teacher=targets)
    views, is_pretrained = world.on_rank_zero(
        lambda: (guidance.views(), guidance.wants_pretrained_student(settings, stated))
    )
    defaults = auto.guided_defaults(settings, is_pretrained, world.device)
    settings, student = with_defaults(settings, stated, defaults | views), None
    if is_pretrained:
        guidance, student = guidance.with_pretrained_student(settings, source, world.device)
    data = replace(guidance.data, settings=guidance.data.settings.updated(s=settings.dataset.s))
    seconds = world.on_rank_zero(lambda: now() - began)
    taught = guidance.teacher and replace(guidance.teacher, seconds=seconds)
    return settings, replace(guidance, data=data, teacher=taught), student


def with_defaults(
    settings: PretrainSettings, stated: Collection[str], defaults: dict[str, Any]
) -> PretrainSettings:
    """Applies those of the `defaults` whose keys are not `stated`."""
    changes = {key: value for key, value in defaults.items() if key not in stated}
    return load_settings(PretrainSettings, [from_python(flatten(settings) | changes)])
