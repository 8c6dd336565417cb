"""Search: the trials of a fit so far, starting with the given encoders, and the time for more."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feature_eval.core.decision import check_target, decide
from feature_eval.core.eval_data import EvalData, Folds
from feature_eval.core.head import Head
from feature_eval.core.novelty import ENOUGH_NOVELTY_ROWS
from feature_eval.core.settings import FitSettings
from feature_eval.core.tasks.kinds import Classification
from feature_eval.search.job import FitJob, encoder_key
from feature_eval.search.trial import Ensemble, FitEncoder, Trial, cost_of, embed_for
from simclr.io.clock import now
from simclr.io.console import notice
from simclr.io.errors import UserError
from simclr.models import is_resizable

# The largest fractions of the budget for testing the classifier, for testing its baseline, and for
# fitting its novelty detector.
_TEST_FRACTION, BASELINE_FRACTION, NOVELTY_FRACTION = 0.3, 0.12, 0.04
# A test of label propagation gets the first fraction. If it lowers the loss by `_ENOUGH_GAIN`, the
# second is reserved for propagation at the end.
_PROPAGATION_TEST_FRACTION, _PROPAGATION_FRACTION, _ENOUGH_GAIN = 0.05, 0.35, 0.08
_MAX_UNLABELED, _UNLABELED_PER_SECOND = 20_000, 4  # images in all, and per second of the budget
_PROPAGATION_SECONDS = 4  # to fit the heads after propagation
_REPEATS, _REPEATED_UP_TO = 2, 500  # cross-validation is repeated with up to this many labels
_ONE_FOLD_FROM = 1000  # labels
_SAVING_SECONDS, _REPORT_IMAGES = 3.0, 45
SMALL_SCALE, MAX_UPSCALING = 0.5, 2  # relative to an encoder's own size, and to a typical image
_MARGIN = 0.03  # of the budget is kept free, so that a late stage does not cost test images
# The largest fractions of the budget for embedding the labelled images, at full and at half size.
_LABELLED_FRACTION, _RESIZED_FRACTION = 0.55, 0.4
_MIN_LABELLED = 200


class Search:
    """Evaluates every encoder on the same held-out labels. It has no access to the test split."""

    def __init__(self, job: FitJob, data: EvalData, folds: Folds) -> None:
        self.job, self.folds, self._tested = job, folds, len(data.test)
        self.data = replace(data, test=data.test[:0])
        self.trials: list[Trial] = []
        self.ensemble: Ensemble | None = None
        self._propagation_helps = False

    @property
    def encoders(self) -> list[FitEncoder]:
        return list(dict.fromkeys(trial.encoder for trial in self.trials))

    @property
    def kept(self) -> list[FitEncoder]:
        """The encoders of the current ensemble."""
        return self.ensemble.encoders if self.ensemble else []

    @property
    def start(self) -> FitEncoder | None:
        """The baseline, which is the first of the given encoders."""
        return self.trials[0].encoder if self.job.inputs.encoders else None

    @property
    def best(self) -> Trial:
        return min(self.trials, key=lambda trial: trial.loss)

    @property
    def labels(self) -> int:
        return len(self.data.train) + len(self.data.valid)

    def evaluate(self, encoder: FitEncoder) -> list[Trial]:
        """Makes a trial for each readout, with as many labels as there is time to embed."""
        max_labels = encoder.max_labels
        held_out = np.intersect1d(self.folds.held_out, self.data.train)
        others = np.setdiff1d(self.data.train, held_out)
        if max_labels and max_labels < self.labels and len(self.folds.pairs) == 1:
            minimum = 2 * self.data.task.width
            count = max(max_labels - len(self.folds.held_out), max_labels // 2, minimum)
            others = self.data.at_most(self.folds.pairs[0][0], count, self.job.settings.seed)
        train = np.union1d(held_out, others)
        data = replace(self.data, train=train, unlabeled=train[:0])
        return [Trial.of(encoder, each, data, self.folds) for each in encoder.readouts]

    def add(self, trials: Sequence[Trial]) -> None:
        keys = {trial.key for trial in trials}  # these replace earlier trials with fewer images
        self.trials = [trial for trial in self.trials if trial.key not in keys] + [*trials]
        self.ensemble = self.ensemble_with([])
        self.free_networks(but=[*self.kept, self.trials[0].encoder])

    def free_networks(self, but: Sequence[FitEncoder] = ()) -> None:
        for encoder in self.encoders:
            for each in {encoder, *encoder.fold_models} - {*but}:
                each.features.free_networks()

    def ensemble_with(self, trials: Sequence[Trial]) -> Ensemble:
        return Ensemble.of([*self.trials, *trials], self.data, self.folds)

    def final_head(self, more: np.ndarray) -> Head:
        """The ensemble's head with its threshold, refitted with `more` labelled rows."""
        assert self.ensemble
        head = self.ensemble.head_with(more)
        return decide(head, self.job.settings, self.data, self.folds, self.ensemble.outputs)

    # Time

    def seconds_to_save(self) -> float:
        """The time needed after scoring, for the final heads, the files and the report."""
        heads = sum(trial.seconds for trial in self.ensemble.weights) / 2 if self.ensemble else 0
        return _SAVING_SECONDS + heads + _REPORT_IMAGES * cost_of(self.kept)

    def seconds_free(self, added_cost: float = 0) -> float:
        """The time left before the last stage, if each image needed `added_cost` more seconds."""
        kept, budget = self.kept, self.job.budget
        cost, start = cost_of(kept) + added_cost, self.start
        finishing = min(self._tested * cost, _TEST_FRACTION * budget) + self.seconds_to_save()
        finishing += _MARGIN * budget
        if start and start not in kept:
            finishing += min(self._tested * start.cost, BASELINE_FRACTION * budget)
        rows = self._unlabeled_rows()[: max(0, ENOUGH_NOVELTY_ROWS - self.labels)]  # for novelty
        novelty = sum(x.cost * x.features.count_missing(rows) for x in kept)
        novelty += len(rows) * added_cost
        return self.job.seconds_left - finishing - min(novelty, NOVELTY_FRACTION * budget)

    def seconds_to_propagate(self) -> float:
        """The time that the candidates must leave for label propagation."""
        if not self._propagation_helps:
            return 0.0
        costs = sum(trial.encoder.cost for trial in self._trials_to_propagate())
        return min(_PROPAGATION_FRACTION * self.job.budget, len(self._unlabeled_rows()) * costs)

    # Label propagation

    def try_propagation(self) -> None:
        """Finds out with the fastest encoder whether label propagation helps."""
        if self.trials and self._can_propagate() and not self.job.reuses_only:
            cheapest = min(self.encoders, key=lambda each: each.cost).key
            key = self.job.journal.get_or_record("spreading tried for", lambda: cheapest)
            plain = min((x for x in self.trials if x.encoder.key == key), key=lambda x: x.loss)
            seconds = min(_PROPAGATION_TEST_FRACTION * self.job.budget, self.seconds_free())
            trial = self._propagate(plain, seconds, "first spread")
            self._propagation_helps = bool(trial and trial.loss < (1 - _ENOUGH_GAIN) * plain.loss)

    def propagate(self, stage: str) -> None:
        """Propagates labels for the ensemble's encoders, over as many images as time allows."""
        trials = self._trials_to_propagate()
        for done, trial in enumerate(trials):
            is_last = trial is trials[-1]
            self._propagate(trial, 0.9 * self.seconds_free() / (len(trials) - done), stage, is_last)

    def _propagate(
        self, trial: Trial, seconds: float, stage: str, is_last: bool = False
    ) -> Trial | None:
        encoder, rows, had = trial.encoder, self._unlabeled_rows(), len(trial.data.unlabeled)
        seconds -= _PROPAGATION_SECONDS
        fewest = min(max(len(self.data.train), ENOUGH_NOVELTY_ROWS), len(rows))

        def embed() -> int:
            if had + seconds / encoder.cost <= max(fewest, 1.3 * had):
                return had
            count = embed_for(seconds, [encoder], rows, had)
            # The encoder's speed has now been measured, so the free time is known better.
            spare = self.seconds_free() - _PROPAGATION_SECONDS
            return embed_for(spare, [encoder], rows, count) if is_last else count

        count = min(len(rows), self.job.count(f"{stage} for {encoder.key}", embed))
        if count <= had:
            return None
        notice(f"label propagation over {count:,} unlabelled images, with {encoder.name}")
        data = replace(trial.data, unlabeled=np.sort(rows[:count]))
        self.add([propagated := Trial.of(encoder, trial.readout, data, self.folds)])
        return propagated

    def _can_propagate(self) -> bool:
        """Fewer unlabelled images than labels would add little."""
        is_enough = len(self._unlabeled_rows()) >= len(self.data.train)
        return is_enough and isinstance(self.data.task, Classification)

    def _unlabeled_rows(self) -> np.ndarray:
        most = max(ENOUGH_NOVELTY_ROWS, int(_UNLABELED_PER_SECOND * self.job.budget))
        return self.job.inputs.images.shuffled(self.data.unlabeled)[: min(most, _MAX_UNLABELED)]

    def _trials_to_propagate(self) -> list[Trial]:
        """The best trial of each ensemble member that has no fold models, the fastest first."""
        if not (self.ensemble and self._can_propagate()):
            return []
        best = {trial.encoder: trial for trial in reversed(self.ensemble.weights)}
        trials = [trial for encoder, trial in best.items() if not encoder.fold_models]
        return sorted(trials, key=lambda trial: trial.encoder.cost)


