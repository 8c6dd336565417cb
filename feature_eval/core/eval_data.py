"""EvalData: the labels and splits of an evaluation, with duplicates and leaks removed."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from feature_eval.core.head import Examples, Head
from feature_eval.core.inputs import Inputs
from feature_eval.core.leakage import Identities, Leaks, find_leaks, is_repeat
from feature_eval.core.settings import LabelSettings
from feature_eval.core.tasks.task import Task
from simclr.data import History, first_occurrence, is_among, linked
from simclr.features import FeatureStore
from simclr.ingest import source_name
from simclr.io.console import Note, notice, some
from simclr.io.errors import UserError

# `evaluate` needs training and test labels, `train` only the first, and `score` only the second.
Purpose = Literal["evaluate", "train", "score"]
ALL_LABELS_SEEN = "nothing: the model was trained on all of these labels"  # describes Folds
_FOLDS = 5
_MIN_LABELS_FOR_ONE_FOLD = 5000  # with this many, one held-out fold replaces cross-validation
_HOW_TO_LABEL = (
    "Give --data a folder with a subfolder for each class, or a CSV with the columns path and "
    "label (or target, for task=regression). A few labelled images a class are enough."
)


class Folds(NamedTuple):
    """The labels that are held out to select hyperparameters and to calibrate."""

    pairs: list[tuple[np.ndarray, np.ndarray]]  # (rows to fit on, held-out rows) for each fold
    description: str  # stored as `selected_on` in results.json

    @property
    def held_out(self) -> np.ndarray:
        return np.concatenate([rows for _, rows in self.pairs] or [np.empty(0, np.int64)])


@dataclass(frozen=True, eq=False)
class EvalData:
    """Targets and leak-free splits. Create one with `open`, or call `checked` on it.

    `train`, `valid`, `test` and `unlabeled` are sorted row numbers. The other arrays have one
    value for each row of the source, and are None if the source lacks that information.
    """

    task: Task
    targets: np.ndarray
    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray
    unlabeled: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    groups: np.ndarray | None = None  # no split or fold divides a group
    bag_names: list[str] | None = None  # the bag, such as a slide, that `level=group` pools
    identities: Identities | None = None
    leaks: Leaks | None = None  # the rows that were removed from `valid` and `test`
    encoder_saw_label: np.ndarray | None = None  # such rows are never held out in a fold
    is_pretrained: np.ndarray | None = None  # the encoder saw the image without its label
    has_pixels: bool = True  # without pixels, only exact duplicates can be found
    input_notes: tuple[Note, ...] = ()  # about the encoders and images; `open_inputs` printed them
    notes: tuple[Note, ...] = ()  # about the labels and splits, for the command to print

    unit: ClassVar[str] = "images"  # what a row is

    # Opening

    @classmethod
    def open(
        cls,
        inputs: Inputs,
        task: type[Task] | Head,
        *,
        purpose: Purpose,
        exclude: History | None = None,
        judged: History | None = None,
    ) -> "EvalData":
        """Reads the labels of the images, removes leaks and checks the splits.

        No image whose label was seen by an encoder or a head of `inputs` stays in the validation
        or test split. The caller prints the `notes`.

        Args:
            inputs: The opened encoders and images.
            task: The kind of label, or a saved head, whose numbering of the classes is then used.
            purpose: Which splits are needed. `score` uses all images if there is no test split.
            exclude: The history of a further model, whose training images must not be held out.
            judged: As for `for_encoder`. The default is the history of the first encoder.
        """
        images, splits = inputs.images, inputs.images.splits
        head, kind = (task, type(task.task)) if isinstance(task, Head) else (None, task)
        found, targets = kind.from_images(images)
        has_label = found.is_labelled(targets)
        train, valid, test = (x[has_label[x]] for x in (splits.train, splits.valid, splits.test))
        if not len(train) + len(valid) + len(test):
            raise UserError(_why_unlabelled(inputs))
        notes = (n for x in inputs.encoders for n in inputs.source.other_split_notes(images, x))
        identities = Identities.of(images.families, images.contents(), images.sketches)
        identities = identities.seen_by(inputs.history | exclude if exclude else inputs.history)
        unlabeled = np.union1d(np.setdiff1d(splits.train, train), splits.unlabeled)
        if purpose == "score":
            made = splits.made_test
            if not len(test) or (len(made) and identities.model_saw_label[made].all()):
                test = np.union1d(test, np.union1d(train, valid))
            train = valid = test[:0]
        data = cls(
            found,
            targets,
            train,
            valid,
            test,
            unlabeled=unlabeled,
            groups=group_numbers(images.manifest.groups),
            bag_names=images.manifest.bags,
            identities=identities,
            input_notes=inputs.notes,
            notes=tuple(notes),
        ).checked(purpose, head)
        if not judged and inputs.encoders:
            judged = inputs.encoders[0].weights.history
        return data.for_encoder(judged) if judged else data

    def checked(self, purpose: Purpose, head: Head | None = None) -> Self:
        """Checks the splits, removes leaks, and numbers the classes as `head` does."""
        if purpose != "score":
            self.check_counts(needs_test=purpose == "evaluate")
        data = self._without_leaks()
        for name, rows in {"validation": data.valid, "test": data.test}.items():
            if len(data.train) and len(rows):
                data = data.with_notes(data._check_classes(rows, name))
        return data._numbered_like(head) if head else data

    def _without_leaks(self) -> Self:
        if not self.identities:
            return self
        leaks = find_leaks(self.identities, self.train, self.valid, self.test)
        valid, test = np.setdiff1d(self.valid, leaks.valid), np.setdiff1d(self.test, leaks.test)
        if len(self.test) and not len(test):
            raise UserError(
                f"all {len(self.test):,} test images are copies of images that the model is "
                "trained on with their labels, so a score would mean nothing. Give other images "
                "as the test split."
            )
        families = self.identities.families
        held_out = families[np.union1d(self.valid, self.test)]
        unlabeled = self.unlabeled[~np.isin(families[self.unlabeled], held_out)]
        data = replace(self, valid=valid, test=test, unlabeled=unlabeled, leaks=leaks)
        return data.with_notes(leaks.notes())

    def check_counts(self, needs_test: bool = True) -> None:
        """Raises a UserError if there are too few labels to fit on, or none to test on."""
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
        if len(self.test) or not needs_test:
            return
        if self.groups is not None and len(set(self.groups[self.train])) == 1:
            raise UserError(
                f"all labelled {self.unit} are in one group, which no test split may divide. Add "
                "other groups, or set dataset.groups=none if they are independent."
            )
        raise UserError(
            f"no labelled {self.unit} are left to test on. Add a test split, or more labelled "
            f"{self.unit}, or set dataset.test_size above 0."
        )

    def _check_classes(self, rows: np.ndarray, split: str) -> list[Note]:
        """Compares the classes of a held-out split with those of the training split."""
        trained = dict.fromkeys(self.task.classes_in(self.targets[self.train]))
        scored = dict.fromkeys(self.task.classes_in(self.targets[rows]))
        untrained = [name for name in scored if name not in trained]
        unscored = [name for name in trained if name not in scored]
        if self.task.classes and len(untrained) == len(scored):
            raise UserError(
                f"the training and {split} splits share no class: one has {some(unscored)}, and "
                f"the other {some(untrained) or 'none'}. Give each class the same name in both."
            )
        problems = {
            f"these {split} classes have no training images, so they count as errors": untrained,
            f"these classes have no {split} images, so they are not scored": unscored,
        }
        return [Note(f"{x}: {some(names, 10)}", True) for x, names in problems.items() if names]

    def _numbered_like(self, head: Head) -> Self:
        task = head.with_classes_of(self.task).task
        used = np.concatenate([self.train, self.valid, self.test])
        if unknown := sorted({*self.task.classes_in(self.targets[used])} - {*task.classes}):
            raise UserError(
                f"{head.name} does not know the classes {some(unknown)}; it has "
                f"{some(task.classes)}. Rename them to match, or leave them out."
            )
        return replace(self, task=task, targets=task.convert_targets(self.targets, self.task))

    # Notes

    @property
    def warnings(self) -> tuple[str, ...]:
        """The warnings among all notes, which a Result stores as caveats."""
        return tuple(note.text for note in (*self.input_notes, *self.notes) if note.is_warning)

    def with_notes(self, notes: Iterable[Note]) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def known_label_notes(self) -> list[Note]:
        """A warning for few-label scores, if the encoder was trained on some of the labels."""
        known = len(self.train) - len(self.unseen(self.train, self.train[:0]))
        text = (
            f"the model has been trained on {known:,} of these training labels, so a score with "
            "fewer labels does not show what so few would give"
        )
        return [Note(text, is_warning=True)] if known else []

    # What a model has seen

    def for_encoder(self, history: History) -> Self:
        """The same splits, for judging the encoder that has this history.

        Folds then hold out no label that it was trained on. This replaces any earlier encoder.
        """
        assert self.identities
        seen = history.pretrained_on
        pretrained = is_among(self.identities.digests, seen) if len(seen) else None
        return replace(self, encoder_saw_label=self.exposure(history) > 0, is_pretrained=pretrained)

    def exposure(self, history: History) -> np.ndarray:
        """For each row: 2 if the model was trained on its label, 1 if on a duplicate's, else 0."""
        known = self.identities
        assert known
        seen = Identities.of(known.families, known.digests, known.sketches).seen_by(history)
        return seen.is_fitted.astype(int) + seen.model_saw_label

    def history_of(self, rows: np.ndarray) -> History:
        """The history to store with a model that is fitted on these rows."""
        if not self.identities:
            return History()
        digests, sketches = self.identities.digests[rows], self.identities.sketches[rows]
        return History(np.unique(digests), fitted_sketches=sketches[sketches[:, 1] > 0])

    # Rows

    def image_rows(self, rows: np.ndarray) -> np.ndarray:
        """The rows of a FeatureStore that these rows need. They differ only for GroupData."""
        return rows

    def as_images(self) -> "EvalData":
        """This data with one row for each image."""
        return self

    def examples(self, features: FeatureStore, rows: np.ndarray) -> Examples:
        return Examples(*features.locate(rows), self.targets[rows], features.widths)

    def test_counts(self) -> dict[str, Any]:
        """The `n_test` keys of results.json, with None for a count that is not known."""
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
        """Random subsets of the training labels, each as large as the settings allow.

        A draw has no validation split, since those labels would exceed the budget.
        """
        if not settings.has_budget:
            return [self]
        wanted, sizes = settings.labels_per_class, map(len, self._shuffled_strata(self.train, 0))
        if wanted and (short := sum(size < wanted for size in sizes)):
            notice(f"{short} classes have fewer than {wanted} training {self.unit}; all are used")
        draws = []
        for repeat in range(repeats):  # with the same seed, a larger budget includes a smaller one
            strata = self._shuffled_strata(self.train, settings.seed, repeat)
            fraction, fewest = settings.label_fraction, 1 if len(strata) > 1 else 2
            kept = [rows[: wanted or max(fewest, round(fraction * len(rows)))] for rows in strata]
            train = np.sort(np.concatenate(kept))
            draws.append(replace(self.with_labels_of(train), valid=self.valid[:0]))
        return draws

    def with_labels_of(self, train: np.ndarray) -> Self:
        """Keeps the labels of these training rows, and treats the others as unlabelled."""
        unlabeled = np.union1d(self.unlabeled, np.setdiff1d(self.train, train))
        return replace(self, train=train, unlabeled=unlabeled)

    def with_validation(self, train: np.ndarray, valid: np.ndarray) -> Self:
        """Uses these training and validation rows, and removes leaks between them."""
        if self.identities:
            valid = np.setdiff1d(valid, find_leaks(self.identities, train, valid, valid[:0]).valid)
        return replace(self, train=train, valid=valid)

    def at_most(self, rows: np.ndarray, count: int | None, seed: int = 0) -> np.ndarray:
        """A stratified sample, which takes one row of each class before a second of any."""
        if count is None or len(rows) <= count:
            return rows
        strata = self._shuffled_strata(rows, seed)
        shares = np.concatenate([np.arange(len(part)) / len(part) for part in strata])
        return np.sort(np.concatenate(strata)[np.argsort(shares, kind="stable")[:count]])

    def _shuffled_strata(self, rows: np.ndarray, seed: int, repeat: int = 0) -> list[np.ndarray]:
        shuffled = np.random.default_rng((seed, repeat)).permutation(rows)
        strata = self.task.strata(self.targets[shuffled])  # test labels must not affect these
        order = np.argsort(strata, kind="stable")
        return np.split(shuffled[order], np.flatnonzero(np.diff(strata[order])) + 1)

    # Folds

    def folds(self, seed: int, repeats: int = 1) -> Folds:
        """The validation split if there is one, and otherwise folds of the training labels."""
        if len(self.valid):
            return Folds([(self.train, self.valid)], "the validation split")
        return self.cross_validation(seed, repeats, len(self.train) >= _MIN_LABELS_FOR_ONE_FOLD)

    def cross_validation(self, seed: int, repeats: int = 1, is_one_fold: bool = False) -> Folds:
        """Stratified folds of the training labels, which keep groups and duplicates together.

        Labels that the encoder was trained on are never held out.
        """
        rows, pairs = self.train, []
        for repeat in range(repeats):
            fold = self._fold_numbers(seed + repeat)
            used = range(1 if is_one_fold else fold.max() + 1)
            pairs += [(rows[fold != at], rows[fold == at]) for at in used]
        if np.bincount(self.task.strata(self.targets[rows])).max() < 2 or not fold.any():
            return Folds([], "nothing: too few labels to hold any out")
        pairs = [(fitting, self.unseen(held_out, fitting)) for fitting, held_out in pairs]
        if known := self.identities:  # only the first of a set of duplicates adds evidence
            pairs = [(x, held_out[~is_repeat(known.families[held_out])]) for x, held_out in pairs]
        if not (pairs := [pair for pair in pairs if len(pair[1])]):
            return Folds([], ALL_LABELS_SEEN)
        return Folds(pairs, "cross-validation" if len(used) > 1 else "held-out training images")

    def halves(self, seed: int) -> list[np.ndarray]:
        """Splits the training rows in two, keeping groups and duplicates together."""
        return [self.train[self._fold_numbers(seed, 2) == half] for half in (0, 1)]

    def unseen(self, rows: np.ndarray, fitting: np.ndarray) -> np.ndarray:
        """The rows that duplicate neither a row of `fitting` nor a label that the encoder saw."""
        if not self.identities:
            return rows
        known = np.flatnonzero(self.encoder_saw_label if self.encoder_saw_label is not None else [])
        families = self.identities.families
        return rows[~np.isin(families[rows], families[np.union1d(fitting, known)])]

    def independent_units(self, rows: np.ndarray) -> np.ndarray:
        """A number for each row, which is equal for duplicates and for rows of one group."""
        units = rows if self.groups is None else self.groups[rows]
        if not self.identities:
            return units
        families = self.identities.families[rows]
        return units[linked(first_occurrence(units), first_occurrence(families))]

    def _fold_numbers(self, seed: int, folds: int = _FOLDS) -> np.ndarray:
        """Each training row's fold. The independent units of a class go to the folds in turn."""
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
    if not groups or not any(groups):
        return None
    numbers: dict[str | int, int] = {}
    return np.array([numbers.setdefault(name or row, row) for row, name in enumerate(groups)])


def shared_groups(groups: np.ndarray | None, rows: np.ndarray) -> np.ndarray | None:
    """The groups of these rows, or None if no two of the rows share a group."""
    return None if groups is None or len(np.unique(groups[rows])) == len(rows) else groups[rows]


def _why_unlabelled(inputs: Inputs) -> str:
    images, source = inputs.images, source_name(inputs.source.settings)
    if np.isfinite(images.targets).any():
        return (
            f"{source} has numeric targets and no classes. Set task=regression, or name the "
            "column of classes as dataset.label_column."
        )
    remedy = images.manifest.label_hint or _HOW_TO_LABEL
    return f"{source} has no labels, or dataset.labels is none. {remedy}"
