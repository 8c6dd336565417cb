"""A fit's report: how good the classifier is, what it is made of, and where it goes wrong."""

from collections.abc import Mapping
from pathlib import Path

from feature_eval._data import EvalData
from feature_eval._output import name_with_size, predict_command
from feature_eval._report import charts, sections, verdict
from feature_eval._report.markup import Html, chart, page, section, table, tag
from feature_eval._result import Result
from simclr._data.image_set import ImageSet
from simclr._files import write_text
from simclr._models.weights import Weights
from simclr._runs.logs import read_metrics
from simclr._runs.run_folder import RunFolder

REPORT = "report.html"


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
    out: Path, result: Result, data: EvalData, images: ImageSet, encoders: Mapping[str, Weights]
) -> None:
    title, (header, *rows) = f"Classifier report: {out.name}", candidate_table(result)
    trained = [name for name in encoders if (out / name).parent == out and (out / name).is_dir()]
    text = page(
        title,
        tag("h1", title),
        sections.verdict(verdict.on_classifier(result)),
        section(
            "candidates",
            "What was tried",
            f"Each candidate was judged by {result.details['selected_on']}, without the test "
            "images. Those whose loss is too near the least to tell them apart share the weight "
            "in the classifier.",
            table(header, rows),
            tag(
                "p",
                "The own encoder is pretrained from nothing on your images, and the adapted one on "
                "top of the public one. A + lays features side by side, and spread passes the "
                "labels on to similar images first. The encoders: "
                f"{', '.join(name_with_size(*each) for each in encoders.items())}.",
            ),
        ),
        sections.mistakes(images, data, result),
        *(_curves(out, name) for name in trained),
        section(
            "next",
            "Using it",
            "This labels new images:",
            tag("pre", predict_command(out)),
        ),
    )
    write_text(out / REPORT, text)


def _curves(out: Path, name: str) -> Html:
    figure = charts.curves(read_metrics(RunFolder(out / name)))
    if not figure:
        return sections.NOTHING
    explanation = "If the loss is still falling at the end, more minutes will likely do better."
    title = f"How the {name} encoder trained"
    return section(name, title, explanation, chart(figure, f"Curves of the {name} run"))
