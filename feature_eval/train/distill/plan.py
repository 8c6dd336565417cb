"""A distillation's Plan: the teacher, the data, the lessons and the student, within the time."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feature_eval.core.call import Call
from feature_eval.core.classifier import Classifier
from feature_eval.core.eval_data import EvalData, Folds
from feature_eval.core.features import EncoderFeatures
from feature_eval.core.inputs import Inputs, choose_source, open_inputs
from feature_eval.core.orientation import views_for
from feature_eval.core.settings import DistillSettings, ResolvedDistill
from feature_eval.train.distill.method import Distillation, StudentNetwork
from feature_eval.train.distill.student import starting_student
from feature_eval.train.distill.teacher_targets import (
    TeacherTargets,
    embed_until,
    held_out_labels,
    pool_of,
    teacher_targets_of,
)
from feature_eval.train.light_views import LightViews, training_of
from feature_eval.train.supervised import BackboneWithHead
from simclr.data.history import History
from simclr.data.splits import RecordedSplits
from simclr.engine import planning
from simclr.engine.batches import Batches, Sampler
from simclr.engine.distributed import World
from simclr.engine.resume import Fingerprints
from simclr.engine.training import Training, memory_format
from simclr.io.console import notice, print_notes, table
from simclr.io.errors import UserError
from simclr.io.run_folder import RunFolder
from simclr.models.architecture import SMALL
from simclr.models.weights import Weights
from simclr.randomness import seeded
from simclr.training.inputs import EncoderSource

# The most of the time for the teacher's test images, for its lessons, and for any pretraining.
_TEST_SHARE, _LESSON_SHARE, _PRETRAINING_SHARE = 0.1, 0.3, 0.15
_LEAST_TRAINING_SHARE, _USUAL_SECONDS = 0.2, 600
_FINISHING_SECONDS, _FINISHING_IMAGES = 8, 1500  # beside the test images
_BATCH, _GPU_BATCH, _EPOCHS = 32, 128, 30


class DistillData(NamedTuple):
    """A teacher and its images."""

    teacher: Classifier
    inputs: Inputs
    data: EvalData
    folds: Folds
    pool: np.ndarray  # the rows that may be trained on, in a random order

    @property
    def fingerprints(self) -> Fingerprints:
        images, teacher = self.inputs.images, self.teacher
        return {
            "training images": (len(self.pool), images.fingerprint(self.pool)),
            "test images": (len(self.data.test), images.fingerprint(self.data.test)),
            "teacher's tensors": (len(teacher.weights.backbone), teacher.digest()),
        }


def open_distill_data(
    call: Call, settings: DistillSettings, recorded_splits: RecordedSplits | None, world: World
) -> DistillData:
    """`past` has a fit's test split."""
    name, dataset = str(call.ckpts[0]), settings.dataset.updated(input_shape="auto")
    teacher = Classifier.load(name, dataset).as_scored()
    head, weights = teacher.head, teacher.weights
    if head.query is not None:
        raise UserError(
            f"{name} labels whole groups, and a student labels images. Drop level=group."
        )
    encoder = EncoderSource(name, weights, RunFolder.around(Path(weights.origin)))
    source = choose_source(call, dataset, [encoder], head)
    source = (
        replace(
            source, recorded_splits=recorded_splits._replace(history=source.recorded_splits.history)
        )
        if recorded_splits
        else source
    )
    try:
        inputs = open_inputs(
            [encoder], source, head.task.read_labels, world.device, head=head, may_adapt_input=False
        )
    except UserError as error:
        if "dataset.source" in call.layer:
            raise
        raise UserError(
            f"cannot read the images that {name} was fitted on: {error} If they have moved, give "
            "the labelled ones as --data, and the others as --unlabeled."
        ) from error
    data = EvalData.open(inputs, head, purpose="evaluate", judged=History())
    print_notes(data.notes)
    folds = held_out_labels(data, settings.seed)
    pool = pool_of(data, folds.held_out if folds.pairs else data.test[:0])
    if len(pool) < 2:
        raise UserError("no images are left for the student to train on. Give more as --unlabeled.")
    return DistillData(teacher, inputs, data, folds, inputs.images.shuffled(pool))


