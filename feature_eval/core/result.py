"""Result: the scores, counts, baselines and caveats of one evaluation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import mean, stdev
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.eval_data import ALL_LABELS_SEEN, EvalData, shared_groups
from feature_eval.core.tasks.metrics import Gap, PerSampleScores, accuracy_interval, paired_gap
from feature_eval.core.tasks.task import Task
from simclr.io.console import Note, some
from simclr.models import Weights

MAJORITY = "majority"
_BY_CLASS = ("per_class", "classes", "confusion", "confusion_cells")
_ENCODER_COUNTS = ("n_test_pretrained", "level")  # a baseline does not repeat these
_FEW_TEST_ROWS = 30  # a smaller test split gets a caveat
_MAX_RECALLS_LISTED = 8
_IMBALANCE = 2  # classes are imbalanced if the largest is this many times the smallest


@dataclass(frozen=True)
class Result:
    """The scores on a test split, from which results.json, the table and the report are made."""

    task: Task
    metrics: dict[str, float]  # such as top1; with several draws of the labels, their means
    tables: dict[str, Any]  # the interval, the figures by class and the confusion matrix
    counts: dict[str, Any]  # n_train, n_test, and what was left out
    per_sample: PerSampleScores
    outputs: Tensor | None = None  # on the test rows, of the first draw
    details: dict[str, Any] = field(default_factory=dict)  # what a command adds, such as `selected`
    baselines: dict[str, "Result"] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()  # about the data and the encoders

    @property
    def score(self) -> float:
        """The main metric."""
        return self.metrics[self.task.main_metric]

    @property
    def interval(self) -> list[float] | None:
        return self.tables.get(f"{self.task.main_metric}_interval")

    @property
    def n_train(self) -> int:
        return int(self.counts["n_train"])

    @property
    def n_test(self) -> int:
        return int(self.counts["n_test"])

    @property
    def unit(self) -> str:
        return "groups" if self.counts.get("level") == "group" else "images"

    def gap_to(self, other: "Result") -> Gap:
        """This score minus the other, with a paired 95% interval."""
        task = self.task
        return paired_gap(self.per_sample, other.per_sample, task.best_score, task.worst_score)

    @property
    def _tested_classes(self) -> dict[str, dict[str, Any]]:
        """The per-class metrics of the classes that have test images."""
        return {name: x for name, x in self.tables.get("per_class", {}).items() if x["n"]}

    @property
    def beats_guessing(self) -> bool:
        """Whether the score is significantly above that of the best constant prediction."""
        if "decision" not in self.details:
            return self.gap_to(self.baselines[MAJORITY]).sign > 0
        # A shifted threshold trades accuracy for recall. The recalls of any guess sum to 1.
        tested = self._tested_classes.values()
        recalls, counts = (np.array([rates[key] for rates in tested]) for key in ("recall", "n"))
        if (groups := self.per_sample.groups) is not None:  # a group's images are not independent
            counts = counts * len(np.unique(groups)) / len(groups)
        smoothed = (recalls / 100 * counts + 1) / (counts + 2)
        error = np.sqrt(np.sum(smoothed * (1 - smoothed) / counts))
        return bool(recalls.sum() / 100 - 1 > 2 * error)

    @property
    def caveats(self) -> list[str]:
        """What a reader must know to interpret the score, the most serious first."""
        found = (*self.details.get("substitutions", ()), *self.doubts, *self.warnings)
        return list(map(_sentence, dict.fromkeys(found)))

    @property
    def doubts(self) -> list[str]:
        """The caveats that follow from the scores themselves."""
        if MAJORITY not in self.baselines:
            return []
        task, found = self.task, []
        if not self.beats_guessing and "decision" in self.details:
            balanced = self.metrics["balanced_accuracy"]
            found.append(f"its mean recall of {balanced:.1f}% is not clearly above chance")
        elif not self.beats_guessing:
            ours = task.score_format.format(self.score)
            theirs = task.score_format.format(self.baselines[MAJORITY].score)
            found.append(
                f"its {task.main_metric_title} of {ours} is not clearly above chance: always "
                f"answering {task.constant_answer} gives {theirs}"
            )
        if self.details.get("selected_on") == ALL_LABELS_SEEN:
            found.append(
                "its confidence is not calibrated, since the encoder was trained on all of these "
                "labels. Add some that it has not seen, as a validation split"
            )
        if doubt := self.details.get("decision", {}).get("doubt"):
            found.append(doubt)
        if missed := [name for name, x in self._tested_classes.items() if not x["recall"]]:
            found.append(f"the model finds none of the test {self.unit} of {some(missed, 10)}")
        if (count := self.n_test) < _FEW_TEST_ROWS:
            found.append(f"the score is uncertain, since it rests on only {count} test {self.unit}")
        if seen := self.counts["n_test_pretrained"]:
            found.append(
                f"the encoder was pretrained, without labels, on {seen:,} of the test images"
            )
        return found

    @property
    def leads_with_recall(self) -> bool:
        """Whether accuracy would mislead, since the classes are imbalanced or one is favoured."""
        counts = [rates["n"] for rates in self._tested_classes.values()]
        is_unequal = bool(counts) and max(counts) >= _IMBALANCE * min(counts)
        return "top1" in self.metrics and (is_unequal or "decision" in self.details)

    @property
    def recalls(self) -> str:
        """A sentence that lists each class's recall: the target class first, then the lowest."""
        target = self.details.get("decision", {}).get("target_class")
        tested = self._tested_classes
        ranked = sorted(tested, key=lambda name: (name != target, tested[name]["recall"]))
        found = [f"{x} {tested[x]['recall']:.0f}% of {tested[x]['n']:,}" for x in ranked]
        return f"Recall, the share of each class that it finds: {some(found, _MAX_RECALLS_LISTED)}."

    def with_details(self, **details: Any) -> Self:
        return replace(self, details=self.details | details)

    def with_notes(self, notes: Iterable[Note]) -> Self:
        """Adds the warnings among these notes to the caveats."""
        return replace(self, warnings=(*self.warnings, *(x.text for x in notes if x.is_warning)))

    def with_baselines(self, baselines: dict[str, "Result"]) -> Self:
        brief = {name: result.as_baseline() for name, result in baselines.items()}
        return replace(self, baselines=brief | self.baselines)

    def as_baseline(self) -> Self:
        """A copy without the per-class metrics, the baselines and the caveats."""
        tables = {key: value for key, value in self.tables.items() if key not in _BY_CLASS}
        counts = {key: value for key, value in self.counts.items() if key not in _ENCODER_COUNTS}
        return replace(self, tables=tables, counts=counts, outputs=None, baselines={}, warnings=())

    def to_json(self) -> dict[str, Any]:
        """The content of results.json."""
        baselines = {name: result.figures() for name, result in self.baselines.items()}
        return self.figures() | {"baselines": baselines, "caveats": self.caveats}

    def figures(self) -> dict[str, Any]:
        return self.metrics | self.tables | self.counts | self.details


