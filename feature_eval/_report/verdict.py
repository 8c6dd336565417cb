"""Says in a few sentences whether pretraining helped, and which encoder to use."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from feature_eval._probing.paired import Difference, Marks, difference
from feature_eval._probing.protocol import Outcome
from feature_eval._report.public import Contender
from feature_eval._shared.results import near_copies_note
from feature_eval._tasks import Task

_RIVALS = {
    "start": "the weights that it started from",
    "random": "the same network before any training",
    "pixels": "raw pixels",
}


class Verdict(NamedTuple):
    tone: str  # good, unclear or bad
    title: str
    sentences: list[str]
    advice: str = ""  # which encoder to use


def with_labels(curve: Sequence[Outcome], task: Task) -> Verdict:
    """`curve` holds the probe's outcome with ever more labels."""
    outcome, results = curve[-1], curve[-1].results
    rival, gap = _against_the_best(outcome.marks, outcome.baselines, task.full_marks)
    sentences = [f"{task.account(results)} {_rivals_give(outcome.baselines, task.headline_format)}"]
    sentences.append(f"Against {_RIVALS[rival]}, {gap_is(gap, task.gap_format)}.")
    if len(curve) > 1:
        few = curve[-2]
        rival, few_gap = _against_the_best(few.marks, few.baselines, task.full_marks)
        sentences.append(
            f"With only {few.results['n_train']:,} labels it gets "
            f"{task.headline_format.format(few.results[task.headline])}, and against "
            f"{_RIVALS[rival]}, {gap_is(few_gap, task.gap_format)}."
        )
    sentences += [
        f"The score for {_RIVALS[name]} is from {used:,} of the {results['n_train']:,} labels, "
        "which flatters the encoder a little."
        for name, baseline in results["baselines"].items()
        if (used := baseline["n_train"]) < results["n_train"]
    ]
    return _judged(gap.sign, sentences + cautions(outcome))


def cautions(outcome: Outcome) -> list[str]:
    """How far a score and its confidences can be trusted."""
    results, sentences = outcome.results, []
    if outcome.marks.groups is not None:
        groups = len(set(outcome.marks.groups))
        sentences.append(f"The intervals allow for the test images coming in {groups:,} groups.")
    if "calibration_error" in results:
        off = results["calibration_error"]
        sentences.append(f"Its confidence is off by {off:.1f} points (the calibration error).")
    if copies := results["n_test_copies"]:
        sentences.append(
            f"{copies:,} further test images are copies of images that were trained on with their "
            "labels, and are left out."
        )
    if alike := results.get("n_test_near_copies"):
        sentences.append(f"Take care: {near_copies_note(alike)}.")
    if seen := results["n_test_pretrained"]:
        sentences.append(f"Pretraining saw {seen:,} of the test images, without their labels.")
    return sentences


def without_labels(
    own: Marks, rivals: Mapping[str, Marks], are_held_out: bool, why: str
) -> Verdict:
    which = "that it never trained on" if are_held_out else "that it may have trained on"
    sentences = [
        f"Shown a cropped and recoloured copy of one of {len(own.rows):,} images {which}, the "
        f"encoder picks out another such copy of the same image {own.values.mean():.1f}% of the "
        f"time. {_rivals_give(rivals, '{:.1f}%')}",
        "That is the task it trained on. Only labels can show whether it helps with yours, and "
        f"this report could use none: {why}",
    ]
    standing = _against_the_best(own, rivals, 100)[1].sign
    verdict = _judged(standing, sentences)
    return verdict._replace(title="Pretraining learnt its task.") if standing > 0 else verdict


def with_known_labels(found: Verdict, count: int) -> Verdict:
    caution = (
        f"The encoder itself was trained on {count:,} of the training labels, so the scores with "
        "fewer labels do not show what so few would give."
    )
    return found._replace(sentences=[*found.sentences, caution]) if count else found


def without_its_start(found: Verdict) -> Verdict:
    """For a run that began from weights which are not to be had."""
    caution = "The weights that this run started from are not at hand, and may account for it all."
    title = "It is not known whether pretraining helped."
    return found._replace(tone="unclear", title=title, sentences=[*found.sentences[:1], caution])


def advice(contenders: Sequence[Contender], task: Task) -> str:
    """At each number of labels, the simplest contender that none is shown to beat."""
    picks = []
    for outcomes in zip(*(contender.curve for contender in contenders), strict=True):
        unbeaten = (
            contender.name
            for contender, own in zip(contenders, outcomes, strict=True)
            if all(difference(o.marks, own.marks, task.full_marks).sign <= 0 for o in outcomes)
        )
        picks.append((next(unbeaten), outcomes[0].results["n_train"]))
    spans = [(name, [count for _, count in run]) for name, run in groupby(picks, lambda p: p[0])]
    phrases = [f"{name} with {_span(counts)} labels" for name, counts in spans]
    if spans[-1][0] == contenders[0].name and len(spans) == 1:
        return f"Use {phrases[0]}: neither this encoder nor the two joined is clearly better."
    return f"Use {', '.join(phrases[:-1])}{', and ' * (len(phrases) > 1)}{phrases[-1]}."


def _span(counts: list[int]) -> str:
    return f"{counts[0]:,}" + f" to {counts[-1]:,}" * (len(counts) > 1)


def _against_the_best(
    own: Marks, rivals: Mapping[str, Marks], full_marks: float
) -> tuple[str, Difference]:
    gaps = {name: difference(own, marks, full_marks) for name, marks in rivals.items()}
    return min(gaps.items(), key=lambda item: (item[1].sign, item[1].mean))


def _rivals_give(rivals: Mapping[str, Marks], form: str) -> str:
    scores = (f"{form.format(m.values.mean())} for {_RIVALS[name]}" for name, m in rivals.items())
    return f"It is {' and '.join(scores)}."


def gap_is(gap: Difference, form: str) -> str:
    mean, low, high = map(form.format, gap)
    return f"the gap is {mean} (95% interval: {low} to {high})"


def _judged(standing: int, sentences: list[str]) -> Verdict:
    if standing > 0:
        return Verdict("good", "Pretraining helped.", sentences)
    remedy = "Train for longer, add images, and check that the views below keep what matters."
    if standing < 0:
        return Verdict("bad", "Pretraining did not help.", [*sentences, remedy])
    unclear = "The gap to the best baseline is small enough to be chance."
    return Verdict(
        "unclear", "Pretraining made no clear difference.", [*sentences, unclear, remedy]
    )
