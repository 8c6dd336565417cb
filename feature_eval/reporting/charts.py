"""Draws the charts of the reports with matplotlib."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnnotationBbox, OffsetImage

from feature_eval.core.output import plain_label, short_label
from feature_eval.core.result import Result
from simclr.data import ImageSet
from simclr.io.run_folder import RunFolder, read_metrics
from simclr.training import make_thumbnails

_BLUE, _ORANGE, _GREY = "#2563eb", "#ea580c", "#6b7280"
# The panels of the training curves: {title: {metric: (legend, colour, line style)}}.
_PANELS = {
    "Loss (lower is better)": {
        "train_loss": ("training", _BLUE, "-"),
        "chance_loss": ("training chance", _BLUE, "--"),
        "validation_loss": ("validation", _ORANGE, "o-"),
        "validation_chance_loss": ("validation chance", _ORANGE, "_--"),
    },
    "Views matched, %": {"contrastive_top1": ("", _BLUE, "-")},
    "Effective rank of the features": {"effective_rank": ("", _ORANGE, "o-")},
    "Validation kNN accuracy, %": {"knn_top1": ("", _ORANGE, "o-")},
}
_MAP_GRID, _MAX_COLOURED_CLASSES = 16, 20


def training_curves(run: RunFolder) -> Figure | None:
    """Plots the metrics that a run logged, or returns None if it logged none."""
    metrics = read_metrics(run)
    logged = {name for row in metrics for name in row}
    panels = {title: lines for title, lines in _PANELS.items() if logged & lines.keys()}
    if not panels:
        return None
    figure = Figure((3.1 * len(panels), 2.8), layout="constrained")
    for number, (title, lines) in enumerate(panels.items(), 1):
        axes = _add_axes(figure, 1, len(panels), number, xlabel="step")
        for name, (label, colour, style) in lines.items():
            if points := [(row["step"], row[name]) for row in metrics if row.get(name) is not None]:
                style = ".-" if len(points) == 1 and style == "-" else style
                axes.plot(*np.transpose(points), style, color=colour, label=label, markersize=4)
        axes.set_title(title, size=11)
        axes.set_xlim(left=0)
        if len(lines) > 1:
            axes.legend(frameon=False)
    return figure


def label_curves(curves: Mapping[str, Sequence[Result]]) -> Figure:
    """Plots three named probes' test scores against the number of labels."""
    first, figure = next(iter(curves.values())), Figure((6.4, 3.4))
    task, counts = first[0].task, [result.n_train for result in first]
    ylabel = f"test {task.main_metric_title}{', %' if task.best_score == 100 else ''}"
    axes = _add_axes(figure, xscale="log", xlabel="labelled training images", ylabel=ylabel)
    for (name, results), colour in zip(curves.items(), (_BLUE, _ORANGE, _GREY), strict=True):
        x, y = [each.n_train for each in results], [each.score for each in results]
        errors = [each.metrics.get(f"{task.main_metric}_std", 0) for each in results]
        axes.errorbar(x, y, errors, fmt="o-", color=colour, label=plain_label(name), capsize=3)
    axes.set_xticks(counts, [f"{count:,}" for count in counts])
    axes.minorticks_off()
    axes.legend(frameon=False)
    return figure


def review_curve(is_correct: np.ndarray) -> Figure:
    """Plots the accuracy of what is not reviewed. `is_correct` has the most confident first."""
    figure, kept = Figure((5.6, 3.2)), np.arange(len(is_correct)) + 1
    reviewed, accuracy = 100 - 100 * kept / len(kept), 100 * is_correct.cumsum() / kept
    axes = _add_axes(figure, xlabel="images reviewed, %", ylabel="accuracy on the rest, %")
    axes.plot(reviewed[reviewed <= 95], accuracy[reviewed <= 95], color=_BLUE)  # the rest is noise
    axes.set_xlim(0, 100)
    return figure


def recall_curve(name: str, false_alarms: np.ndarray, recall: np.ndarray, point: int) -> Figure:
    """Plots the ROC curve of the class `name`, and marks the classifier's `point` on it."""
    figure, ylabel = Figure((5.6, 3.2)), plain_label(f"recall of {name}, %")
    axes = _add_axes(figure, xlabel="false alarms, % of the other images", ylabel=ylabel)
    axes.plot(false_alarms, recall, color=_BLUE)
    axes.plot(false_alarms[point], recall[point], "o", color=_ORANGE, label="this classifier")
    axes.legend(frameon=False, loc="lower right")
    return figure


def image_map(images: ImageSet, rows: np.ndarray, points: np.ndarray) -> Figure:
    """Draws thumbnails at 2-D `points`. With few classes, a second panel colours them by class."""
    has_colours = 0 < len(images.classes) <= _MAX_COLOURED_CLASSES
    figure = Figure((11.5, 5.2) if has_colours else (7.5, 7.5), layout="constrained")
    panels = figure.subplots(1, 2 if has_colours else 1, squeeze=False)[0]
    points = (points - points.min(axis=0)) / np.ptp(points, axis=0).clip(min=1e-9)
    cells, first = np.unique((points * (_MAP_GRID - 1)).round(), axis=0, return_index=True)
    pictures = make_thumbnails(images, rows[first], 48).permute(0, 2, 3, 1).numpy()
    for cell, picture in zip(cells / (_MAP_GRID - 1), pictures, strict=True):
        tile = OffsetImage(picture, zoom=0.43 if has_colours else 0.63)
        panels[0].add_artist(AnnotationBbox(tile, tuple(cell), frameon=False))
    if has_colours:
        palette = colormaps["tab10" if len(images.classes) <= 10 else "tab20"]
        labels = images.labels[rows]
        panels[1].scatter(*points[labels < 0].T, s=7, color="lightgrey")
        for label, name in enumerate(images.classes):
            # The space keeps matplotlib from hiding a name that starts with an underscore.
            legend = f" {short_label(name)}"
            panels[1].scatter(*points[labels == label].T, s=7, color=palette(label), label=legend)
        figure.legend(loc="outside right center", frameon=False, markerscale=3)
    for axes in panels:
        axes.set(xlim=(-0.04, 1.04), ylim=(-0.04, 1.04))
        axes.axis("off")
    return figure


def _add_axes(figure: Figure, *position: int, **properties: str) -> Axes:
    axes = figure.add_subplot(*position, **properties)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    return axes
