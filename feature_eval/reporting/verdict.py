"""Writes the verdict at the top of a report: whether training helped, and which encoder to use."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from feature_eval.core.result import MAJORITY, Result
from feature_eval.core.tasks.metrics import PerSampleScores, paired_gap
from simclr.io.console import pluralize

_BASELINE_NAMES = {
    "start": "the weights that it started from",
    "random": "the untrained network",
    "pixels": "raw pixels",
}
_TONES = {1: "good", 0: "unclear", -1: "bad"}  # by the sign of a difference; 0 is within noise
_FAR_AHEAD = 0.05  # of the best possible score
_REMEDY = "Train for longer, add images, and check that the views below preserve what matters."


class Verdict(NamedTuple):
    """The top of a report."""

    tone: str  # good, unclear or bad
    title: str
    sentences: list[str]
    caveats: Sequence[str] = ()
    advice: str = ""  # which encoder to use


def on_pretraining(curve: Sequence[Result], name: str) -> Verdict:
    """Judges an encoder by its probes. `curve` holds them in order of the number of labels."""
    result, form = curve[-1], curve[-1].task.score_format.format
    baselines, (best_name, best) = _baselines(result), _best_baseline(result)
    scores = " and ".join(f"{form(each.score)} with {key}" for key, each in baselines.items())
    sentences = [
        f"{_score(f'A linear probe on {name}', result)} The same probe scores {scores}.",
        f"Compared with {best_name}, {_difference(result, best)}.",
    ]
    if len(curve) > 1:
        its_name, its_best = _best_baseline(few := curve[-2])
        sentences.append(
            f"With only {few.n_train:,} labels, the probe scores {form(few.score)}. Compared with "
            f"{its_name}, {_difference(few, its_best)}."
        )
    sentences += [
        f"The probe on {key} had only {each.n_train:,} of the {result.n_train:,} labels, which "
        "favours your encoder a little."
        for key, each in baselines.items()
        if each.n_train < result.n_train
    ]
    verdict = _pretraining_verdict(result.gap_to(best).sign, sentences + _reliability(result))
    return _with_caveats(verdict, result)


def on_classifier(result: Result) -> Verdict:
    """Judges a fit against a linear probe on the best frozen encoder that it tried."""
    form, tone = result.task.score_format.format, "unclear"
    comparison = "There was no public encoder to compare it with."
    if frozen := result.baselines.get("start"):
        sign, labels = result.gap_to(frozen).sign, "the same labels"
        relation = {1: "better than", 0: "about as good as", -1: "worse than"}[sign]
        tone, name = _TONES[sign], frozen.details["name"]
        if frozen.n_train < result.n_train:
            labels = f"the {frozen.n_train:,} labels that there was time to embed"
            tone, name = "unclear", f"{name}, which had fewer labels"
        tested = (
            f" on {frozen.n_test:,} of the test images" if frozen.n_test < result.n_test else ""
        )
        comparison = (
            f"That is {relation} the best ready-made alternative that was tried, {name}. A linear "
            f"probe on it, with {labels}, scores {form(frozen.score)}{tested}. On the same images, "
            f"{_difference(result, frozen)}."
        )
    score = f"{_score('The classifier', result)} It was trained on {result.n_train:,} labels."
    sentences = [comparison, *on_larger_model(result), score, *_reliability(result)]
    if result.details["n_refitted"]:
        sentences.append(refit_sentence(result))
    return _with_caveats(Verdict(tone, headline(result), sentences), result)


def headline(result: Result) -> str:
    """A fit's score, size and speed."""
    task, score = result.task, result.task.score_format.format(result.score)
    how_good = f"has a test {task.main_metric_title} of {score}"
    if task.main_metric == "top1":
        how_good = f"is right on {score} of the test images"
    return f"The classifier {how_good}. It {_cost(result.details)} on this machine."


def on_larger_model(result: Result) -> list[str]:
    """What the larger model would have gained, if a smaller one was preferred to it."""
    if not (larger := result.details["larger_model"]) or larger["gain"] <= 0:
        return []
    gain = result.task.gap_format.format(larger["gain"])
    return [
        f"A larger model, {larger['name']}, would gain an estimated {gain}. The labels cannot "
        f"confirm that gain, so it was not kept. It {_cost(larger)}."
    ]


def _cost(figures: Mapping[str, Any]) -> str:
    size, speed = (
        f"{x:,.0f}" if x >= 10 else f"{x:.2g}"
        for x in (figures["megabytes"], figures["images_per_second"])
    )
    return f"takes {size} MB, and labels {speed} images a second"


def on_student(result: Result, teacher: Result) -> Verdict:
    """Judges a student against its teacher."""
    is_worse, speedup = result.gap_to(teacher).sign < 0, result.details["speedup"]
    tone, relation = ("unclear", "scores below") if is_worse else ("good", "keeps up with")
    title = f"The student {relation} its teacher, at {speedup:.1f} times the speed."
    scores = (
        f"{_score('The student', result)} The teacher scores "
        f"{result.task.score_format.format(teacher.score)}, so {_difference(result, teacher)}."
    )
    return _with_caveats(Verdict(tone, title, [scores, *_reliability(result)]), result)


def refit_sentence(result: Result) -> str:
    """Explains that the saved classifier has seen the test labels."""
    labels = pluralize(result.details["n_refitted"], "test label")
    return (
        f"After scoring, the saved classifier was fitted again with the {labels} included, so "
        "those images can no longer be used to test it."
    )


