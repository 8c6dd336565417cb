"""The report's charts."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnnotationBbox, OffsetImage
from matplotlib.ticker import StrMethodFormatter

from feature_eval.core.output import plain_label, short_label
from feature_eval.core.result import Result
from simclr.data.image_set import ImageSet
from simclr.training.thumbnails import thumbnails

Lines = Mapping[str, Sequence[Result]]  # results with ever more labels, by name
BLUE, ORANGE, _GREY = "#2563eb", "#ea580c", "#6b7280"
_PANELS = {
    "Loss (lower is better)": {
        "train_loss": ("training", BLUE, "-"),
        "chance_loss": ("training chance", BLUE, "--"),
        "validation_loss": ("validation", ORANGE, "o-"),
        "validation_chance_loss": ("validation chance", ORANGE, "_--"),
    },
    "Views matched, %": {"contrastive_top1": ("", BLUE, "-")},
    "Variety of the features (rank)": {"effective_rank": ("", ORANGE, "o-")},
    "Validation kNN accuracy, %": {"knn_top1": ("", ORANGE, "o-")},
}
_MAP_CELLS, _MOST_COLOURS = 16, 20


def curves(metrics: Sequence[Mapping[str, float]]) -> Figure | None:
    logged = {name for line in metrics for name in line}
    panels = {title: lines for title, lines in _PANELS.items() if logged & lines.keys()}
    if not panels:
        return None
    figure = Figure((3.1 * len(panels), 2.8), layout="constrained")
    for number, (title, lines) in enumerate(panels.items(), 1):
        axes = plain_axes(figure.add_subplot(1, len(panels), number))
        for name, (label, colour, style) in lines.items():
            if points := [
                (line["step"], line[name]) for line in metrics if line.get(name) is not None
            ]:
                shown = ".-" if len(points) == 1 and style == "-" else style
                axes.plot(
                    *zip(*points, strict=True), shown, color=colour, label=label, markersize=4
                )
        axes.set_title(title, size=11)
        axes.set_xlabel("step")
        axes.set_xlim(left=0)
        if len(lines) > 1:
            axes.legend(frameon=False)
    return figure


def by_labels(lines: Lines) -> Figure:
    first, figure = next(iter(lines.values())), Figure((6.4, 3.4))
    task = first[0].task
    axes = plain_axes(figure.subplots())
    for (name, points), colour in zip(lines.items(), (BLUE, ORANGE, _GREY), strict=True):
        counts, values = [x.n_train for x in points], [x.score for x in points]
        spreads = [point.metrics.get(f"{task.main_metric}_std", 0) for point in points]
        axes.errorbar(
            counts, values, spreads, fmt="o-", color=colour, label=plain_label(name), capsize=3
        )
    axes.set(xscale="log", xlabel="labelled training images")
    axes.set_ylabel(f"test {task.main_metric_title}" + ", %" * (task.best_score == 100))
    axes.set_xticks([result.n_train for result in first])
    axes.minorticks_off()
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.legend(frameon=False)
    return figure


def image_map(images: ImageSet, rows: np.ndarray, places: np.ndarray) -> Figure:
    """Thumbnails where the images fall, and beside them the classes, if there are few enough."""
    has_colours = 0 < len(images.classes) <= _MOST_COLOURS
    figure = Figure(
        (11.5 if has_colours else 7.5, 5.2 if has_colours else 7.5), layout="constrained"
    )
    panels = figure.subplots(1, 1 + has_colours, squeeze=False)[0]
    places = (places - places.min(axis=0)) / np.ptp(places, axis=0).clip(min=1e-9)
    cells, first = np.unique((places * (_MAP_CELLS - 1)).round(), axis=0, return_index=True)
    pictures = thumbnails(images, rows[first], 48).permute(0, 2, 3, 1).numpy()
    for cell, picture in zip(cells / (_MAP_CELLS - 1), pictures, strict=True):
        tile = OffsetImage(picture, zoom=0.43 if has_colours else 0.63)
        panels[0].add_artist(AnnotationBbox(tile, tuple(cell), frameon=False))
    if has_colours:
        palette = colormaps["tab10" if len(images.classes) <= 10 else "tab20"]
        labels = images.labels[rows]
        panels[1].scatter(*places[labels < 0].T, s=7, color="lightgrey")
        dots = [
            panels[1].scatter(*places[labels == label].T, s=7, color=palette(label))
            for label in range(len(images.classes))
        ]
        names = [f" {short_label(name)}" for name in images.classes]
        figure.legend(dots, names, loc="outside right center", frameon=False, markerscale=3)
    for axes in panels:
        axes.set(xlim=(-0.04, 1.04), ylim=(-0.04, 1.04))
        axes.axis("off")
    return figure


def plain_axes(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    return axes