def folds_for(data: EvalData, settings: FitSettings, max_held_out: int | None = None) -> Folds:
    """The folds that all trials share. With many labels, or with a limit, there is only one."""
    count, seed = len(data.train), settings.seed
    needs_every_label = False
    if settings.target_class:  # if a class is rare, the threshold needs all of its labels
        sizes = np.unique(data.task.strata(data.targets[data.train]), return_counts=True)[1]
        needs_every_label = sizes.min() < _ONE_FOLD_FROM / 3
    is_one_fold = max_held_out is not None or (count >= _ONE_FOLD_FROM and not needs_every_label)
    repeats = _REPEATS if count <= _REPEATED_UP_TO and not is_one_fold else 1
    folds = (
        data.folds(seed) if len(data.valid) else data.cross_validation(seed, repeats, is_one_fold)
    )
    if not folds.pairs:
        raise UserError(
            "fit must hold some labels out to compare models, and outside the test split no "
            "class has two, or all lie in one group. Label more images, or use "
            "feature_eval.linear with one encoder."
        )
    pairs = [(rows, data.at_most(held_out, max_held_out, seed)) for rows, held_out in folds.pairs]
    return folds._replace(pairs=pairs)


def begin_search(job: FitJob, data: EvalData) -> Search:
    """Starts a search with the given encoders and with those of an earlier round."""
    given = [
        FitEncoder(encoder_key(x.name), x.weights, job, name=x.name) for x in job.inputs.encoders
    ]
    keys = [each.key for each in given]
    for weights, fold_models in job.earlier.members() if job.earlier else ():
        if weights.origin not in keys and not job.names(weights.origin):  # that one is made anew
            models = [FitEncoder(each.origin, each, job) for each in fold_models]
            given.append(FitEncoder(weights.origin, weights, job, models))
    if given:  # a label cannot be held out if an encoder and all its fold models saw it
        is_seen = [each.exposure(data).all(axis=0) for each in given]
        data = replace(data, encoder_saw_label=np.any(is_seen, axis=0))
    data, max_labels = _affordable(job, data, given)
    folds = folds_for(data, job.settings, max_labels and max_labels // 2)
    check_target(job.settings, data, folds)
    search = Search(job, data, folds)
    for encoder in given:
        began, encoder.max_labels = now(), max_labels
        search.add(search.evaluate(encoder))
        job.journal.finish_stage(encoder.key, 0, now() - began)
    return search


def _affordable(
    job: FitJob, data: EvalData, given: list[FitEncoder]
) -> tuple[EvalData, int | None]:
    """Samples the labels that there is time for. Also returns any limit for the given encoders.

    If the first encoder can be resized, it gets few labels, so that its faster copy can get more.
    """
    cost = job.journal.get_or_record("seconds an image", lambda: cost_of(given))

    def images_in(fraction: float) -> int:
        minimum = max(_MIN_LABELLED, 2 * data.task.width)
        return max(minimum, int(fraction * job.budget / max(cost, 1e-9)))

    count, max_labels, seed = images_in(_LABELLED_FRACTION), None, job.settings.seed
    if job.earlier or len(data.train) + len(data.valid) <= count:
        return data, None
    if job.settings.candidates == "auto" and is_resizable(given[0].weights):
        count = images_in(_RESIZED_FRACTION / SMALL_SCALE**2)
        max_labels = images_in(BASELINE_FRACTION)
    valid = data.at_most(data.valid, (max_labels or count // 2) // 2, seed)
    train = data.at_most(data.train, count - len(valid), seed)
    job.warn_if_sampled(len(train), len(data.train), "training")
    return replace(data, train=train, valid=valid), max_labels