def on_view_matching(
    own: PerSampleScores, baselines: Mapping[str, PerSampleScores], are_held_out: bool, why: str
) -> Verdict:
    """Judges an encoder without labels. `why` says why none could be used."""
    seen = "never trained on" if are_held_out else "may have trained on"
    scores = (f"{x.values.mean():.1f}% with {_BASELINE_NAMES[key]}" for key, x in baselines.items())
    sentences = [
        f"Given two augmented views of each of {len(own.rows):,} images that it {seen}, the "
        f"encoder matches {own.values.mean():.1f}% of the pairs. The rate is "
        f"{' and '.join(scores)}.",
        "Matching views is the pretraining task. Only labels can show whether the encoder helps "
        f"with your task, and this report could not use any: {why}",
    ]
    sign = min(paired_gap(own, theirs).sign for theirs in baselines.values())
    verdict = _pretraining_verdict(sign, sentences)
    return verdict._replace(title="The encoder learnt to match views.") if sign > 0 else verdict


def without_initial_weights(verdict: Verdict) -> Verdict:
    """Withdraws the verdict on a run whose initial weights are not available as a baseline."""
    caution = "The run's initial weights are not available, and they may explain the whole score."
    title = "It is not known whether pretraining helped."
    return verdict._replace(tone="unclear", title=title, sentences=[verdict.sentences[0], caution])


def behind_public(
    verdict: Verdict, own: Result, public: Result, name: str, was_taught: bool
) -> Verdict:
    """Leads with both scores if the public encoder `name` is far ahead, on the same labels."""
    gap, form = public.gap_to(own), own.task.score_format.format
    if gap.sign <= 0 or gap.mean < _FAR_AHEAD * own.task.best_score:
        return verdict
    how = "for longer" if was_taught else "with it as the teacher (--config teacher)"
    title = (
        f"{name[0].upper()}{name[1:]} scores {form(public.score)} and your encoder "
        f"{form(own.score)}, so use it, or pretrain {how}."
    )
    first, *others = verdict.sentences
    return verdict._replace(
        tone="bad", title=title, sentences=[f"{verdict.title} {first}", *others]
    )


def advice(curves: Mapping[str, Sequence[Result]]) -> str:
    """Recommends, for each number of labels, the first encoder that no other clearly beats."""
    choices, phrases = [], []
    for results in zip(*curves.values(), strict=True):
        named = dict(zip(curves, results, strict=True))
        unbeaten = (x for x in named if all(other.gap_to(named[x]).sign <= 0 for other in results))
        choices.append((next(unbeaten), f"{results[0].n_train:,}"))
    for name, group in groupby(choices, key=lambda choice: choice[0]):
        first, *later = (count for _, count in group)
        phrases.append(f"{name} with {' to '.join([first, *later[-1:]])} labels")
    scores = (f"{name} scores {x.task.score_format.format(x.score)}" for name, x in named.items())
    return f"With {results[0].n_train:,} labels, {_listed([*scores])}. Use {_listed(phrases)}."


def _listed(phrases: list[str]) -> str:
    return f"{', '.join(phrases[:-1])}, and {phrases[-1]}" if len(phrases) > 1 else phrases[0]


def _pretraining_verdict(sign: int, sentences: list[str]) -> Verdict:
    title, remarks = {
        1: ("helped", []),
        0: ("made no clear difference", ["The gap to the best baseline may be chance.", _REMEDY]),
        -1: ("did not help", [_REMEDY]),
    }[sign]
    return Verdict(_TONES[sign], f"Pretraining {title}.", sentences + remarks)


def _with_caveats(verdict: Verdict, result: Result) -> Verdict:
    """Adds the result's caveats and recalls. A score at chance level overrides the verdict."""
    if not result.beats_guessing:
        title = f"The score is not clearly above always answering {result.task.constant_answer}."
        verdict = verdict._replace(tone="bad", title=title)
    recalls = [result.recalls] if result.leads_with_recall else []
    return verdict._replace(caveats=result.caveats, sentences=[*recalls, *verdict.sentences])


def _score(subject: str, result: Result) -> str:
    task, form = result.task, result.task.score_format.format
    interval = " (95% interval: {:.1f} to {:.1f})".format(*x) if (x := result.interval) else ""
    error = "" if task.classes else f" The mean absolute error is {result.metrics['mae']:.3g}."
    return (
        f"{subject} has a test {task.main_metric_title} of {form(result.score)}{interval} on "
        f"{pluralize(result.n_test, result.unit[:-1])}, while always answering "
        f"{task.constant_answer} gives {form(result.baselines[MAJORITY].score)}.{error}"
    )


def _difference(result: Result, other: Result) -> str:
    mean, low, high = map(result.task.gap_format.format, result.gap_to(other))
    return f"the difference is {mean} (95% interval: {low.removesuffix(' points')} to {high})"


def _reliability(result: Result) -> list[str]:
    sentences = []
    if (groups := result.per_sample.groups) is not None:
        sentences.append(f"The intervals treat the test images as {len(set(groups)):,} groups.")
    if "decision" in result.details:
        sentences.append("Confidences are shifted to favour some classes, and are not calibrated.")
    elif (error := result.metrics.get("calibration_error")) is not None:
        sentences.append(f"The expected calibration error is {error:.1f} points.")
    return sentences


def _baselines(result: Result) -> dict[str, Result]:
    """Returns the probed baselines, by the names that a sentence uses."""
    probed = {key: each for key, each in result.baselines.items() if key != MAJORITY}
    return {each.details.get("name") or _BASELINE_NAMES[key]: each for key, each in probed.items()}


def _best_baseline(result: Result) -> tuple[str, Result]:
    baselines = _baselines(result)
    gaps = {name: result.gap_to(each) for name, each in baselines.items()}
    name = min(gaps, key=lambda name: (gaps[name].sign, gaps[name].mean))
    return name, baselines[name]
