"""Each section of the report: a title, a plain explanation, and the evidence."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from feature_eval.analysis.heat_maps import Explainer
from feature_eval.core.classifier import Classifier
from feature_eval.core.eval_data import EvalData
from feature_eval.core.output import MOST_NAMED, baseline_name, confusion_figure, predict_command
from feature_eval.core.result import MAJORITY, Result, name_with_size
from feature_eval.core.tasks.task import Task
from feature_eval.reporting import charts
from feature_eval.reporting.comparison import Compared
from feature_eval.reporting.markup import Html, chart, picture, section, table, tag, tiles
from feature_eval.reporting.survey import Survey
from feature_eval.reporting.verdict import Verdict
from simclr.augment.views import ViewMaker
from simclr.config.layers import from_python, load_settings
from simclr.config.schema import PretrainSettings, ResolvedAugment
from simclr.data.image_set import ImageSet, sample
from simclr.engine.logs import read_metrics
from simclr.io.console import command
from simclr.io.files import read_text, unused_path
from simclr.models.weights import Weights
from simclr.training.inputs import EncoderSource
from simclr.training.thumbnails import view_grid

_QUERIES, _PAIRS, _TILES, _MISTAKES, _CLASSES = 6, 8, 18, 9, 20
_PRETRAINING_KEY = "loss.temperature"
NOTHING = Html()


def verdict(found: Verdict) -> Html:
    caveats = [tag("ul", *(tag("li", each) for each in found.caveats))] if found.caveats else []
    advice = [tag("p", tag("strong", found.advice))] if found.advice else []
    content = [*caveats, *(tag("p", sentence) for sentence in found.sentences), *advice]
    return tag("section", tag("h2", found.title), *content, id="verdict", class_=found.tone)


def label_curve(curve: Sequence[Result], compared: Sequence[Compared], weights: Weights) -> Html:
    lines = {name_with_size("this encoder", weights): list(curve)}
    for key, baseline in curve[0].baselines.items():
        if key != MAJORITY:
            lines[baseline_name(key, baseline)] = [result.baselines[key] for result in curve]
    content = _scores_by_labels(lines, "The test score against the number of labels")
    if compared:
        last = compared[0].curve[-1]
        lines = {
            name_with_size(each.name, each.weights): each.curve
            for each in sorted(compared, key=lambda each: each.weights is not weights)
        }
        content += [
            tag("h3", "Beside a public encoder"),
            tag(
                "p",
                f"All three are scored on the same {last.n_test:,} test images, with up to "
                f"{last.n_train:,} labels. The advice above is the simplest of them that no "
                "other beats by more than chance. To join two, give them as --ckpt a+b.",
            ),
            *_scores_by_labels(lines, "This encoder, a public one, and the two joined"),
        ]
    return section(
        "labels",
        "How many labels do you need?",
        "The score on the test images, as the linear model gets more labels. Pretraining pays "
        "where the blue line is above the others. Bars show the spread over draws of the labels.",
        *content,
    )


def _scores_by_labels(lines: charts.Lines, description: str) -> list[Html]:
    rows = (
        [f"{row[0].n_train:,}", *(x.task.score_format.format(x.score) for x in row)]
        for row in zip(*lines.values(), strict=True)
    )
    return [chart(charts.by_labels(lines), description), table(["labels", *lines], rows)]


def curves(encoder: EncoderSource) -> Html:
    figure = encoder.run and charts.curves(read_metrics(encoder.run))
    if not figure:
        return NOTHING
    return section(
        "curves",
        "How training went",
        "The loss should fall well below chance, and the other curves should end higher than "
        "they began. If they are still moving at the end, a longer run will likely do better.",
        chart(figure, "Curves of the run"),
    )


def views(encoder: EncoderSource, images: ImageSet, rows: np.ndarray) -> Html:
    stated = encoder.weights.settings
    if _PRETRAINING_KEY not in stated or "augment" in stated.get("own_parts", ()):
        return NOTHING
    settings = load_settings(PretrainSettings, [from_python(stated)])
    maker = ViewMaker(
        ResolvedAugment(**dict(settings.augment)), settings.dataset.s, images.preprocessing
    )
    bands = images.preprocessing.input_shape[2]
    return section(
        "views",
        "What it trained on",
        "Each column is an image, above altered views of it. The encoder learns to ignore what "
        "differs within a column, so the views must keep whatever you care about."
        + f" Pictures here show up to three of the {bands} bands."
        * (bands not in (1, 3)),
        picture(view_grid(images, rows, maker, settings.seed), "Images and their views"),
    )


def neighbours(images: ImageSet, survey: Survey, kind: type[Task]) -> Html:
    (task, targets), lines = kind.from_images(images), []
    for at in sample(np.arange(len(survey.rows)), _QUERIES, seed=1):
        rows = [survey.rows[at], *survey.neighbours[at]]
        captions = task.cells(targets[rows]) if task.classes else [""] * len(rows)
        lines.append(tag("div", *tiles(images, rows, captions), class_="tiles query"))
    return section(
        "neighbours",
        "What it finds alike",
        "On the left is a random image, and beside it are the nearest others. They should share "
        "its subject, and not just its colour or background.",
        *lines,
    )


def image_map(images: ImageSet, survey: Survey) -> Html:
    rows, places = survey.map()
    return section(
        "map",
        "A map of the images",
        f"{len(rows):,} images, laid out by t-SNE so that those with similar features lie close. "
        "Clusters mean something; their sizes and the gaps between them do not.",
        chart(charts.image_map(images, rows, places), "A two-dimensional map of the images"),
    )


def mistakes(images: ImageSet, data: EvalData, result: Result, classifier: Classifier) -> Html:
    assert result.outputs is not None
    badness, captions = data.task.mistakes(result.outputs, data.targets[data.test])
    worst = [at for at in badness.argsort(descending=True)[:_MISTAKES].tolist() if badness[at] > 0]
    shown = []
    if worst:
        explainer, rows = Explainer(classifier), data.test[worst]
        maps = [explainer.picture(images.manifest.reader, row) for row in rows.tolist()]
        shown = tiles(images, rows, [captions[at] for at in worst], maps)
    by_class, explanation = NOTHING, ""
    if "confusion" in result.tables and data.task.width <= MOST_NAMED:
        figure = confusion_figure(result)
        by_class = chart(figure, "Confusion matrix")
        explanation = (
            "Each row of the matrix is a true class, and shows what its test images were called. "
        )
    elif "per_class" in result.tables:
        by_class = _hardest_classes(result.tables["per_class"])
        explanation = "The table has the hardest classes first. "
    return section(
        "mistakes",
        "Where it goes wrong",
        explanation
        + (
            "The pictures are the worst mistakes, each beside a heat map of where the answer came "
            "from. Some may be wrong labels."
            if worst
            else "It made no mistakes."
        ),
        by_class,
        tag("div", *shown, class_="tiles"),
    )


def oddities(images: ImageSet, survey: Survey) -> Html:
    splits, digests = images.splits.named(), images.store.facts["digest"]
    everything = np.concatenate(list(splits.values()))
    copies = len(everything) - len(np.unique(digests[everything]))

    def caption(row: int) -> str:
        return next(name for name, rows in splits.items() if row in rows) * (len(splits) > 1)

    pairs = []
    for first, second, similarity in survey.closest_pairs(_PAIRS):
        likeness = "same file" if digests[first] == digests[second] else f"{similarity:.1%} alike"
        captions = [f"{likeness}\n{caption(first)}", caption(second)]
        pairs.append(tag("div", *tiles(images, [first, second], captions), class_="pair"))
    lonely = survey.loneliest(min(_TILES, max(1, len(survey.rows) // 4)))
    searched = (
        "all of them"
        if len(survey.rows) == len(everything)
        else f"a sample of {len(survey.rows):,}"
    )
    return Html(
        section(
            "duplicates",
            "Near-duplicates",
            f"Exact copies of another image: {copies:,} of {len(everything):,}. Below are "
            f"the most alike pairs in {searched}. Copies on both sides of a test split make scores "
            "look better than they are.",
            tag("div", *pairs, class_="tiles"),
        )
        + section(
            "outliers",
            "Outliers",
            "These are the least like any others. Look for blank, broken or misplaced files.",
            tag("div", *tiles(images, lonely, list(map(caption, lonely))), class_="tiles"),
        )
    )


def settings(encoder: EncoderSource, images: ImageSet) -> Html:
    weights, run, content = encoder.weights, encoder.run, []
    counts = ", ".join(f"{len(rows):,} {name}" for name, rows in images.splits.named().items())
    facts = f"{weights.architecture}. Input: {weights.preprocessing}. Images: {counts}."
    if run and run.config.is_file() and _is_repeatable(weights.settings):
        config = run.config.resolve()
        words = ("--config", config, "--out", unused_path(config.parent))
        content += [
            tag("p", "This repeats the run:"),
            tag("pre", command("python", "-m", "simclr", *words)),
        ]
    if weights.settings:
        rows = (
            [key, value if isinstance(value, str) else json.dumps(value)]
            for key, value in weights.settings.items()
        )
        content.append(
            tag("details", tag("summary", "All settings"), table(["setting", "value"], rows))
        )
    if run and run.environment.is_file():
        machine = tag("pre", read_text(run.environment))
        content.append(tag("details", tag("summary", "The machine and the first command"), machine))
    return section("settings", "Settings", facts, *content)


def usage(out: Path) -> Html:
    return section("next", "Using it", "This labels new images:", tag("pre", predict_command(out)))


def _is_repeatable(stated: Mapping[str, Any]) -> bool:
    return _PRETRAINING_KEY in stated and not stated.get("own_parts")


def _hardest_classes(per_class: Mapping[str, Mapping[str, Any]]) -> Html:
    judged = [(name, rates) for name, rates in per_class.items() if rates["n"]]
    rows = (
        [name, f"{rates['n']:,}", *(f"{rates[key]:.1f}" for key in ("precision", "recall", "f1"))]
        for name, rates in sorted(judged, key=lambda item: item[1]["f1"])[:_CLASSES]
    )
    return table(["class", "test images", "precision, %", "recall, %", "F1, %"], rows)
