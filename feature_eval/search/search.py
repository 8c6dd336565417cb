"""Search: the trials of a fit so far, which tell what the remaining time is best spent on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feature_eval.core.eval_data import EvalData, Folds
from feature_eval.core.novelty import ENOUGH_ROWS
from feature_eval.core.settings import FitSettings
from feature_eval.core.tasks.classification import Classification
from feature_eval.search.encoder import FitEncoder, cost_of, embed_for
from feature_eval.search.ensemble import Ensemble
from feature_eval.search.job import FitJob
from feature_eval.search.trial import Trial
from simclr.io.console import notice
from simclr.io.errors import UserError

# The most of the budget for scoring the classifier, for its baseline, and for its novelty.
TEST_SHARE, START_SHARE, NOVELTY_SHARE = 0.3, 0.12, 0.04
# Of the budget: for a first try at spreading, and for the last if that cut the loss by enough.
_TRYING_SHARE, _SPREADING_SHARE, _ENOUGH_GAIN = 0.05, 0.35, 0.08
_REPEATS, _REPEATED_UP_TO, _ONE_FOLD_FROM = 2, 500, 1000  # cross-validations, and labels
_MOST_SPREAD, _SPREAD_A_SECOND = 20_000, 4  # images. Their heads take time too
_SPREAD_SECONDS = 4  # for its heads
_SAVING_SECONDS, _REPORT_IMAGES = 3.0, 45
_MARGIN = 0.03  # of the budget, so that a stage that runs late costs no test images


class Search:
    """Judges each encoder on the same held-out labels. It holds no test image."""

    def __init__(self, job: FitJob, data: EvalData, folds: Folds) -> None:
        self.job, self.folds, self._tested = job, folds, len(data.test)
        self.data = replace(data, test=data.test[:0])
        self.trials: list[Trial] = []
        self.ensemble: Ensemble | None = None
        self._spreading_pays = False

    @property
    def encoders(self) -> list[FitEncoder]:
        return list(dict.fromkeys(trial.encoder for trial in self.trials))

    @property
    def start(self) -> FitEncoder | None:
        """The first of the given encoders."""
        return self.trials[0].encoder if self.job.inputs.encoders else None

    @property
    def best(self) -> Trial:
        return min(self.trials, key=lambda trial: trial.loss)

    @property
    def labels(self) -> int:
        return len(self.data.train) + len(self.data.valid)

    def judge(self, encoder: FitEncoder) -> list[Trial]:
        """A trial for each readout, with as many labels as there is time to embed."""
        most_labels = encoder.most_labels
        held_out = np.intersect1d(self.folds.held_out, self.data.train)
        others = np.setdiff1d(self.data.train, held_out)
        if most_labels and most_labels < self.labels and len(self.folds.pairs) == 1:
            fewest = 2 * self.data.task.width
            count = max(most_labels - len(self.folds.held_out), most_labels // 2, fewest)
            others = self.data.at_most(self.folds.pairs[0][0], count, self.job.settings.seed)
        train = np.union1d(held_out, others)
        data = replace(self.data, train=train, unlabeled=train[:0])
        return [Trial.of(encoder, each, data, self.folds, self.job) for each in encoder.readouts]

    def add(self, trials: Sequence[Trial]) -> None:
        names = {trial.name for trial in trials}  # of which a later one has more images
        self.trials = [trial for trial in self.trials if trial.name not in names] + [*trials]
        self.ensemble = self.with_also([])
        self.free_networks(but=[*self.ensemble.encoders, self.trials[0].encoder])

    def free_networks(self, but: Sequence[FitEncoder] = ()) -> None:
        for encoder in self.encoders:
            for each in {encoder, *encoder.stand_ins} - {*but}:
                each.features.free_networks()

    def with_also(self, trials: Sequence[Trial]) -> Ensemble:
        return Ensemble.of([*self.trials, *trials], self.data, self.folds)

    # Time

    def seconds_to_save(self) -> float:
        """What the steps after scoring take: the last heads, the files and the report."""
        kept = self.ensemble.weights if self.ensemble else {}
        heads = sum(trial.seconds for trial in kept) / 2
        pictures = _REPORT_IMAGES * cost_of(self.ensemble.encoders if self.ensemble else [])
        return _SAVING_SECONDS + heads + pictures

    def seconds_free(self, added_cost: float = 0) -> float:
        """The time that finishing leaves, if the classifier cost that much more an image."""
        kept, budget = self.ensemble.encoders if self.ensemble else [], self.job.budget
        cost, start = cost_of(kept) + added_cost, self.start
        finishing = min(self._tested * cost, TEST_SHARE * budget) + self.seconds_to_save()
        finishing += _MARGIN * budget
        if start and start not in kept:
            finishing += min(self._tested * start.cost, START_SHARE * budget)
        rows = self._spread_rows()[: max(0, ENOUGH_ROWS - self.labels)]  # for its novelty
        novelty = len(rows) * added_cost + sum(
            x.cost * x.features.count_missing(rows) for x in kept
        )
        return self.job.seconds_left - finishing - min(novelty, NOVELTY_SHARE * budget)

    def seconds_to_spread(self) -> float:
        """What the candidates are to leave for it."""
        costs = sum(trial.encoder.cost for trial in self._to_spread()) * self._spreading_pays
        return min(_SPREADING_SHARE * self.job.budget, len(self._spread_rows()) * costs)

    # Spreading

    def try_spreading(self) -> None:
        """Finds out, with the cheapest encoder, whether it pays."""
        if self.trials and self._can_spread() and not self.job.reuses_only:
            cheapest = min(self.encoders, key=lambda each: each.cost).key
            key = self.job.journal.get_or_record("spreading tried for", lambda: cheapest)
            plain = min((x for x in self.trials if x.encoder.key == key), key=lambda x: x.loss)
            seconds = min(_TRYING_SHARE * self.job.budget, self.seconds_free())
            spread = self._spread(plain, seconds, "first spread")
            self._spreading_pays = bool(spread and spread.loss < (1 - _ENOUGH_GAIN) * plain.loss)

    def spread(self, stage: str) -> None:
        """Passes the labels on to unlabelled images for the kept encoders, while time lasts."""
        trials = self._to_spread()
        for done, trial in enumerate(trials):
            is_last = trial is trials[-1]
            self._spread(trial, 0.9 * self.seconds_free() / (len(trials) - done), stage, is_last)

    def _spread(
        self, trial: Trial, seconds: float, stage: str, is_last: bool = False
    ) -> Trial | None:
        encoder, rows, had = trial.encoder, self._spread_rows(), len(trial.data.unlabeled)
        seconds -= _SPREAD_SECONDS

        def embed() -> int:
            if had + seconds / encoder.cost <= max(self._fewest_spread(), 1.3 * had):
                return had
            count = embed_for(seconds, [encoder], rows, had)
            # Its true cost is now known, and with that, what scoring will leave.
            spare = self.seconds_free() - _SPREAD_SECONDS
            return embed_for(spare, [encoder], rows, count) if is_last else count

        count = min(len(rows), self.job.count(f"{stage} for {encoder.key}", embed))
        if count <= had:
            return None
        notice(f"spreading the labels over {count:,} images, for {encoder.name}")
        data = replace(trial.data, unlabeled=np.sort(rows[:count]))
        self.add([spread := Trial.of(encoder, trial.readout, data, self.folds, self.job)])
        return spread

    def _can_spread(self) -> bool:
        """Fewer unlabelled images than labels would add little."""
        is_enough = len(self._spread_rows()) >= len(self.data.train)
        return is_enough and isinstance(self.data.task, Classification)

    def _fewest_spread(self) -> int:
        return min(max(len(self.data.train), ENOUGH_ROWS), len(self._spread_rows()))

    def _spread_rows(self) -> np.ndarray:
        most = min(_MOST_SPREAD, max(ENOUGH_ROWS, int(_SPREAD_A_SECOND * self.job.budget)))
        return self.job.inputs.images.shuffled(self.data.unlabeled)[:most]

    def _to_spread(self) -> list[Trial]:
        """The best trial of each kept encoder that no label has trained, the cheapest first."""
        if not (self.ensemble and self._can_spread()):
            return []
        best = {trial.encoder: trial for trial in reversed(self.ensemble.weights)}
        trials = [trial for encoder, trial in best.items() if not encoder.stand_ins]
        return sorted(trials, key=lambda trial: trial.encoder.cost)


def folds_for(data: EvalData, settings: FitSettings, most_held_out: int | None = None) -> Folds:
    """The folds that every trial meets. With many labels, or a limit, there is one."""
    count, seed = len(data.train), settings.seed
    needs_every_label = settings.target_class and not _is_plenty(data)  # for its threshold
    is_one_fold = most_held_out is not None or (count >= _ONE_FOLD_FROM and not needs_every_label)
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
    pairs = [(rows, data.at_most(held_out, most_held_out, seed)) for rows, held_out in folds.pairs]
    return folds._replace(pairs=pairs)


def _is_plenty(data: EvalData) -> bool:
    counts = np.bincount(data.task.strata(data.targets[data.train]))
    return bool(counts[counts > 0].min() >= _ONE_FOLD_FROM / 3)
