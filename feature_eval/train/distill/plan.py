"""Plans a distillation: opens the teacher and the images, and divides the time."""

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feature_eval.core.call import Call
from feature_eval.core.classifier import Classifier
from feature_eval.core.eval_data import EvalData, Folds
from feature_eval.core.features import EncoderFeatures
from feature_eval.core.inputs import Inputs, choose_source, open_inputs
from feature_eval.core.orientation import resolve_views
from feature_eval.core.settings import DistillSettings, ResolvedDistill
from feature_eval.train.distill.method import Distillation, StudentNetwork
from feature_eval.train.distill.student import starting_student
from feature_eval.train.distill.teacher_targets import (
    embed_until,
    held_out_labels,
    pool_of,
    teacher_targets_of,
)
from feature_eval.train.feeds import LightFeed
from feature_eval.train.supervised import BackboneWithHead
from feature_eval.train.training import Defaults, TrainingSet, build_training
from simclr.data import History, RecordedSplits
from simclr.engine import (
    Fingerprints,
    World,
    default_learning_rate,
    memory_format,
    resolve_optimizer,
    training_rows,
)
from simclr.io.console import notice, print_notes, table
from simclr.io.errors import UserError
from simclr.io.run_folder import RunFolder
from simclr.models import SMALL
from simclr.randomness import seeded
from simclr.training import EncoderSource

# The largest fractions of the time for testing the teacher, computing its targets and pretraining.
_TEST_FRACTION, _TARGETS_FRACTION, _PRETRAINING_FRACTION = 0.1, 0.3, 0.15
_MIN_TRAINING_FRACTION = 0.2
_DEFAULT_SECONDS = 600  # the budget that pretraining assumes if `max_minutes` is not set
_FINISHING_SECONDS, _FINISHING_IMAGES = 8, 1500  # the work after training, apart from testing
_CPU_BATCH, _GPU_BATCH, _EPOCHS = 32, 128, 30


class DistillData(NamedTuple):
    """A teacher and its images."""

    teacher: Classifier
    inputs: Inputs
    data: EvalData
    folds: Folds  # the labels that calibrate the student
    pool: np.ndarray  # the rows that may be trained on, in a random order
    fingerprints: Fingerprints


def open_distill_data(
    call: Call, settings: DistillSettings, fit_splits: RecordedSplits | None, world: World
) -> DistillData:
    """If the teacher is a fit, `fit_splits` holds its test split."""
    name, dataset = str(call.ckpts[0]), settings.dataset.updated(input_shape="auto")
    teacher = Classifier.load(name, dataset).as_scored()
    head, weights = teacher.head, teacher.weights
    if head.query is not None:
        raise UserError(
            f"{name} labels whole groups, and a student labels images. Drop level=group."
        )
    encoder = EncoderSource(name, weights, RunFolder.around(Path(weights.origin)))
    source = choose_source(call, dataset, [encoder], head)
    if fit_splits:
        fit_splits = fit_splits._replace(history=source.recorded_splits.history)
        source = replace(source, recorded_splits=fit_splits)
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
    pool = inputs.images.shuffled(pool_of(data, folds.held_out if folds.pairs else data.test[:0]))
    if len(pool) < 2:
        raise UserError("no images are left for the student to train on. Give more as --unlabeled.")
    fingerprints = {
        "training images": (len(pool), inputs.images.fingerprint(pool)),
        "test images": (len(data.test), inputs.images.fingerprint(data.test)),
        "teacher's tensors": (len(weights.backbone), teacher.digest()),
    }
    return DistillData(teacher, inputs, data, folds, pool, fingerprints)


