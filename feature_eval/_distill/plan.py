"""A distillation's Plan: the teacher, the data, the lessons and the student, within the time."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from feature_eval._call import Call
from feature_eval._classifier import Classifier
from feature_eval._data import EvalData, Folds
from feature_eval._distill.lessons import Lessons, embed_until, held_out_labels, lessons_of, pool_of
from feature_eval._distill.method import Distillation, StudentNetwork
from feature_eval._distill.student import starting_student
from feature_eval._features import EncoderFeatures
from feature_eval._inputs import Inputs, choose_source, open_inputs
from feature_eval._orientation import views_for
from feature_eval._settings import DistillSettings, SettledDistill
from feature_eval._supervised import BackboneWithHead
from feature_eval._training import LightViews, training_of
from simclr._console import notice, table
from simclr._data.history import History
from simclr._data.splits import Past
from simclr._engine import planning
from simclr._engine.batches import Batches, Order
from simclr._engine.distributed import World
from simclr._engine.run import Training
from simclr._errors import UserError
from simclr._inputs import EncoderSource
from simclr._models.architecture import SMALL
from simclr._models.weights import Weights
from simclr._randomness import seeded
from simclr._runs.resume import Fingerprints
from simclr._runs.run_folder import RunFolder

# The most of the time for the teacher's test images, for its lessons, and for any pretraining.
_TEST_SHARE, _LESSON_SHARE, _PRETRAINING_SHARE = 0.1, 0.3, 0.15
_LEAST_TRAINING_SHARE, _USUAL_SECONDS = 0.2, 600
_FINISHING_SECONDS, _FINISHING_IMAGES = 8, 1500  # beside the test images
_BATCH, _GPU_BATCH, _EPOCHS = 32, 128, 30


class School(NamedTuple):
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


def open_school(call: Call, settings: DistillSettings, past: Past | None, world: World) -> School:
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
    source = replace(source, past=past._replace(history=source.past.history)) if past else source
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
    data = EvalData.open(inputs, type(head.task)).for_head(head).for_encoder(History())
    folds = held_out_labels(data, settings.seed)
    pool = pool_of(data, folds.held_out if folds.pairs else data.test[:0])
    if len(pool) < 2:
        raise UserError("no images are left for the student to train on. Give more as --unlabeled.")
    return School(teacher, inputs, data, folds, inputs.images.shuffled(pool))


@dataclass(frozen=True)
class Plan:
    """All that a distillation has settled before its first step."""

    school: School
    settings: SettledDistill
    start: Weights
    taught: EncoderFeatures  # by the teacher's encoders
    tested: np.ndarray  # the test rows that the teacher had time for
    lessons: Lessons
    network: StudentNetwork
    views: LightViews

    def student(self) -> Classifier:
        """As it is now, and not yet calibrated."""
        network, task = self.network.classifier, self.school.data.task
        head, taught = network.to_head(task, self.lessons.scale), self.school.teacher.head
        head = replace(head, history=self.start.history, decision=taught.decision)
        return Classifier(replace(self.start, backbone=network.backbone_state()), head)

    def training(self, world: World) -> Training[Any]:
        settings, images = self.settings, self.school.inputs.images
        method = Distillation(self.network, self.school.data.task)
        self.network.to(memory_format=method.memory_format(world.device))
        order = Order(self.lessons.rows, settings.batch_size, settings.seed)
        batches = Batches(
            order, partial(self.views.load, device=world.device), self.lessons.targets
        )
        return training_of(
            *(method, batches, self.views, settings, world, self.school.fingerprints),
            lambda: self.student().to_content(),
            images.names(images.splits.made_test),
        )

    def describe(self, given: DistillSettings, world: World) -> str:
        school, count, tested = self.school, len(self.lessons.rows), len(self.school.data.test)
        held_out = len(school.folds.held_out) if school.folds.pairs else 0
        rows = [
            ("teacher", f"{school.inputs.encoders[0].name}: {school.data.task}"),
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
    school: School, settings: DistillSettings, out: RunFolder, started: float | None, world: World
) -> Plan:
    """`started` is when the command began, or None on a resume, whose length is settled."""
    teacher, inputs, data, _, pool = school
    images, budget = inputs.images, 60 * (settings.max_minutes or math.inf)
    views = views_for(images, settings.views)
    seconds = _PRETRAINING_SHARE * (budget if settings.max_minutes else _USUAL_SECONDS)
    start = starting_student(inputs, settings, views, seconds, out.path, world)
    school = school._replace(data=data.without_fitted(start.history))

    taught = EncoderFeatures(teacher.weights, images, world, inputs.source.settings)
    test = images.shuffled(school.data.test)
    tested = test[: embed_until(time.monotonic() + _TEST_SHARE * budget, taught, test, world)]
    if (count := settings.max_images) == "auto":
        count = embed_until(time.monotonic() + _LESSON_SHARE * budget, taught, pool, world)
    taught.prefetch(rows := np.sort(pool[:count]))
    if len(rows) < len(pool):
        notice(f"the teacher labels {len(rows):,} of {len(pool):,} images; max_images sets that")
    lessons = world.lead(lambda: lessons_of(taught, teacher.head, data, rows))

    seen = teacher.weights.history | teacher.head.history
    history = start.history | seen | History(pretrained_on=np.unique(images.contents(rows)))
    start = replace(start, history=history, start=None, head={}, head_shape=None)
    start = replace(start, architecture=start.architecture.unmirrored())
    light = LightViews(inputs, start.preprocessing, can_turn=views != "photos")
    classifier = BackboneWithHead(start, data.task.width, False, 0, settings.seed)
    with seeded(settings.seed):
        network = StudentNetwork(classifier, lessons.targets.shape[1] - data.task.width)
    dataset = inputs.source.settings.updated(input_shape=settings.dataset.input_shape)
    settings = settings.updated(max_images=len(rows), dataset=dataset, views=views)
    if settings.max_minutes and started is not None:
        cost = EncoderFeatures(start, images, world, dataset).seconds_an_image()
        finishing = _FINISHING_SECONDS + (_FINISHING_IMAGES + len(test)) * cost
        left = world.lead(lambda: started + budget - time.monotonic() - finishing)
        settings = settings.updated(
            max_minutes=round(max(left, _LEAST_TRAINING_SHARE * budget) / 60, 4)
        )
    settings = planning.with_optimizer(settings, start.architecture.base_model == SMALL)
    (example,) = light.plain([rows[:1]], world.device)
    batch = _BATCH if world.device.type == "cpu" else _GPU_BATCH
    rate = planning.usual_rate(settings, 2)
    work = planning.Workload(
        network.to(world.device), example, len(rows), batch, rate, lambda _: _EPOCHS
    )
    settled = planning.settle(SettledDistill, settings, work, world)
    return Plan(school, settled, start, taught, np.sort(tested), lessons, network, light)
