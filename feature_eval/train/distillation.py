"""Plans a distillation, computes the teacher's targets, and judges the trained student."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.call import Call
from feature_eval.core.classifier import Classifier
from feature_eval.core.decision import can_set_threshold, decide, score_head
from feature_eval.core.eval_data import EvalData, Folds
from feature_eval.core.head import Head
from feature_eval.core.inputs import choose_source, open_inputs
from feature_eval.core.novelty import ENOUGH_NOVELTY_ROWS, fit_novelty_detector
from feature_eval.core.result import Result, name_with_size
from feature_eval.core.settings import DecisionSettings, DistillSettings, ResolvedDistill
from feature_eval.core.tasks.task import TargetScale
from feature_eval.core.views import resolve_views
from feature_eval.train.feeds import LightFeed
from feature_eval.train.student import ClassifierTerm, StudentNetwork, starting_student
from feature_eval.train.supervised import BackboneWithHead, is_small
from feature_eval.train.training import Defaults, TrainingSet, build_training
from simclr.config.fields import if_auto
from simclr.config.schema import DEFAULT_STUDENT, PretrainSettings
from simclr.data import History, RecordedSplits, in_batches, sample
from simclr.engine import (
    Fingerprints,
    World,
    default_learning_rate,
    memory_format,
    resolve_optimizer,
    training_rows,
)
from simclr.features import EncoderFeatures, prefetch_for
from simclr.guided import GuidedSimCLR
from simclr.io.clock import now
from simclr.io.console import notice, print_notes, table
from simclr.io.errors import UserError
from simclr.io.run_folder import RunFolder
from simclr.pca import principal_axes
from simclr.randomness import seeded
from simclr.training import EncoderSource

# The largest fractions of the time for testing the teacher, computing its targets and pretraining.
_TEST_FRACTION, _TARGETS_FRACTION, _PRETRAINING_FRACTION = 0.1, 0.3, 0.15
_MIN_TRAINING_FRACTION = 0.2
_DEFAULT_SECONDS = 600  # the budget that pretraining assumes if `max_minutes` is not set
_FINISHING_SECONDS, _FINISHING_IMAGES = 8, 1500  # the work after training, apart from testing
_CPU_BATCH, _GPU_BATCH, _EPOCHS = 32, 128, 30
_CONTRASTIVE_VIEWS = {"views": 2, "crop_scale": (0.35, 1.0), "saturation": 0.2, "hue": 0.02}
_PCA_COMPONENTS, _PCA_ROWS = 128, 1500
_HELD_OUT_FRACTION, _MAX_HELD_OUT = 0.15, 600  # of all the images that could be trained on


class DistillData:
    """A teacher and its images. If the teacher is a fit, `fit_splits` holds its test split."""

    def __init__(
        self, call: Call, settings: DistillSettings, fit_splits: RecordedSplits | None, world: World
    ) -> None:
        self.settings, self.world = settings, world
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
        labels, device = head.task.read_labels, world.device
        try:
            inputs = open_inputs(
                [encoder], source, labels, device, head=head, may_adapt_input=False
            )
        except UserError as error:
            if "dataset.source" in call.layer:
                raise
            raise UserError(
                f"cannot read the images that {name} was fitted on: {error} If they have moved, "
                "give the labelled ones as --data, and the others as --unlabeled."
            ) from error
        data = EvalData.open(inputs, head, purpose="evaluate", judged=History())
        print_notes(data.notes)
        folds = _held_out_labels(data, settings.seed)
        pool = inputs.images.shuffled(_pool_of(data, folds.held_out))
        if len(pool) < 2:
            raise UserError(
                "no images are left for the student to train on. Give more as --unlabeled."
            )
        self.fingerprints: Fingerprints = {
            "training images": (len(pool), inputs.images.fingerprint(pool)),
            "test images": (len(data.test), inputs.images.fingerprint(data.test)),
            "teacher's tensors": (len(weights.backbone), teacher.digest()),
        }
        self.teacher, self.inputs, self.data = teacher, inputs, data
        self.folds = folds  # the labels that calibrate the student
        self.pool = pool  # the rows that may be trained on, in a random order


class Plan:
    """Everything that a distillation decides before its first step.

    `started` is when the command began. It is None on a resume, whose length is already decided.
    """

    def __init__(self, opened: DistillData, out: Path, started: float | None) -> None:
        teacher, inputs, data, pool = opened.teacher, opened.inputs, opened.data, opened.pool
        settings, world, images = opened.settings, opened.world, inputs.images
        self.teacher, self.images, self.world = teacher, images, world
        self._teacher_name = inputs.encoders[0].name
        budget = 60 * (settings.max_minutes or math.inf)

        # The student's initial weights. No label that they have seen tests or calibrates it.
        views = world.on_rank_zero(lambda: resolve_views(images, data, settings))
        seconds = _PRETRAINING_FRACTION * (budget if settings.max_minutes else _DEFAULT_SECONDS)
        start = starting_student(inputs, settings, views, seconds, out, world)
        start = replace(start, sources=start.sources | teacher.weights.sources)
        self._start = start = replace(start, architecture=start.architecture.unmirrored())
        if settings.student == "auto" and start.kind.has_public_base:  # a resume then needs it
            settings = settings.updated(student=DEFAULT_STUDENT)
        self.data = EvalData.open(
            inputs, teacher.head, purpose="evaluate", exclude=start.history, judged=History()
        )
        print_notes(note for note in self.data.notes if note not in data.notes)
        is_unseen = data.exposure(start.history) == 0
        pairs = [(x, rows[is_unseen[rows]]) for x, rows in opened.folds.pairs]
        self.folds = opened.folds._replace(pairs=[pair for pair in pairs if len(pair[1])])

        # The teacher embeds as many test and training images as the time allows.
        features = EncoderFeatures(teacher.weights, images, world, inputs.source.settings)
        test = images.shuffled(self.data.test)
        tested = prefetch_for(_TEST_FRACTION * budget, [features], test)
        self.teacher_features, self.teacher_test_rows = features, np.sort(test[:tested])
        if (count := settings.max_images) == "auto":
            count = prefetch_for(_TARGETS_FRACTION * budget, [features], pool)
        self.rows = rows = np.sort(pool[:count])
        features.prefetch(rows)
        if len(rows) < len(pool):
            notice(f"the teacher labels {len(rows):,} of {len(pool):,} images; see max_images")
        targets, self._scale = world.on_rank_zero(
            lambda: _teacher_targets_of(features, teacher.head, data, rows)
        )
        trained_on = History(pretrained_on=np.unique(images.contents(rows)))
        self._history = start.history | teacher.weights.history | teacher.head.history | trained_on

        # The student trains for the time that is left.
        contrastive = if_auto(settings.contrastive, data.task.name == "classification")
        augment = (_CONTRASTIVE_VIEWS if contrastive else {}) | views.overrides
        feed = LightFeed(inputs, start.preprocessing, views.kind, world.device, **augment)
        self._classifier = BackboneWithHead(start, data.task.width, settings.seed)
        with seeded(settings.seed):
            network = StudentNetwork(
                self._classifier, targets.shape[1] - data.task.width, contrastive
            )
        network.to(world.device).to(memory_format=memory_format(world.device, custom_network=False))
        dataset = inputs.source.settings.updated(input_shape=settings.dataset.input_shape)
        settings = settings.updated(max_images=len(rows), dataset=dataset)
        settings = settings.updated(views=views.kind, avoid=views.avoid, contrastive=contrastive)
        if settings.max_minutes and started is not None:
            cost = EncoderFeatures(start, images, world, dataset).seconds_per_image()
            finishing = _FINISHING_SECONDS + (_FINISHING_IMAGES + len(test)) * cost
            left = world.on_rank_zero(lambda: started + budget - now() - finishing)
            minutes = max(left, _MIN_TRAINING_FRACTION * budget) / 60
            settings = settings.updated(max_minutes=round(minutes, 4))
        settings = resolve_optimizer(settings, is_small(start))
        batch = _CPU_BATCH if world.device.type == "cpu" else _GPU_BATCH
        rate = default_learning_rate(settings, 1 if contrastive else 2)
        terms = {"teacher": ClassifierTerm(network, data.task)}
        training = build_training(
            ResolvedDistill,
            settings,
            Defaults(batch, rate, lambda _: _EPOCHS),
            GuidedSimCLR(network, PretrainSettings(), terms),
            TrainingSet(feed, rows, targets, opened.fingerprints),
            lambda: self.student().to_content(),
            world,
        )
        self.training = replace(training, views=feed.views_by_image)

    def student(self) -> Classifier:
        """The student in its current state, not yet calibrated."""
        head = self._classifier.to_head(self.data.task, self._scale)
        head = replace(head, history=self._history, decision=self.teacher.head.decision)
        return Classifier(self._classifier.to_weights(self._start, self._history), head)

    def describe(self, given: DistillSettings) -> str:
        count, held_out, tested = len(self.rows), len(self.folds.held_out), len(self.data.test)
        rows = [
            ("teacher", f"{self._teacher_name}: {self.data.task}"),
            ("images", f"{count:,} to learn from, {held_out:,} to calibrate, {tested:,} test"),
            ("student", f"starts from {self._start.origin}"),
            ("input", str(self._start.preprocessing)),
            *training_rows(self.training.settings, given, count, self.world),
        ]
        return f"Plan\n{table(rows)}"


def _held_out_labels(data: EvalData, seed: int) -> Folds:
    """The labels that calibrate the student. It is not trained on their images."""
    if len(data.valid):
        return data.folds(seed)
    most = min(_MAX_HELD_OUT, _HELD_OUT_FRACTION * (len(data.train) + len(data.unlabeled)))
    held_out = data.train[:0]
    for _, rows in data.cross_validation(seed).pairs:
        if not len(held_out) or len(held_out) + len(rows) <= most:
            held_out = np.union1d(held_out, rows)
    held_out = data.at_most(held_out, _MAX_HELD_OUT, seed)
    return Folds([(data.train, held_out)] if len(held_out) else [], "the set of held-out labels")


def _pool_of(data: EvalData, held_out: np.ndarray) -> np.ndarray:
    """The rows to train on: no test or held-out image, nor any of its duplicates or its group."""
    rows = np.union1d(data.train, data.unlabeled)
    everything = np.union1d(rows, np.union1d(held_out, data.test))
    units = data.independent_units(everything)
    is_excluded = np.isin(units, units[np.isin(everything, np.union1d(held_out, data.test))])
    return np.intersect1d(rows, everything[~is_excluded])


def _teacher_targets_of(
    teacher: EncoderFeatures, head: Head, data: EvalData, rows: np.ndarray
) -> tuple[Tensor, TargetScale]:
    """Returns a row of targets for each image of the source, and the scale of the outputs in it.

    A row holds the teacher's outputs, and then its features after PCA. Only `rows` are filled in.
    """
    features = data.examples(teacher, sample(rows, _PCA_ROWS)).load()
    mean = features.mean(dim=0)
    axes, variances = principal_axes(features - mean, _PCA_COMPONENTS)
    axes = axes / variances.clamp(min=1e-12) ** 0.25  # partial whitening, so weak axes count too
    chunks = [data.examples(teacher, each) for each in in_batches(rows, _PCA_ROWS)]
    outputs = torch.cat([head.outputs(chunk) for chunk in chunks])
    scale = head.task.target_scale(outputs.numpy())
    targets = torch.zeros(len(data.targets), head.task.width + axes.shape[1])
    features = torch.cat([(chunk.load() - mean) @ axes for chunk in chunks])
    targets[rows] = torch.cat([((outputs - scale.shift) / scale.unit).float(), features], dim=1)
    return targets, scale


def finished_student(plan: Plan) -> tuple[Classifier, EncoderFeatures]:
    """Adds the calibration, the threshold and the novelty detector. Every process calls it."""
    student, data, folds, world = plan.student(), plan.data, plan.folds, plan.world
    head, uncached = student.head, plan.training.settings.dataset.updated(cache=False)
    exact = replace(world, frozen_precision="fp32")
    features = EncoderFeatures(student.weights, plan.images, exact, uncached)
    trained = sample(np.union1d(data.train, data.unlabeled), 2 * ENOUGH_NOVELTY_ROWS)
    held_out, rows = folds.held_out, np.union1d(folds.held_out, trained)
    features.prefetch(np.union1d(rows, data.test))
    # Only images that the student was not trained on can set the novelty threshold.
    is_trained_on = ~np.isin(np.arange(len(data.targets)), np.union1d(held_out, data.test))
    seen = replace(data, encoder_saw_label=is_trained_on)
    novelty = fit_novelty_detector(features, seen, rows, world)

    def calibrated() -> Head:
        if not len(held_out):
            return head
        outputs = head.outputs(data.examples(features, held_out))
        calibration = data.task.calibration(outputs, data.targets[held_out])
        return _with_threshold(head.calibrated(calibration), data, folds, calibration(outputs))

    return Classifier(features.weights, world.on_rank_zero(calibrated), novelty), features


def _with_threshold(head: Head, data: EvalData, folds: Folds, outputs: Tensor) -> Head:
    """Lowers the threshold that the student learnt from its teacher, if the recall needs it."""
    decision = head.decision or {}
    if not decision.get("target_class"):
        return head
    settings = DecisionSettings(**{key: decision[key] for key in ("target_class", "target_recall")})
    if not can_set_threshold(settings, data, folds):
        doubt = "too few labels were held out to check the recall, so it only follows its teacher"
        return replace(head, decision=decision | {"doubt": doubt})
    return decide(head, settings, data, folds, outputs)


def compared(plan: Plan, features: EncoderFeatures, head: Head) -> tuple[Result, Result]:
    """The student's result, and its teacher's on the test rows that there was time for."""
    data, teacher_rows = plan.data, plan.teacher_test_rows
    ours = _result_of(features, head, data, data.test)
    ours = replace(ours, counts=ours.counts | {"n_train": len(plan.rows)})
    theirs = _result_of(plan.teacher_features, plan.teacher.head, data, teacher_rows)
    if plan.training.settings.model_dump()["student"] == "auto":
        text = (
            "the student starts from a small network that was pretrained on your images, in place "
            f"of {DEFAULT_STUDENT}, which could not be downloaded or does not take these images"
        )
        ours = ours.with_details(substitutions=[text])
    assert ours.outputs is not None and theirs.outputs is not None
    agrees = data.task.agree(ours.outputs[np.searchsorted(data.test, teacher_rows)], theirs.outputs)
    return ours.with_details(
        teacher=theirs.as_baseline().figures(),
        agreement=100 * float(agrees.float().mean()),
        speedup=ours.details["images_per_second"] / theirs.details["images_per_second"],
    ), theirs


def _result_of(features: EncoderFeatures, head: Head, data: EvalData, rows: np.ndarray) -> Result:
    """Scores a model, and adds its size and its speed without decoding."""
    weights = features.weights
    scored = replace(data, test=rows).for_encoder(weights.history)
    return score_head(head, features, scored).with_details(
        name=name_with_size(weights.origin, weights),
        megabytes=sum(x.nbytes for x in (*weights.backbone.values(), head.weight)) / 1e6,
        images_per_second=features.images_per_second(),
    )