class Plan:
    """Everything that a distillation decides before its first step.

    `started` is when the command began. It is None on a resume, whose length is already decided.
    """

    def __init__(
        self,
        opened: DistillData,
        settings: DistillSettings,
        out: Path,
        started: float | None,
        world: World,
    ) -> None:
        teacher, inputs, data, self.folds, pool, fingerprints = opened
        self.teacher, self.inputs = teacher, inputs
        images, budget = inputs.images, 60 * (settings.max_minutes or math.inf)

        # The student's initial weights. It is not tested on any label that those were trained on.
        views = resolve_views(images, settings.views)
        seconds = _PRETRAINING_FRACTION * (budget if settings.max_minutes else _DEFAULT_SECONDS)
        start = starting_student(inputs, settings, views, seconds, out, world)
        self._start = start = replace(start, architecture=start.architecture.unmirrored())
        self.data = EvalData.open(
            inputs, teacher.head, purpose="evaluate", exclude=start.history, judged=History()
        )
        print_notes(note for note in self.data.notes if note not in data.notes)

        # The teacher embeds as many test and training images as the time allows.
        features = EncoderFeatures(teacher.weights, images, world, inputs.source.settings)
        test = images.shuffled(self.data.test)
        tested = embed_until(time.monotonic() + _TEST_FRACTION * budget, features, test, world)
        self.teacher_features, self.teacher_test_rows = features, np.sort(test[:tested])
        if (count := settings.max_images) == "auto":
            end = time.monotonic() + _TARGETS_FRACTION * budget
            count = embed_until(end, features, pool, world)
        self.rows = rows = np.sort(pool[:count])
        features.prefetch(rows)
        if len(rows) < len(pool):
            notice(f"the teacher labels {len(rows):,} of {len(pool):,} images; see max_images")
        targets, self._scale = world.on_rank_zero(
            lambda: teacher_targets_of(features, teacher.head, data, rows)
        )
        trained_on = History(pretrained_on=np.unique(images.contents(rows)))
        self._history = start.history | teacher.weights.history | teacher.head.history | trained_on

        # The student trains for the time that is left.
        feed = LightFeed(inputs, start.preprocessing, views, world.device)
        self._classifier = BackboneWithHead(start, data.task.width, settings.seed)
        with seeded(settings.seed):
            network = StudentNetwork(self._classifier, targets.shape[1] - data.task.width)
        network.to(world.device).to(memory_format=memory_format(world.device, custom_network=False))
        dataset = inputs.source.settings.updated(input_shape=settings.dataset.input_shape)
        settings = settings.updated(max_images=len(rows), dataset=dataset, views=views)
        if settings.max_minutes and started is not None:
            cost = EncoderFeatures(start, images, world, dataset).seconds_per_image()
            finishing = _FINISHING_SECONDS + (_FINISHING_IMAGES + len(test)) * cost
            left = world.on_rank_zero(lambda: started + budget - time.monotonic() - finishing)
            minutes = max(left, _MIN_TRAINING_FRACTION * budget) / 60
            settings = settings.updated(max_minutes=round(minutes, 4))
        settings = resolve_optimizer(settings, start.architecture.base_model == SMALL)
        batch = _CPU_BATCH if world.device.type == "cpu" else _GPU_BATCH
        self.training = build_training(
            ResolvedDistill,
            settings,
            Defaults(batch, default_learning_rate(settings, 2), lambda _: _EPOCHS),
            Distillation(network, data.task),
            TrainingSet(feed, rows, targets, fingerprints),
            lambda: self.student().to_content(),
            world,
        )

    def student(self) -> Classifier:
        """The student in its current state, not yet calibrated."""
        head = self._classifier.to_head(self.data.task, self._scale)
        head = replace(head, history=self._history, decision=self.teacher.head.decision)
        return Classifier(self._classifier.to_weights(self._start, self._history), head)

    def describe(self, given: DistillSettings, world: World) -> str:
        count, tested = len(self.rows), len(self.data.test)
        held_out = len(self.folds.held_out) if self.folds.pairs else 0
        rows = [
            ("teacher", f"{self.inputs.encoders[0].name}: {self.data.task}"),
            ("images", f"{count:,} to learn from, {held_out:,} to calibrate, {tested:,} test"),
            ("student", f"starts from {self._start.origin}"),
            ("input", str(self._start.preprocessing)),
            *training_rows(self.training.settings, given, count, world),
        ]
        return f"Plan\n{table(rows)}"