def evaluate(outputs: Tensor, data: EvalData) -> Result:
    """Scores the outputs on the test split, with the best constant prediction as a baseline."""
    result = replace(_scored(outputs, data), warnings=data.warnings)
    # The constant comes from the test labels, so that no other constant can beat it.
    constant = data.task.guess(torch.from_numpy(data.targets[data.test]))
    return result.with_baselines({MAJORITY: _scored(constant.expand(len(outputs), -1), data)})


def untested(data: EvalData) -> Result:
    """The counts alone, for data without a test split."""
    nothing = PerSampleScores(data.test, np.empty((1, 0)))
    counts = {"n_train": len(data.train), **data.test_counts()}
    return Result(data.task, {}, {}, counts, nothing, warnings=data.warnings)


def mean_of_draws(results: Sequence[Result]) -> Result:
    """Averages the metrics over draws of the labels. The tables are those of the first draw."""
    first = results[0]
    if len(results) == 1:
        return first
    metrics: dict[str, float] = {}
    for name in first.metrics:
        values = [each.metrics[name] for each in results]
        metrics |= {name: mean(values), f"{name}_std": stdev(values)}
    every_draw = np.concatenate([each.per_sample.values for each in results])
    scores = first.per_sample._replace(values=every_draw)
    tables = first.tables | _interval(first.task, scores)
    repeats = [each.metrics | {"selected": each.details["selected"]} for each in results]
    averaged = replace(first, metrics=metrics, tables=tables, per_sample=scores)
    return averaged.with_details(repeats=repeats)


def name_with_size(name: str, weights: Weights) -> str:
    shapes = (each.preprocessing.input_shape for each in weights.members())
    sizes = (f"{h}" if h == w else f"{h} x {w}" for h, w, _ in shapes)
    return f"{name} at {' + '.join(sizes)} px"


def _scored(outputs: Tensor, data: EvalData) -> Result:
    task, targets = data.task, data.targets[data.test]
    # Slide-level results are usually reported with AUROC as well.
    found = task.auroc(outputs, targets) if data.unit == "groups" else {}
    found |= task.metrics(outputs, targets)
    values = task.per_sample_scores(outputs, targets)[None]
    scores = PerSampleScores(data.test, values, shared_groups(data.groups, data.test))
    metrics = {name: value for name, value in found.items() if isinstance(value, float)}
    tables = _interval(task, scores) | {k: v for k, v in found.items() if k not in metrics}
    return Result(task, metrics, tables, untested(data).counts, scores, outputs)


def _interval(task: Task, scores: PerSampleScores) -> dict[str, Any]:
    """The 95% interval of the main metric, which only accuracy has."""
    if task.main_metric != "top1":
        return {}
    return {"top1_interval": accuracy_interval(scores.values.mean(axis=0), scores.groups)}


def _sentence(text: str) -> str:
    """Adds a full stop, and a capital letter unless the text starts with a path or a setting."""
    is_word = text.partition(" ")[0].isalpha()
    return (text[0].upper() + text[1:] if is_word else text).removesuffix(".") + "."