@dataclass(frozen=True)
class Plan:
    """All that a distillation has settled before its first step."""

    distill_data: DistillData
    settings: ResolvedDistill
    start: Weights
    taught: EncoderFeatures  # by the teacher's encoders
    tested: np.ndarray  # the test rows that the teacher had time for
    teacher_targets: TeacherTargets
    network: StudentNetwork
    views: LightViews

    def student(self) -> Classifier:
        """As it is now, and not yet calibrated."""
        network, task = self.network.classifier, self.distill_data.data.task
        head, taught = (
            network.to_head(task, self.teacher_targets.scale),
            self.distill_data.teacher.head,
        )
        head = replace(head, history=self.start.history, decision=taught.decision)
        return Classifier(replace(self.start, backbone=network.backbone_state()), head)

    def training(self, world: World) -> Training:
        settings, images = self.settings, self.distill_data.inputs.images
        method = Distillation(self.network, self.distill_data.data.task)
        self.network.to(memory_format=memory_format(world.device, custom_network=False))
        order = Sampler(self.teacher_targets.rows, settings.batch_size, settings.seed)
        batches = Batches(
            order, partial(self.views.load, device=world.device), self.teacher_targets.targets
        )
        return training_of(
            *(method, batches, self.views, settings, world, self.distill_data.fingerprints),
            lambda: self.student().to_content(),
            images.names(images.splits.made_test),
        )

    def describe(self, given: DistillSettings, world: World) -> str:
        distill_data, count, tested = (
            self.distill_data,
            len(self.teacher_targets.rows),
            len(self.distill_data.data.test),
        )
        held_out = len(distill_data.folds.held_out) if distill_data.folds.pairs else 0
        rows = [
            ("teacher", f"{distill_data.inputs.encoders[0].name}: {distill_data.data.task}"),
            (
                "images",
                f"{count:,} to learn from, {held_out:,} to calibrate, {tested:,} test",
            ),
            ("student", f"starts from {self.start.origin}"),
            ("input", str(self.start.preprocessing)),
            *planning.training_rows(self.settings, given, count, world),
        ]
        return f"Plan\n{table(rows)}"


def make_plan(
    distill_data: DistillData,
    settings: DistillSettings,
    out: RunFolder,
    started: float | None,
    world: World,
) -> Plan:
    """`started` is when the command began, or None on a resume, whose length is settled."""
    teacher, inputs, data, _, pool = distill_data
    images, budget = inputs.images, 60 * (settings.max_minutes or math.inf)
    views = views_for(images, settings.views)
    seconds = _PRETRAINING_SHARE * (budget if settings.max_minutes else _USUAL_SECONDS)
    start = starting_student(inputs, settings, views, seconds, out.path, world)
    unseen = EvalData.open(
        inputs, teacher.head, purpose="evaluate", exclude=start.history, judged=History()
    )
    print_notes(note for note in unseen.notes if note not in data.notes)
    distill_data = distill_data._replace(data=unseen)

    taught = EncoderFeatures(teacher.weights, images, world, inputs.source.settings)
    test = images.shuffled(distill_data.data.test)
    tested = test[: embed_until(time.monotonic() + _TEST_SHARE * budget, taught, test, world)]
    if (count := settings.max_images) == "auto":
        count = embed_until(time.monotonic() + _LESSON_SHARE * budget, taught, pool, world)
    taught.prefetch(rows := np.sort(pool[:count]))
    if len(rows) < len(pool):
        notice(f"the teacher labels {len(rows):,} of {len(pool):,} images; max_images sets that")
    teacher_targets = world.on_rank_zero(
        lambda: teacher_targets_of(taught, teacher.head, data, rows)
    )

    seen = teacher.weights.history | teacher.head.history
    history = start.history | seen | History(pretrained_on=np.unique(images.contents(rows)))
    start = replace(start, history=history, start=None, head={}, head_shape=None)
    start = replace(
        start, architecture=start.architecture.unmirrored(), kind=start.kind.after_training()
    )
    light = LightViews(inputs, start.preprocessing, can_turn=views != "photos")
    classifier = BackboneWithHead(start, data.task.width, False, 0, settings.seed)
    with seeded(settings.seed):
        network = StudentNetwork(classifier, teacher_targets.targets.shape[1] - data.task.width)
    dataset = inputs.source.settings.updated(input_shape=settings.dataset.input_shape)
    settings = settings.updated(max_images=len(rows), dataset=dataset, views=views)
    if settings.max_minutes and started is not None:
        cost = EncoderFeatures(start, images, world, dataset).seconds_an_image()
        finishing = _FINISHING_SECONDS + (_FINISHING_IMAGES + len(test)) * cost
        left = world.on_rank_zero(lambda: started + budget - time.monotonic() - finishing)
        settings = settings.updated(
            max_minutes=round(max(left, _LEAST_TRAINING_SHARE * budget) / 60, 4)
        )
    settings = planning.with_optimizer(settings, start.architecture.base_model == SMALL)
    (example,) = light.plain([rows[:1]], world.device)
    batch = _BATCH if world.device.type == "cpu" else _GPU_BATCH
    rate = planning.default_learning_rate(settings, 2)
    work = planning.Workload(
        network.to(world.device), example, len(rows), batch, rate, lambda _: _EPOCHS
    )
    settled = planning.resolve(ResolvedDistill, settings, work, world)
    return Plan(
        distill_data, settled, start, taught, np.sort(tested), teacher_targets, network, light
    )
