"""A fit's report: how good the classifier is, what it is made of, and where it goes wrong."""

from collections.abc import Mapping
from pathlib import Path

from feature_eval.analysis.suspects import Suspect
from feature_eval.core.classifier import Classifier
from feature_eval.core.eval_data import EvalData
from feature_eval.core.result import Result, name_with_size
from feature_eval.reporting import acting, charts, sections, verdict
from feature_eval.reporting.markup import Html, chart, page, section, table, tag
from simclr.data.image_set import ImageSet
from simclr.engine.logs import read_metrics
from simclr.io.files import write_text
from simclr.io.run_folder import RunFolder
from simclr.models.weights import Weights

REPORT = "report.html"
_MEANINGS = {
    "resized": "the first encoder, on the whole image at a smaller size",
    "whole": "the first encoder, on the whole image and not on its centre",
    "own": "pretrained by SimCLR on your images, from nothing",
    "adapted": "the first encoder, with its last block pretrained by SimCLR on your images",
    "tuned": "trained on your labels. Stand-ins that had fewer of them were judged in its place",
}


def candidate_table(result: Result) -> list[list[str]]:
    rows = (
        [
            each["name"],
            result.task.score_format.format(each["validation"]),
            f"{each['loss']:.3g}",
            f"{each['weight']:.0%}" if each["weight"] else "",
            f"{each['seconds']:.0f}",
        ]
        for each in result.details["candidates"]
    )
    return [["candidate", "validation", "loss", "weight", "seconds"], *rows]


def write_fit_page(
    out: Path,
    result: Result,
    data: EvalData,
    images: ImageSet,
    classifier: Classifier,
    suspects: list[Suspect] | None,
    encoders: Mapping[str, Weights],
) -> None:
    """`classifier` is the one that was scored."""
    targets = data.targets[data.test]
    title, (header, *rows) = f"Classifier report: {out.name}", candidate_table(result)
    trained = [name for name in encoders if (out / name).parent == out and (out / name).is_dir()]
    text = page(
        title,
        tag("h1", title),
        sections.verdict(verdict.on_classifier(result)),
        acting.recall(result, targets),
        acting.review(result, targets),
        sections.mistakes(images, data, result, classifier),
        acting.suspects(images, suspects),
        acting.more_labels(result),
        section(
            "candidates",
            "What was tried",
            f"Each candidate was judged by {result.details['selected_on']}, without the test "
            "images. Those that could not be told from the best, or that mend its errors, share "
            "the weight in the classifier.",
            table(header, rows),
            tag("ul", *(tag("li", _described(*each)) for each in encoders.items())),
            tag(
                "p",
                "Four depths adds what an encoder's earlier layers see. Spread first passes the "
                "labels on to similar images that have none.",
            ),
        ),
        *(_curves(out, name) for name in trained),
        sections.usage(out),
    )
    write_text(out / REPORT, text)


def _described(name: str, weights: Weights) -> str:
    return f"{name_with_size(name, weights)}: {_MEANINGS.get(name, 'frozen, as it was given')}."


def _curves(out: Path, name: str) -> Html:
    figure = charts.curves(read_metrics(RunFolder(out / name)))
    if not figure:
        return sections.NOTHING
    explanation = "If the loss is still falling at the end, more minutes will likely do better."
    title = f"How the {name} encoder trained"
    return section(name, title, explanation, chart(figure, f"Curves of the {name} run"))
