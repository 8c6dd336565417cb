"""The verdict: a few sentences on whether training helped, and on which encoder to use."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from feature_eval.core.result import MAJORITY, Result
from feature_eval.core.tasks.intervals import Gap, PerSampleScores, paired_gap
from feature_eval.core.tasks.task import Task
from simclr.io.console import pluralize

_BASELINES = {
    "start": "the weights that it started from",
    "random": "the same network before any training",
    "pixels": "raw pixels",
}
_REMEDY = "Train for longer, add images, and check that the views below keep what matters."


class Verdict(NamedTuple):
    """The top of a report."""

    tone: str  # good, unclear or bad
    title: str
    sentences: list[str]
    caveats: Sequence[str] = ()
    advice: str = ""  # which encoder to use


def on_pretraining(curve: Sequence[Result], name: str) -> Verdict:
    """Judges an encoder by its probes, which `curve` holds with ever more labels."""
    result, task = curve[-1], curve[-1].task
    names = _names(result)
    others = {key: each for key, each in result.baselines.items() if key != MAJORITY}
    key, gap = _against_the_best(result)
    scores = {key: each.per_sample for key, each in others.items()}
    sentences = [
        f"{_account(f'A simple classifier on {name}', result)} "
        f"{_baselines_give(scores, task.score_format, names)}",
        f"Against {names[key]}, {_gap_is(gap, task)}.",
    ]
    if len(curve) > 1:
        key, few_gap = _against_the_best(few := curve[-2])
        sentences.append(
            f"With only {few.n_train:,} labels it gets {task.score_format.format(few.score)}, and "
            f"against {names[key]}, {_gap_is(few_gap, task)}."
        )
    sentences += [
        f"The score for {names[key]} is from {each.n_train:,} of the {result.n_train:,} "
        "labels, which flatters the encoder a little."
        for key, each in others.items()
        if each.n_train < result.n_train
    ]
    return _with_caveats(_by_sign(gap.sign, sentences + _reliability(result)), result)


def on_classifier(result: Result) -> Verdict:
    """Judges a fit by the frozen encoder that it was given."""
    task = result.task
    sentences = [
        f"{_account('The classifier', result)} It was fitted on {result.n_train:,} labels."
    ]
    tone, title = "unclear", "There was no public encoder to compare with."
    if frozen := result.baselines.get("start"):
        gap = result.gap_to(frozen)
        tones = {1: ("good", "beats"), 0: ("unclear", "is level with"), -1: ("bad", "is behind")}
        tone, title = tones[gap.sign][0], f"It {tones[gap.sign][1]} {frozen.details['name']}."
        labels = "the same labels"
        if frozen.n_train < result.n_train:
            labels = f"the {frozen.n_train:,} labels that the time allowed at that size"
            tone, title = "unclear", f"{title[:-1]}, which had fewer labels."
        tested = f" on {frozen.n_test:,} of the test images" * (frozen.n_test < result.n_test)
        sentences.append(
            f"A probe on the frozen encoder, with {labels}, gives "
            f"{task.score_format.format(frozen.score)}{tested}. On the same images, "
            f"{_gap_is(gap, task)}."
        )
    sentences += _reliability(result) + [refit_sentence(result)] * bool(
        result.details["n_refitted"]
    )
    return _with_caveats(Verdict(tone, title, sentences), result)


def on_student(result: Result, teacher: Result) -> Verdict:
    """Judges a student by its teacher."""
    gap, details = result.gap_to(teacher), result.details
    tone, words = ("unclear", "is behind") if gap.sign < 0 else ("good", "keeps up with")
    sentences = [
        f"{_account('The student', result)} Its teacher has "
        f"{result.task.score_format.format(teacher.score)}, so {_gap_is(gap, result.task)}.",
        *_reliability(result),
    ]
    title = f"The student {words} its teacher, at {details['speedup']:.1f} times the speed."
    return _with_caveats(Verdict(tone, title, sentences), result)


def refit_sentence(result: Result) -> str:
    return (
        f"After scoring, the saved classifier was fitted again with the "
        f"{pluralize(result.details['n_refitted'], 'test label')} too, so those cannot score it."
    )


def without_labels(
    own: PerSampleScores, baselines: Mapping[str, PerSampleScores], are_held_out: bool, why: str
) -> Verdict:
    """Judges an encoder by how well it matches views."""
    which = "that it never trained on" if are_held_out else "that it may have trained on"
    sentences = [
        f"Shown a cropped and recoloured copy of one of {len(own.rows):,} images {which}, the "
        f"encoder picks out another such copy of the same image {own.values.mean():.1f}% of the "
        f"time. {_baselines_give(baselines, '{:.1f}%', _BASELINES)}",
        "That is the task it trained on. Only labels can show whether it helps with yours, and "
        f"this report could use none: {why}",
    ]
    sign = min(paired_gap(own, theirs).sign for theirs in baselines.values())
    verdict = _by_sign(sign, sentences)
    return verdict._replace(title="Pretraining learnt its task.") if sign > 0 else verdict


def without_its_start(found: Verdict) -> Verdict:
    """The verdict on a run that began from weights which are not to be had."""
    caution = "The weights that this run started from are not at hand, and may account for it all."
    title = "It is not known whether pretraining helped."
    return found._replace(tone="unclear", title=title, sentences=[*found.sentences[:1], caution])


def advice(curves: Mapping[str, Sequence[Result]]) -> str:
    """At each number of labels, the first of the named encoders that none is shown to beat."""
    picks = []
    for results in zip(*curves.values(), strict=True):
        unbeaten = (
            name
            for name, own in zip(curves, results, strict=True)
            if all(other.gap_to(own).sign <= 0 for other in results)
        )
        picks.append((next(unbeaten), results[0].n_train))
    spans = [(name, [count for _, count in run]) for name, run in groupby(picks, lambda p: p[0])]
    phrases = [f"{name} with {_span(counts)} labels" for name, counts in spans]
    if [name for name, _ in spans] == list(curves)[:1]:
        return f"Use {phrases[0]}: neither this encoder nor the two joined is clearly better."
    return f"Use {', '.join(phrases[:-1])}{', and ' * (len(phrases) > 1)}{phrases[-1]}."


def _with_caveats(found: Verdict, result: Result) -> Verdict:
    """No comparison counts for anything until the score is above chance."""
    if not result.beats_guessing:
        title = f"It is not clearly better than always answering {result.task.constant_answer}."
        found = found._replace(tone="bad", title=title)
    recalls = [result.recalls] if result.leads_with_recall else []
    return found._replace(caveats=result.caveats, sentences=[*recalls, *found.sentences])


def _account(subject: str, result: Result) -> str:
    task, majority = result.task, result.baselines[MAJORITY]
    interval = " (95% interval: {:.1f} to {:.1f})".format(*x) if (x := result.interval) else ""
    error = f" It is off by {result.metrics['mae']:.3g} on average." if not task.classes else ""
    return (
        f"{subject} has a test {task.main_metric_title} of {task.score_format.format(result.score)}"
        f"{interval} on {pluralize(result.n_test, result.unit[:-1])}, where always answering "
        f"{task.constant_answer} gives {task.score_format.format(majority.score)}.{error}"
    )


def _reliability(result: Result) -> list[str]:
    sentences = []
    if (groups := result.per_sample.groups) is not None:
        sentences.append(f"The intervals allow for the test images' {len(set(groups)):,} groups.")
    if "decision" in result.details:
        sentences.append("Its confidence leans to the favoured classes, so it is no probability.")
    elif (off := result.metrics.get("calibration_error")) is not None:
        sentences.append(f"Its confidence is off by {off:.1f} points (the calibration error).")
    return sentences


def _names(result: Result) -> dict[str, str]:
    named = {key: x.details["name"] for key, x in result.baselines.items() if "name" in x.details}
    return _BASELINES | named


def _span(counts: list[int]) -> str:
    return f"{counts[0]:,}" + f" to {counts[-1]:,}" * (len(counts) > 1)


def _against_the_best(result: Result) -> tuple[str, Gap]:
    gaps = {key: result.gap_to(each) for key, each in result.baselines.items() if key != MAJORITY}
    return min(gaps.items(), key=lambda item: (item[1].sign, item[1].mean))


def _baselines_give(
    baselines: Mapping[str, PerSampleScores], form: str, names: Mapping[str, str]
) -> str:
    scores = (f"{form.format(x.values.mean())} for {names[key]}" for key, x in baselines.items())
    return f"It is {' and '.join(scores)}."


def _gap_is(gap: Gap, task: Task) -> str:
    mean, low, high = map(task.gap_format.format, gap)
    return f"the gap is {mean} (95% interval: {low.removesuffix(' points')} to {high})"


def _by_sign(sign: int, sentences: list[str]) -> Verdict:
    if sign > 0:
        return Verdict("good", "Pretraining helped.", sentences)
    if sign < 0:
        return Verdict("bad", "Pretraining did not help.", [*sentences, _REMEDY])
    unclear = "The gap to the best baseline is small enough to be chance."
    title = "Pretraining made no clear difference."
    return Verdict("unclear", title, [*sentences, unclear, _REMEDY])
