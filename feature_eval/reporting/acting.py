"""The report's sections on acting on a classifier: what to catch, to review and to relabel."""

from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from feature_eval.analysis.suspects import SUSPECTS, Suspect
from feature_eval.core.decision import margins_of
from feature_eval.core.output import plain_label
from feature_eval.core.result import Result
from feature_eval.core.tasks.classification import Classification
from feature_eval.reporting.charts import BLUE, ORANGE, plain_axes
from feature_eval.reporting.markup import Html, chart, section, tag, tiles
from simclr.data.image_set import ImageSet
from simclr.io.console import pluralize

_FEWEST_FOR_A_CURVE = 10  # test images of a class
_GOALS, _RISK, _SUSPECTS_SHOWN = (0.95, 0.99), 0.1, 12


class Cutoff(NamedTuple):
    """A confidence from which on the answers are right often enough."""

    confidence: float
    reviewed: float  # the share of images below it


def cutoff_for(confidences: np.ndarray, is_right: np.ndarray, goal: float) -> Cutoff | None:
    """The lowest at which these images show that, by the Clopper-Pearson bound."""
    from scipy.stats import beta

    order = np.argsort(-confidences, kind="stable")
    ranked, hits, counts = confidences[order], is_right[order].cumsum(), np.arange(len(order)) + 1
    is_last_of_equals = np.append(ranked[1:] < ranked[:-1], True)
    is_shown = is_last_of_equals & (beta.ppf(_RISK, hits, counts - hits + 1) >= goal)
    if not is_shown.any():
        return None
    last = np.flatnonzero(is_shown)[-1]
    return Cutoff(float(ranked[last]), 1 - counts[last] / len(order))


def review(result: Result, targets: np.ndarray) -> Html:
    """Accuracy against the share of images that are left to a person."""
    if not isinstance(result.task, Classification) or result.outputs is None:
        return Html()
    confidences, guesses = (x.numpy() for x in result.outputs.double().softmax(dim=1).max(dim=1))
    is_right, sentences = guesses == targets, []
    for goal in _GOALS:
        if not (cutoff := cutoff_for(confidences, is_right, goal)):
            sentences.append(
                f"These test images show no confidence above which {goal:.0%} of answers are right."
            )
            continue
        sentences.append(
            f"From a confidence of {np.ceil(1000 * cutoff.confidence) / 1000:.3f} up, at least "
            f"{goal:.0%} of answers are right. That leaves {cutoff.reviewed:.0%} to a person."
        )
    counts = np.arange(len(targets)) + 1
    accuracies = 100 * is_right[np.argsort(-confidences, kind="stable")].cumsum() / counts
    figure, shown = Figure((5.6, 3.2)), counts >= len(counts) / 20
    axes = plain_axes(figure.subplots())
    axes.plot((100 - 100 * counts / len(counts))[shown], accuracies[shown], color=BLUE)
    axes.set(xlabel="images left to a person, %", ylabel="accuracy on the others, %", xlim=(0, 100))
    return section(
        "review",
        "What to review",
        "Let a person look at the answers with the least confidence, and the others are right "
        "more often.",
        tag("ul", *(tag("li", each) for each in sentences)),
        chart(figure, "Accuracy against the share of images that are left to a person"),
    )


def recall(result: Result, targets: np.ndarray) -> Html:
    """Recall against false alarms, for the target class or else the rarest."""
    if not (result.leads_with_recall and result.outputs is not None):
        return Html()
    classes, counts = result.task.classes, np.bincount(targets, minlength=result.task.width)
    rarest = classes[
        np.where(counts >= min(_FEWEST_FOR_A_CURVE, counts.max()), counts, np.inf).argmin()
    ]
    name = result.details.get("decision", {}).get("target_class") or rarest
    margins, is_it = margins_of(result.outputs, classes.index(name)), targets == classes.index(name)
    if is_it.all() or not is_it.any():
        return Html()
    ranked = is_it[np.argsort(-margins, kind="stable")]
    alarms, caught = (np.append(0, 100 * x.cumsum() / x.sum()) for x in (~ranked, ranked))
    called, figure = int((margins > 0).sum()), Figure((5.6, 3.2))
    axes = plain_axes(figure.subplots())
    axes.plot(alarms, caught, color=BLUE)
    axes.plot(alarms[called], caught[called], "o", color=ORANGE, label="this classifier")
    axes.set(xlabel="false alarms, % of the other images", ylabel=plain_label(f"{name} caught, %"))
    axes.legend(frameon=False, loc="lower right")
    return section(
        "recall",
        f"Catching {name}",
        f"It catches {caught[called]:.1f}% of the {pluralize(int(is_it.sum()), 'test image')} of "
        f"{name}, with false alarms on {alarms[called]:.1f}% of the others. To move along the "
        "curve, fit with target_class and target_recall.",
        chart(figure, "Recall against false alarms"),
    )


def suspects(images: ImageSet, found: list[Suspect] | None) -> Html:
    if not found:
        return Html()
    shown = found[:_SUSPECTS_SHOWN]
    captions = [f"labelled {x.label}\nlooks like {x.suggested}" for x in shown]
    return section(
        "suspects",
        "Labels to check",
        "Classifiers that were fitted without them disagree with "
        f"{pluralize(len(found), 'training label')}. These are the likeliest to be wrong, and "
        f"{SUSPECTS} lists all.",
        tag("div", *tiles(images, [x.row for x in shown], captions), class_="tiles"),
    )


def more_labels(result: Result) -> Html:
    task, scores = result.task, result.details["half_labels"]
    form = task.score_format.format
    outlook = (
        f"So twice your {result.n_train:,} labels may gain nearly as much again."
        if scores["all"] > scores["half"]
        else "So more labels of the same kind may gain little. Check the ones that you have."
    )
    return section(
        "more-labels",
        "What more labels would gain",
        f"On held-out labels, the best frozen encoder has {form(scores['all'])}, and "
        f"{form(scores['half'])} if it is given half as many. {outlook} "
        "python -m feature_eval.pick chooses the images that are most worth labelling.",
    )
