"""EvalData: a source's labels, splits, budgets and folds, with copies and leaks dealt with."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from feature_eval.core.examples import Examples
from feature_eval.core.features import FeatureStore
from feature_eval.core.head import Head
from feature_eval.core.inputs import Inputs, collecting_warnings
from feature_eval.core.leakage import Identities, Leaks, announce, find_leaks, is_repeat
from feature_eval.core.settings import LabelSettings
from feature_eval.core.tasks.task import Task
from simclr.data.duplicates import first_with_same
from simclr.data.history import History, is_among
from simclr.data.image_set import ImageSet
from simclr.data.splits import linked
from simclr.ingest.dispatch import source_name
from simclr.io.console import notice, some, warn
from simclr.io.errors import UserError

_FOLDS = 5
_ONE_FOLD_FROM = 5000  # training labels; with fewer, every fold takes a turn
_HOW_TO_LABEL = (
    "Give --data a folder with a subfolder for each class, or a CSV with the columns path and "
    "label (or target, for task=regression). A few labelled images a class are enough."
)


class Folds(NamedTuple):
    """How training labels are held out, to pick settings and to calibrate."""

    pairs: list[tuple[np.ndarray, np.ndarray]]  # rows to fit on, and rows to judge on
    description: str

    @property
    def held_out(self) -> np.ndarray:
        return np.concatenate([rows for _, rows in self.pairs])


@dataclass(frozen=True, eq=False)
class EvalData:
    """Targets, and splits without leaks. `train`, `valid` and `test` are sorted, labelled rows.

    Arrays have a value for each row of the source, and are None where it does not say.
    """

    task: Task
    targets: np.ndarray
    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray
    unlabeled: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # to train on
    groups: np.ndarray | None = None  # numbers, which no split or fold may divide
    bag_names: list[str] | None = None  # the slide, say, that `level=group` pools each row into
    identities: Identities | None = None
    leaks: Leaks | None = None
    encoder_saw_label: np.ndarray | None = None  # so the row cannot judge it
    is_pretrained: np.ndarray | None = None  # the encoder saw it without its label
    has_pixels: bool = True  # without them, only exact copies can be found
    warnings: tuple[str, ...] = ()

    unit: ClassVar[str] = "images"  # what a row is

    # Opening

    @classmethod
    def open(cls, inputs: Inputs, kind: type[Task], needs_test: bool = True) -> "EvalData":
        """The labels to fit on and to score."""
        return cls._as_listed(inputs, kind).without_leaks(needs_test)

    @classmethod
    def open_to_score(cls, inputs: Inputs, kind: type[Task]) -> "EvalData":
        """For a saved model: the test split, or without a usable one, every image new to it."""
        data, made = cls._as_listed(inputs, kind), inputs.images.splits.made_test
        assert data.identities
        test, nothing = data.test, data.test[:0]
        if not len(test) or (len(made) and data.identities.model_saw_label[made].all()):
            test = np.union1d(test, np.union1d(data.train, data.valid))
        return replace(data, train=nothing, valid=nothing, test=test).without_leaks(
            has_train_split=False
        )

    @classmethod
    def _as_listed(cls, inputs: Inputs, kind: type[Task]) -> "EvalData":
        images, manifest, splits = inputs.images, inputs.images.manifest, inputs.images.splits
        task, targets = kind.from_images(images)
        has_label = task.is_labelled(targets)
        train, valid, test = (x[has_label[x]] for x in (splits.train, splits.valid, splits.test))
        if not len(train) + len(valid) + len(test):
            raise UserError(_why_unlabelled(images, source_name(inputs.source.settings)))
        for encoder in inputs.encoders:
            inputs.source.note_other_split(images, encoder)
        identities = Identities.of(images.families, images.contents(), images.sketches)
        data = cls(
            task,
            targets,
            train,
            valid,
            test,
            unlabeled=np.union1d(np.setdiff1d(splits.train, train), splits.unlabeled),
            groups=group_numbers(manifest.groups),
            bag_names=manifest.bags,
            identities=identities.seen_by(inputs.history),
            warnings=tuple(inputs.warnings),
        )
        return data.for_encoder(inputs.encoders[0].weights.history) if inputs.encoders else data

    def without_leaks(self, needs_test: bool = True, has_train_split: bool = True) -> Self:
        """Checks the splits, and leaves out of them what would flatter a score."""
        data = self
        with collecting_warnings() as warnings:
            if has_train_split:
                self.check_counts(needs_test)
            if self.identities:
                leaks = find_leaks(self.identities, self.train, self.valid, self.test)
                families = self.identities.families
                held_out = families[np.union1d(self.valid, self.test)]
                data = replace(
                    self,
                    valid=np.setdiff1d(self.valid, leaks.valid),
                    test=np.setdiff1d(self.test, leaks.test),
                    unlabeled=self.unlabeled[~np.isin(families[self.unlabeled], held_out)],
                    leaks=leaks,
                )
                announce(leaks, len(data.test))
            for name, rows in {"validation": data.valid, "test": data.test}.items():
                if has_train_split and len(rows):
                    data._check_classes(rows, name)
        return data.with_warnings(warnings)

    def check_counts(self, needs_test: bool = True) -> None:
        labels = len(np.unique(self.targets[self.train], axis=0))
        if labels == 1 and (found := self.task.classes_in(self.targets[self.train])):
            raise UserError(
                f"all {len(self.train):,} labelled training {self.unit} are of one class, "
                f"{some(found)}, and at least 2 are needed. To find images unlike them to label, "
                "run: python -m feature_eval.pick --ckpt ENCODER --data THESE_LABELS --out "
                "more.csv dataset.unlabeled=ALL_IMAGES. Then give fit both lists as --data."
            )
        if labels < 2:
            raise UserError(
                f"the training split has {len(self.train):,} labelled {self.unit} with "
                f"{labels} different labels, and at least 2 are needed. {_HOW_TO_LABEL}"
            )
        is_one_group = self.groups is not None and len(set(self.groups[self.train])) == 1
        if needs_test and not len(self.test) and is_one_group:
            raise UserError(
                f"all labelled {self.unit} are in one group, which no test split may divide. Add "
                "other groups, or set dataset.groups=none if they are independent."
            )
        if needs_test and not len(self.test):
            raise UserError(
                f"no labelled {self.unit} are left to test on. Add a test split, or more labelled "
                f"{self.unit}, or set dataset.test_size above 0."
            )

    def _check_classes(self, rows: np.ndarray, split: str) -> None:
        learnt, scored = (
            dict.fromkeys(self.task.classes_in(self.targets[each])) for each in (self.train, rows)
        )
        unlearnt = [name for name in scored if name not in learnt]
        unscored = [name for name in learnt if name not in scored]
        if self.task.classes and len(unlearnt) == len(scored):
            raise UserError(
                f"the training and {split} splits share no class: one has {some(unscored)}, and "
                f"the other {some(unlearnt) or 'none'}. Give each class the same name in both."
            )
        if unlearnt:
            warn(
                f"these {split} classes have no training images, so they count as errors: "
                f"{some(unlearnt, 10)}"
            )
        if unscored:
            warn(f"these classes have no {split} images, so they go unjudged: {some(unscored, 10)}")

    def for_encoder(self, history: History) -> Self:
        """Notes what the encoder that is to be judged has seen."""
        assert self.identities
        digests, seen = self.identities.digests, history.pretrained_on
        return replace(
            self,
            encoder_saw_label=self.exposure(history) > 0,
            is_pretrained=is_among(digests, seen) if len(seen) else None,
        )

    def exposure(self, history: History) -> np.ndarray:
        """For each row, 2 if a model with this history had its label, 1 if a copy's, or else 0."""
        assert self.identities
        seen = self.identities.unseen().seen_by(history)
        return seen.is_fitted.astype(int) + seen.model_saw_label

    def for_head(self, head: Head) -> Self:
        """The data with its classes numbered as a saved head's are."""
        task, used = head.task, np.concatenate([self.train, self.valid, self.test])
        if unknown := sorted({*self.task.classes_in(self.targets[used])} - {*task.classes}):
            raise UserError(
                f"{head.name} does not know the classes {some(unknown)}; it has "
                f"{some(task.classes)}. Rename them to match, or leave them out."
            )
        return replace(self, task=task, targets=task.convert_targets(self.targets, self.task))

    def starting_from(self, head: History) -> Self:
        """Also keeps the labels of an initial head from judging, where a fit stays near it."""
        assert self.encoder_saw_label is not None
        return replace(self, encoder_saw_label=self.encoder_saw_label | (self.exposure(head) > 0))

    def without_fitted(self, history: History) -> Self:
        """Also leaves out of the held-out splits what another encoder was trained on."""
        assert self.identities
        return replace(self, identities=self.identities.seen_by(history)).without_leaks(
            has_train_split=False
        )

    def noting_known_labels(self) -> Self:
        """Warns, ahead of a label budget, that the model has had more labels than are drawn."""
        with collecting_warnings() as warnings:
            if known := len(self.train) - len(self.unseen(self.train, self.train[:0])):
                warn(
                    f"the model has been trained on {known:,} of these training labels, so a "
                    "score with fewer labels does not show what so few would give"
                )
        return self.with_warnings(warnings)

    def with_warnings(self, warnings: list[str]) -> Self:
        return replace(self, warnings=tuple(dict.fromkeys((*self.warnings, *warnings))))

    # Rows

    def image_rows(self, rows: np.ndarray) -> np.ndarray:
        """The rows of a FeatureStore that these rows need."""
        return rows

    def as_images(self) -> "EvalData":
        """This data with a row for each image."""
        return self

    def examples(self, features: FeatureStore, rows: np.ndarray) -> Examples:
        return Examples(*features.locate(rows), self.targets[rows], features.widths)

    def history_of(self, rows: np.ndarray) -> History:
        """What a model that is fitted on these rows must remember."""
        if not self.identities:
            return History()
        digests, sketches = self.identities.digests[rows], self.identities.sketches[rows]
        return History(np.unique(digests), fitted_sketches=sketches[sketches[:, 1] > 0])

    def test_counts(self) -> dict[str, Any]:
        """As results.json has them, with None for what is not known."""
        leaks, seen = self.leaks, self.is_pretrained
        return {
            "n_test": len(self.test),
            "n_test_copies": len(leaks.copies) if leaks else None,
            "n_test_near_copies": len(leaks.near_copies) if leaks and self.has_pixels else None,
            "n_test_repeats": len(leaks.repeats) if leaks else None,
            "n_test_pretrained": None if seen is None else int(seen[self.test].sum()),
        }

    # Label budgets

    def draws(self, settings: LabelSettings, repeats: int = 1) -> list[Self]:
        """The data within the label budget, once for each draw.

        A validation split would break the budget, so a draw has none.
        """
        if not settings.has_budget:
            return [self]
        wanted, sizes = settings.labels_per_class, map(len, self._shuffled_strata(self.train, 0))
        if wanted and (short := sum(size < wanted for size in sizes)):
            notice(f"{short} classes have fewer than {wanted} training {self.unit}; all are used")
        drawn = (self._draw(settings, repeat) for repeat in range(repeats))
        return [replace(self.with_labels_of(rows), valid=self.valid[:0]) for rows in drawn]

    def _draw(self, settings: LabelSettings, repeat: int) -> np.ndarray:
        """With one seed, a larger budget holds a smaller one."""
        strata = self._shuffled_strata(self.train, settings.seed, repeat)
        wanted, fewest = settings.labels_per_class, 1 if len(strata) > 1 else 2
        counts = (wanted or max(fewest, round(settings.label_fraction * len(x))) for x in strata)
        return np.sort(np.concatenate([x[:n] for x, n in zip(strata, counts, strict=True)]))

    def with_labels_of(self, train: np.ndarray) -> Self:
        """Keeps the labels of these training rows. The others count as unlabelled."""
        unlabeled = np.union1d(self.unlabeled, np.setdiff1d(self.train, train))
        return replace(self, train=train, unlabeled=unlabeled)

    def with_validation(self, train: np.ndarray, valid: np.ndarray) -> Self:
        """Divides labels from outside the test split anew."""
        if self.identities:
            valid = np.setdiff1d(valid, find_leaks(self.identities, train, valid, valid[:0]).valid)
        return replace(self, train=train, valid=valid)

    def at_most(self, rows: np.ndarray, count: int | None, seed: int = 0) -> np.ndarray:
        """A stratified sample, with one of each class before two of any."""
        if count is None or len(rows) <= count:
            return rows
        strata = self._shuffled_strata(rows, seed)
        shares = np.concatenate([np.arange(len(part)) / len(part) for part in strata])
        return np.sort(np.concatenate(strata)[np.argsort(shares, kind="stable")[:count]])

    def _shuffled_strata(self, rows: np.ndarray, seed: int, repeat: int = 0) -> list[np.ndarray]:
        shuffled = np.random.default_rng((seed, repeat)).permutation(rows)
        strata = self.task.strata(self.targets[shuffled])  # which no other row's label may sway
        order = np.argsort(strata, kind="stable")
        return np.split(shuffled[order], np.flatnonzero(np.diff(strata[order])) + 1)

    # Folds

    def folds(self, seed: int, repeats: int = 1) -> Folds:
        """The validation split, or else folds of the training labels.

        No group or family of copies is divided, and no label that the encoder knows is judged on.
        """
        if len(self.valid):
            return Folds([(self.train, self.valid)], "the validation split")
        return self.cross_validation(seed, repeats, len(self.train) >= _ONE_FOLD_FROM)

    def cross_validation(self, seed: int, repeats: int = 1, is_one_fold: bool = False) -> Folds:
        """Folds of the training labels, whether or not there is a validation split."""
        rows, pairs = self.train, []
        for repeat in range(repeats):
            fold = self._fold_numbers(seed + repeat)
            used = range(1 if is_one_fold else fold.max() + 1)
            pairs += [(rows[fold != at], rows[fold == at]) for at in used]
        if np.bincount(self.task.strata(self.targets[rows])).max() < 2 or not fold.any():
            return Folds([], "nothing: too few labels to hold any out")
        pairs = [(x, self._without_repeats(self.unseen(held_out, x))) for x, held_out in pairs]
        if not (pairs := [pair for pair in pairs if len(pair[1])]):
            return Folds([], "nothing: the model was trained on all of these labels")
        return Folds(pairs, "cross-validation" if len(used) > 1 else "held-out training images")

    def halves(self, seed: int) -> list[np.ndarray]:
        """The training rows in two parts, which share no group and no family of copies."""
        return [self.train[self._fold_numbers(seed, 2) == half] for half in (0, 1)]

    def unseen(self, rows: np.ndarray, fitting: np.ndarray) -> np.ndarray:
        """The rows that are no copy of one in `fitting`, or of one that the encoder knows."""
        if not self.identities:
            return rows
        known = np.flatnonzero(self.encoder_saw_label if self.encoder_saw_label is not None else [])
        families = self.identities.families
        return rows[~np.isin(families[rows], families[np.union1d(fitting, known)])]

    def _without_repeats(self, rows: np.ndarray) -> np.ndarray:
        """The first row of each family. Its copies would only overstate the evidence."""
        if not self.identities:
            return rows
        return rows[~is_repeat(self.identities.families[rows])]

    def independent_units(self, rows: np.ndarray) -> np.ndarray:
        """A number for each row, equal for rows that a group or a copy links."""
        units = rows if self.groups is None else self.groups[rows]
        if not self.identities:
            return units
        families = self.identities.families[rows]
        return units[linked(first_with_same(units), first_with_same(families))]

    def _fold_numbers(self, seed: int, folds: int = _FOLDS) -> np.ndarray:
        """Each training row's fold. The units of each class are dealt out like cards."""
        rows = self.train
        _, first, unit = np.unique(
            self.independent_units(rows), return_index=True, return_inverse=True
        )
        dealt = np.concatenate(self._shuffled_strata(rows[first], seed))
        fold_of_row = np.zeros(len(self.targets), np.int64)
        fold_of_row[dealt] = np.arange(len(dealt)) % folds
        return np.asarray(fold_of_row[rows[first]][unit])


def group_numbers(groups: list[str] | None) -> np.ndarray | None:
    """A number for each row's group. An image without a group is a group of its own."""
    if not groups:
        return None
    numbers: dict[str | int, int] = {}
    return np.array([numbers.setdefault(name or row, row) for row, name in enumerate(groups)])


def shared_groups(groups: np.ndarray | None, rows: np.ndarray) -> np.ndarray | None:
    """The groups of these rows, unless each row is alone in its own."""
    return None if groups is None or len(np.unique(groups[rows])) == len(rows) else groups[rows]


def _why_unlabelled(images: ImageSet, source: str) -> str:
    if np.isfinite(images.targets).any():
        return (
            f"{source} has numeric targets and no classes. Set task=regression, or name the "
            "column of classes as dataset.label_column."
        )
    remedy = images.manifest.label_hint or _HOW_TO_LABEL
    return f"{source} has no labels, or dataset.labels is none. {remedy}"
