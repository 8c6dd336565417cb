"""A student's report: how it stands beside its teacher, and where it goes wrong."""

from pathlib import Path

from feature_eval.core.classifier import Classifier
from feature_eval.core.eval_data import EvalData
from feature_eval.core.result import Result
from feature_eval.reporting import acting, sections, verdict
from feature_eval.reporting.fit_page import REPORT
from feature_eval.reporting.markup import page, section, table, tag
from simclr.data.image_set import ImageSet
from simclr.io.files import write_text


def comparison_table(student: Result, teacher: Result) -> list[list[str]]:
    rows = (
        [
            name,
            result.task.score_format.format(result.score),
            f"{result.n_test:,}",
            f"{result.details['megabytes']:,.1f}",
            f"{result.details['images_per_second']:,.0f}",
        ]
        for name, result in {"student": student, "teacher": teacher}.items()
    )
    return [["", student.task.main_metric_title, "test images", "MB", "images/s"], *rows]


def write_student_page(
    out: Path,
    result: Result,
    teacher: Result,
    data: EvalData,
    images: ImageSet,
    student: Classifier,
) -> None:
    title, (header, *rows) = f"Student report: {out.name}", comparison_table(result, teacher)
    targets = data.targets[data.test]
    text = page(
        title,
        tag("h1", title),
        sections.verdict(verdict.on_student(result, teacher)),
        section(
            "teacher",
            "Beside its teacher",
            f"The student is {result.details['name']}. It learnt from the teacher's answers on "
            f"{result.n_train:,} images, and the two agree on "
            f"{result.details['agreement']:.1f}% of the test images. Speeds leave decoding out.",
            table(header, rows),
        ),
        acting.recall(result, targets),
        acting.review(result, targets),
        sections.mistakes(images, data, result, student),
        sections.usage(out),
    )
    write_text(out / REPORT, text)
