"""Search: the trials of a fit so far, starting with the given encoders, and their ensembles."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from feature_eval.core.decision import check_target, decide
from feature_eval.core.eval_data import EvalData, Folds
from feature_eval.core.head import Head
from feature_eval.core.novelty import ENOUGH_NOVELTY_ROWS
from feature_eval.core.settings import CANDIDATE_NAMES, FitSettings
from feature_eval.core.tasks.kinds import Classification
from feature_eval.search.budget import Budget
from feature_eval.search.ensemble import Ensemble, ensembles_of, smallest_of_the_best
from feature_eval.search.job import FitJob, encoder_key
from feature_eval.search.trial import FitEncoder, Trial, cost_of
from simclr.features import prefetch_for
from simclr.io.clock import now
from simclr.io.console import notice, stage
from simclr.io.errors import UserError
from simclr.models import is_resizable

_MAX_PROPAGATED = {"cpu": 2_400, "mps": 5_000, "cuda": 20_000}  # unlabelled images
_MIN_GROWTH = 1.3  # labels are propagated again only over this many times the images
_REPEATS, _REPEATED_UP_TO = 2, 500  # cross-validation is repeated with up to this many labels
_ONE_FOLD_FROM, _MIN_LABELLED, _TIMED_LABELS = 1000, 200, 32  # labels
SMALL_SCALE, MAX_UPSCALING = 0.5, 2  # relative to an encoder's own size, and to a typical image


class Search:
    """Evaluates every encoder on the same held-out labels. It has no access to the test split."""

    chosen: Ensemble  # the one to save, once there is a trial

    def __init__(self, job: FitJob, data: EvalData, folds: Folds, budget: Budget) -> None:
        self.job, self.folds, self.budget = job, folds, budget
        self.data = replace(data, test=data.test[:0])
        self.unlabeled = job.inputs.images.shuffled(data.unlabeled)
        self._graph = self.unlabeled[: _MAX_PROPAGATED[job.world.device.type]]
        self.trials: list[Trial] = []
        self.ensembles: list[Ensemble] = []  # the lowest loss first

    @property
    def encoders(self) -> list[FitEncoder]:
        return list(dict.fromkeys(trial.encoder for trial in self.trials))

    @property
    def start(self) -> FitEncoder:
        """The first of the given encoders, if there are any."""
        return self.trials[0].encoder

    @property
    def baseline(self) -> Trial | None:
        """The best single frozen encoder, as a user would probe it."""
        frozen = (x for x in self.trials if x.encoder.key not in CANDIDATE_NAMES)
        plain = (x for x in frozen if not (x.readout or x.is_propagated))
        return min(plain, key=lambda trial: trial.loss, default=None)

    @property
    def labels(self) -> int:
        return len(self.data.train) + len(self.data.valid)

    @property
    def wants_semi(self) -> bool:
        """A threshold for a target recall needs labels that the network itself has not seen."""
        is_auto = self.job.settings.candidates == "auto" and not self.job.settings.target_class
        return self.job.names("semi") or (is_auto and self.has_classes_to_guess)

    @property
    def has_classes_to_guess(self) -> bool:
        """Whether pseudo-labels may help. Fewer unlabelled images than labels would add little."""
        is_enough = len(self.unlabeled) >= len(self.data.train)
        return is_enough and isinstance(self.data.task, Classification)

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
        """Adds trials, and chooses the ensemble again."""
        keys = {trial.key for trial in trials}  # these replace earlier trials with fewer images
        self.trials = [trial for trial in self.trials if trial.key not in keys] + [*trials]
        self.ensembles = self.ensembles_with([])
        self.chosen, baseline = smallest_of_the_best(self.ensembles), self.baseline
        self.budget.expect(self.chosen.encoders, baseline.encoder if baseline else None)
        self.free_networks(but=[*self.chosen.encoders, self.start])

    def alone(self, key: str) -> Ensemble | None:
        """The ensemble of just this encoder's heads."""
        return next((x for x in self.ensembles if [y.key for y in x.encoders] == [key]), None)

    def ensembles_with(self, more: Sequence[Trial]) -> list[Ensemble]:
        """The ensembles of all trials. An encoder gives way to one that was trained from it."""
        replaced = [model for each in self.encoders for model in each.fold_models]
        trials = [trial for trial in (*self.trials, *more) if trial.encoder not in replaced]
        return ensembles_of(trials, self.data, self.folds)

    def free_networks(self, but: Sequence[FitEncoder] = ()) -> None:
        for encoder in self.encoders:
            for each in {encoder, *encoder.fold_models} - {*but}:
                each.features.free_networks()

    def final_head(self, more: np.ndarray) -> Head:
        """The chosen ensemble's head with its threshold, refitted with `more` labelled rows."""
        head = self.chosen.head_with(more)
        return decide(head, self.job.settings, self.data, self.folds, self.chosen.outputs)

    def propagate_in(self, name: str, encoders: Sequence[FitEncoder]) -> None:
        """Propagates labels with each encoder, over the images that the stage `name` can embed."""
        encoders, seconds = [x for x in encoders if not x.fold_models], self.budget.allot(name)
        if encoders and self.has_classes_to_guess:
            had = min(len(self._widest_trial(each).data.unlabeled) for each in encoders)
            embed = partial(prefetch_for, seconds, [x.features for x in encoders], self._graph, had)
            self.propagate(encoders, self.job.journal.get_or_record(f"images for {name}", embed))

    def propagate(self, encoders: Sequence[FitEncoder], count: int) -> None:
        """Adds trials with label propagation over up to `count` unlabelled images."""
        rows = self._graph[:count]
        fewest = min(max(len(self.data.train), ENOUGH_NOVELTY_ROWS), len(self._graph))
        for encoder in encoders if self.has_classes_to_guess else ():
            trial = self._widest_trial(encoder)
            if len(rows) >= max(fewest, _MIN_GROWTH * len(trial.data.unlabeled)):
                notice(f"label propagation over {len(rows):,} images, with {encoder.name}")
                data = replace(trial.data, unlabeled=np.sort(rows))
                self.add([Trial.of(encoder, trial.readout, data, self.folds)])
                self.job.journal.record(f"propagated {encoder.key}", len(rows))

    def _widest_trial(self, encoder: FitEncoder) -> Trial:
        """An encoder's trial with label propagation if it has one, and otherwise its best."""
        its = (trial for trial in self.trials if trial.encoder is encoder)
        return min(its, key=lambda trial: (not trial.is_propagated, trial.loss))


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
    budget, began = Budget(job, len(data.test)), now()
    data, max_labels = _affordable(job, data, given, budget)
    folds = folds_for(data, job.settings, max_labels and max_labels // 2)
    check_target(job.settings, data, folds)
    search = Search(job, data, folds, budget)
    for encoder in given:
        encoder.max_labels = max_labels
        with stage(encoder.name):
            search.add(search.evaluate(encoder))
            if job.earlier and not encoder.fold_models:
                count = job.earlier.journal.get(f"propagated {encoder.key}")
                search.propagate([encoder], count or 0)
        job.journal.finish_stage(encoder.key, 0, now() - began)
        began = now()
    return search


def _affordable(
    job: FitJob, data: EvalData, given: list[FitEncoder], budget: Budget
) -> tuple[EvalData, int | None]:
    """Samples the labels that there is time for. Also returns any limit for the given encoders.

    If the first encoder can be resized, it gets few labels, so that its faster copy can get more.
    """
    seed, max_labels = job.settings.seed, None
    for encoder in given:  # this measures its speed
        encoder.features.prefetch(data.at_most(data.train, _TIMED_LABELS, seed))

    def images_in(purpose: str, cost: float) -> int:
        count = int(budget.at_most(purpose) / max(cost, 1e-9))
        count = job.journal.get_or_record(f"time for {purpose}", lambda: count)
        return max(_MIN_LABELLED, 2 * data.task.width, count)

    count = images_in("labels", cost_of(given))
    if job.earlier or len(data.train) + len(data.valid) <= count:
        return data, None
    if job.settings.candidates == "auto" and is_resizable(given[0].weights):
        count = images_in("resized labels", given[0].cost_at(SMALL_SCALE * given[0].side))
        max_labels = images_in("baseline's labels", cost_of(given))
    valid = data.at_most(data.valid, (max_labels or count // 2) // 2, seed)
    train = data.at_most(data.train, count - len(valid), seed)
    if len(train) < len(data.train):
        job.warn(
            f"the time allows {len(train):,} of the {len(data.train):,} labelled training images. "
            "Raise max_minutes to use more."
        )
    return replace(data, train=train, valid=valid), max_labels
