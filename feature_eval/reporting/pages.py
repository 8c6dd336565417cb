"""Writes the three reports from the jinja2 templates, which escape all text that they are given."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure
from PIL import Image

from feature_eval.core.output import predict_command, save_figure
from feature_eval.core.result import Result
from feature_eval.reporting import verdict
from simclr.io.console import pluralize
from simclr.io.files import write_text

REPORT = "report.html"
_CHART_OVERSAMPLING = 1.3  # image pixels for each CSS pixel, which keeps text sharp


def write_page(path: Path, template: str, **variables: Any) -> None:
    """Renders one of the files in templates/ to `path`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("feature_eval.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters.update(
        chart_attributes=_chart_attributes,
        jpeg_uri=_jpeg_uri,
        pluralize=pluralize,
        thousands="{:,}".format,
    )
    write_text(path, environment.get_template(template).render(variables))


def write_student_page(out: Path, result: Result, teacher: Result, errors: dict[str, Any]) -> None:
    """Writes the report that compares a student with its teacher."""
    write_page(
        out / REPORT,
        "student.html",
        title=f"Student report: {out.name}",
        verdict=verdict.on_student(result, teacher),
        comparison=comparison_table(result, teacher),
        predict_command=predict_command(out),
        result=result,
        **errors,
    )


def candidate_table(result: Result) -> list[list[str]]:
    """Returns a header and a row for each candidate of a fit."""
    rows = [["candidate", "validation", "loss", "weight", "seconds"]]
    for each in result.details["candidates"]:
        score = result.task.score_format.format(each["validation"])
        weight = f"{each['weight']:.0%}" if each["weight"] else ""
        rows.append([each["name"], score, f"{each['loss']:.3g}", weight, f"{each['seconds']:.0f}"])
    return rows


def comparison_table(student: Result, teacher: Result) -> list[list[str]]:
    """Returns a header, and the score, size and speed of a student and of its teacher."""
    rows = [["", student.task.main_metric_title, "test images", "MB", "images/s"]]
    for name, result in {"student": student, "teacher": teacher}.items():
        score = result.task.score_format.format(result.score)
        size, speed = result.details["megabytes"], result.details["images_per_second"]
        rows.append([name, score, f"{result.n_test:,}", f"{size:,.1f}", f"{speed:,.0f}"])
    return rows


def _chart_attributes(figure: Figure) -> dict[str, Any]:
    save_figure(figure, file := io.BytesIO())
    width = round(Image.open(file).width / _CHART_OVERSAMPLING)
    return {"src": _data_uri(file, "png"), "width": width}


def _jpeg_uri(picture: Image.Image) -> str:
    picture.save(file := io.BytesIO(), "JPEG", quality=92)
    return _data_uri(file, "jpeg")


def _data_uri(file: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
