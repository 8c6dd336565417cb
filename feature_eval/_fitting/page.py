"""A fit's report: how good the classifier is, what it is made of, and where it goes wrong."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from feature_eval._fitting.encoders import Encoders
from feature_eval._fitting.material import Material
from feature_eval._probing.paired import difference
from feature_eval._probing.protocol import Outcome
from feature_eval._report import charts, sections, verdict
from feature_eval._report.markup import Html, chart, page, section, table, tag
from feature_eval._shared.results import name_with_size
from feature_eval._tasks import Task
from simclr._console import command
from simclr._files import write_text
from simclr._runs.logs import read_metrics
from simclr._runs.run_folder import RunFolder

REPORT = "report.html"
_STANDINGS = {
    1: ("good", "It beats the frozen {}."),
    0: ("unclear", "It is level with the frozen {}."),
    -1: ("bad", "It is behind the frozen {}."),
}


def candidate_table(candidates: Sequence[Mapping[str, Any]], task: Task) -> list[list[str]]:
    rows = (
        [
            each["name"],
            task.headline_format.format(each["validation"]),
            f"{each['loss']:.3g}",
            f"{each['weight']:.0%}" if each["weight"] else "",
            f"{each['seconds']:.0f}",
        ]
        for each in candidates
    )
    return [["candidate", "validation", "loss", "weight", "seconds"], *rows]


def write_page(out: Path, outcome: Outcome, material: Material, encoders: Encoders) -> None:
    labels, title = encoders.labels, f"Classifier report: {out.name}"
    header, *rows = candidate_table(outcome.results["candidates"], labels.task)
    members = [m for m in (*encoders.public, encoders.adapted, encoders.own) if m]
    words = ("--ckpt", out, "--data", "NEW_IMAGES", "--out", "predictions.csv")
    text = page(
        title,
        tag("h1", title),
        sections.verdict(_verdict(outcome, encoders, material.notes)),
        section(
            "candidates",
            "What was tried",
            f"Each candidate was judged by {outcome.results['selected_on']}, without the test "
            "images. Those whose loss is too near the least to tell them apart share the weight "
            "in the classifier.",
            table(header, rows),
            tag(
                "p",
                "The own encoder is pretrained from nothing on your images, and the adapted one on "
                "top of the public one. A + lays features side by side, and spread passes the "
                "labels on to similar images first. The encoders: "
                f"{', '.join(name_with_size(m.name, m.weights) for m in members)}.",
            ),
        ),
        sections.mistakes(material.images, labels, outcome),
        *(_curves(out, member.name) for member in (encoders.adapted, encoders.own) if member),
        section(
            "next",
            "Using it",
            "This labels new images:",
            tag("pre", command("python", "-m", "feature_eval.predict", *words)),
        ),
    )
    write_text(out / REPORT, text)


def _verdict(outcome: Outcome, encoders: Encoders, notes: list[str]) -> verdict.Verdict:
    task, results = encoders.labels.task, outcome.results
    sentences = [f"{task.account(results)} It was fitted on {results['n_train']:,} labels."]
    tone, title = "unclear", "There was no public encoder to compare with."
    if frozen := outcome.baselines.get("start"):
        gap = difference(outcome.marks, frozen, task.full_marks)
        tone, title = _STANDINGS[gap.sign]
        title = title.format(encoders.public[0].name)
        sentences.append(
            f"A probe on the frozen encoder, with the same labels, gives "
            f"{task.headline_format.format(frozen.values.mean())}, so "
            f"{verdict.gap_is(gap, task.gap_format)}."
        )
    sentences += verdict.cautions(outcome)
    return verdict.Verdict(tone, title, [*sentences, *(f"Note: {note}" for note in notes)])


def _curves(out: Path, name: str) -> Html:
    figure = charts.curves(read_metrics(RunFolder(out / name)))
    if not figure:
        return sections.NOTHING
    explanation = "If the loss is still falling at the end, more minutes will likely do better."
    title = f"How the {name} encoder trained"
    return section(name, title, explanation, chart(figure, f"Curves of the {name} run"))
