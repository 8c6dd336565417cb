"""Distillation (Hinton et al., 2015): a student matches its teacher's outputs and features."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feature_eval.core.tasks.task import Task
from feature_eval.train.supervised import BackboneWithHead
from simclr.engine import Batch, Measures, Method

_FEATURE_WEIGHT = 4.0  # of the loss on the features, relative to the loss on the outputs


class StudentNetwork(nn.Module):
    """A classifier, and a projection of its features that only training uses."""

    def __init__(self, classifier: BackboneWithHead, teacher_width: int) -> None:
        super().__init__()
        self.classifier = classifier
        self.projection = nn.Linear(classifier.head.in_features, teacher_width)

    def forward(self, images: Tensor) -> Tensor:
        features = self.classifier.centring(self.classifier.backbone(images))
        return torch.cat([self.classifier.head(features), self.projection(features)], dim=1)


class Distillation(Method):
    """Each row of `batch.labels` holds the teacher's outputs, followed by its features."""

    def __init__(self, network: StudentNetwork, task: Task) -> None:
        super().__init__(network)
        self.task = task

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)

    def loss(self, student: Tensor, batch: Batch) -> Tensor:
        task, ours, theirs = self.task, student[batch.own], batch.labels[batch.own]
        soft_targets = task.loss_inputs(task.activate(theirs[:, : task.width]))
        output_loss = task.loss(task.loss_inputs(ours[:, : task.width]), soft_targets)
        return output_loss + _FEATURE_WEIGHT * (1 - self._similarity(ours, theirs))

    def measure(self, student: Tensor, batch: Batch) -> Measures:
        return {"feature_similarity": self._similarity(student, batch.labels)}

    def _similarity(self, student: Tensor, teacher: Tensor) -> Tensor:
        width = self.task.width
        return F.cosine_similarity(student[:, width:], teacher[:, width:]).mean()
