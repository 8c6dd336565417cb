"""A student's initial weights, and the term by which a classifier teaches it (Hinton, 2015)."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feature_eval.core.inputs import Inputs
from feature_eval.core.settings import DistillSettings
from feature_eval.core.tasks.task import Task
from feature_eval.train.feeds import resized_for_training
from feature_eval.train.pretraining import pretrain_for
from feature_eval.train.supervised import BackboneWithHead
from simclr.config.schema import DEFAULT_STUDENT
from simclr.engine import Batch, Measures, World
from simclr.guided import Encoded, Term
from simclr.io.console import warn
from simclr.io.errors import UserError
from simclr.io.run_folder import RUNS, RunFolder
from simclr.model import projection_head
from simclr.models import (
    SMALL,
    TIMM_PREFIX,
    HeadShape,
    Weights,
    import_timm,
    is_hub_name,
    is_resizable,
)
from simclr.training import EncoderSource, Views

_OWN = "own"  # the subfolder of a student or a fit that holds its pretraining run
_UPSCALING, _MIN_SIDE, _MAX_CPU_SIDE = 2, 96, 160  # the input is twice a typical image, in pixels
_FEATURE_WEIGHT = 4.0  # of the loss on the features, relative to the loss on the outputs
_WEIGHT_BESIDE_NT_XENT = 4.0
_HEAD = HeadShape(out_dim=128, layers=2, width=512, norm=True)


def starting_student(
    inputs: Inputs, settings: DistillSettings, views: Views, seconds: float, out: Path, world: World
) -> Weights:
    """If there are no weights to start from, it pretrains a network for `seconds`."""
    name, teacher = settings.student, inputs.encoders[0]
    if name != "auto" and (is_hub_name(name) or Path(name).exists() or (RUNS / name).exists()):
        return _opened(name, inputs, settings, world)
    is_new, channels = not (out / _OWN).exists(), teacher.weights.preprocessing.input_shape[2]
    if name not in ("auto", SMALL):
        is_published = import_timm(name).is_model_pretrained(name.partition(".")[0])
        if is_published and is_new:
            return _opened(TIMM_PREFIX + name, inputs, settings, world)
    elif name == "auto" and is_new and channels in (1, 3):
        try:
            return _opened(DEFAULT_STUDENT, inputs, settings, world)
        except UserError as error:
            warn(f"the student starts from pretraining on your images, since {error}")
    own = teacher.run and teacher.run.path / _OWN
    if name == "auto" and own and RunFolder(own).encoder.exists():
        return _opened(str(own), inputs, settings, world)
    recipe = ["fast", {} if name == "auto" else {"model.base_model": name, "optimizer": "auto"}]
    return pretrain_for(inputs, settings, recipe, views, seconds, out / _OWN, world)


def _opened(name: str, inputs: Inputs, settings: DistillSettings, world: World) -> Weights:
    weights = inputs.source.uncropped(EncoderSource.open(name, settings.dataset).single())
    if not weights.is_public:
        return weights
    teachers = inputs.encoders[0].weights.members()[0].preprocessing
    if teachers.input_shape[2] != 3:  # its value ranges do not suit an RGB model
        weights = inputs.source.measured(weights, inputs.images.manifest)
    else:
        scaled = weights.preprocessing.with_value_scaling_of(teachers)
        weights = replace(weights, preprocessing=scaled)
    if not is_resizable(weights):
        return weights
    side = weights.preprocessing.input_shape[0]
    if settings.dataset.input_shape == "auto":
        typical = _UPSCALING * inputs.images.typical_side
        largest = _MAX_CPU_SIDE if world.device.type == "cpu" else side
        side = min(side, np.clip(typical, _MIN_SIDE, largest))
    return resized_for_training(weights, side)


class StudentNetwork(nn.Module):
    """A classifier, and the heads that only training uses: to the teacher's space, and SimCLR's."""

    def __init__(self, classifier: BackboneWithHead, teacher_width: int, contrastive: bool) -> None:
        super().__init__()
        self.classifier, features = classifier, classifier.head.in_features
        self.projection = nn.Linear(features, teacher_width)
        self.head = projection_head(features, _HEAD) if contrastive else nn.Identity()

    def features(self, images: Tensor) -> Tensor:
        return self.classifier.centring(self.classifier.backbone(images))

    def forward(self, images: Tensor) -> Tensor:
        return self.imitation(self.features(images))

    def imitation(self, features: Tensor) -> Tensor:
        """The student's outputs, followed by its estimate of the teacher's features."""
        return torch.cat([self.classifier.head(features), self.projection(features)], dim=1)


class ClassifierTerm(Term):
    """Each row of `batch.labels` holds the teacher's outputs, followed by its features."""

    def __init__(self, network: StudentNetwork, task: Task) -> None:
        super().__init__()
        self.task, self._head = task, network.imitation
        self.width = task.width + network.projection.out_features

    def forward(self, encoded: Encoded) -> Tensor:
        return self._head(encoded.features)

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        task, (ours, theirs) = self.task, _by_view(outputs, batch)
        soft_targets = task.loss_inputs(task.activate(theirs[:, : task.width]))
        output_loss = task.loss(task.loss_inputs(ours[:, : task.width]), soft_targets)
        loss = output_loss + _FEATURE_WEIGHT * (1 - self._similarity(ours, theirs))
        return loss if outputs.shape[1] == 1 else _WEIGHT_BESIDE_NT_XENT * loss

    def measure(self, outputs: Tensor, batch: Batch) -> Measures:
        return {"feature_similarity": self._similarity(*_by_view(outputs, batch))}

    def _similarity(self, student: Tensor, teacher: Tensor) -> Tensor:
        width = self.task.width
        return F.cosine_similarity(student[:, width:], teacher[:, width:]).mean()


def _by_view(outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The outputs and their targets, with a row for each view."""
    return outputs.flatten(0, 1), batch.labels.repeat_interleave(outputs.shape[1], dim=0)
