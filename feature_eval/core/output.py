"""Writes a Result to its folder, and prints it."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from feature_eval.core.result import MAJORITY, Result
from simclr.io.console import command, say, table, warn
from simclr.io.errors import UserError
from simclr.io.files import atomic, write_json
from simclr.io.tensor_files import FORMAT

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RESULTS, CONFUSION = "results.json", "confusion.png"
_BASELINE_NAMES = {
    "start": "starting weights",
    "random": "untrained network",
    "pixels": "raw pixels",
    "probe": "its linear probe",
}
_COLUMNS = {
    "top1": "top-1",
    "top1_interval": "95% interval",
    "top5": "top-5",
    "map": "mAP",
    "f1": "macro F1",
    "micro_f1": "micro F1",
    "balanced_accuracy": "balanced",
    "auroc": "AUROC",
    "calibration_error": "calibration error",
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R2",
    "megabytes": "MB",
    "images_per_second": "images/s",
}
# With more classes than these, the confusion matrix is drawn without names, or without counts.
MAX_NAMED_CLASSES, _MOST_NUMBERED = 40, 16

# Files


def csv_path(out: Path | None) -> Path:
    """Checks that `--out` names a CSV file."""
    if out is None or out.suffix.lower() != ".csv":
        raise UserError(f"--out is {out or 'empty'}. Give it a file that ends with .csv.")
    return out


def save_result(folder: Path, result: Result) -> dict[str, Any]:
    """Writes results.json and confusion.png, and returns the content of results.json."""
    if "confusion" in result.tables:
        with atomic(folder / CONFUSION) as draft:
            save_figure(confusion_figure(result), draft)
    return write_results_json(folder, result.to_json())


def write_results_json(folder: Path, figures: Mapping[str, Any]) -> dict[str, Any]:
    content = {**FORMAT, **figures, "out": str(folder)}
    write_json(folder / RESULTS, content)
    return content


# The terminal


def print_results(title: str, results: Sequence[tuple[str, Result]]) -> None:
    """Prints a table of named results, each above its baselines, and warns of weak scores."""
    first, lines = results[0][1], []
    for name, result in results:
        lines.append((name, result))
        for key, baseline in result.baselines.items():
            if key != MAJORITY:
                label = baseline_name(key, baseline) + _sample_sizes(baseline, result)
                lines.append((f"  {label}", baseline))
    lines.append((f"  {baseline_name(MAJORITY, first)}", first.baselines[MAJORITY]))
    columns = [key for key in _COLUMNS if key in first.figures()]
    cells = [[name, *(_cell(result, key) for key in columns)] for name, result in lines]
    trained = f"{first.n_train:,} training and " if first.n_train else ""
    repeats = first.details.get("repeats")
    draws = f"; mean ± deviation of {len(repeats)} draws" if repeats else ""
    say(f"{title}, on {trained}{first.n_test:,} test {first.unit}{draws}")
    say(table([["", *(_COLUMNS[key] for key in columns)], *cells]))
    if len(results) == 1 and first.leads_with_recall:
        say(first.recalls)
    for name, result in results:
        for doubt in result.doubts:
            warn(f"{name}: {doubt}" if len(results) > 1 else doubt)


def print_how_to_predict(folder: Path, *settings: str) -> None:
    say(f"To label images: {predict_command(folder, *settings)}")


def predict_command(folder: Path, *settings: str) -> str:
    words = ("--ckpt", folder, "--data", "NEW_IMAGES", "--out", "predictions.csv", *settings)
    return command("python", "-m", "feature_eval.predict", *words)


def baseline_name(key: str, baseline: Result) -> str:
    if key == MAJORITY:
        return f"always {baseline.task.constant_answer}"
    return str(baseline.details.get("name") or _BASELINE_NAMES[key])


def _sample_sizes(baseline: Result, result: Result) -> str:
    """The numbers of images of a baseline, if it had fewer than the result."""
    sizes = [f"{baseline.n_train:,} labels"] if baseline.n_train < result.n_train else []
    if baseline.n_test < result.n_test:
        sizes.append(f"{baseline.n_test:,} tested")
    return f" ({', '.join(sizes)})" if sizes else ""


def _cell(result: Result, key: str) -> str:
    if key in result.tables:
        return "{:.1f} to {:.1f}".format(*result.tables[key])
    if key in result.details:
        return f"{result.details[key]:,.{int(result.details[key] < 10)}f}"
    metrics, form = result.metrics, ".4g" if key in ("auroc", "mae", "rmse", "r2") else ".2f"
    spread = f" ± {metrics[f'{key}_std']:{form}}" if f"{key}_std" in metrics else ""
    return f"{metrics[key]:{form}}{spread}" if key in metrics else ""


# Pictures


def save_figure(figure: "Figure", file: Any) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
        figure.savefig(file, format="png", dpi=130, bbox_inches="tight")


def plain_label(name: str) -> str:
    """Escapes a name, so that matplotlib does not read it as mathematics."""
    return name.encode("utf-8", "replace").decode().replace("$", r"\$")


def short_label(name: str) -> str:
    """Shortens a class name to fit on a chart."""
    return plain_label(name if len(name) <= 22 else f"{name[:20]}…")


def confusion_figure(result: Result) -> "Figure":
    from matplotlib.figure import Figure

    classes = result.task.classes
    counts, side = np.array(result.tables["confusion"]), min(9, 3 + 0.28 * len(classes))
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    figure = Figure((side, side))
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted", ylabel="true")
    if len(classes) <= MAX_NAMED_CLASSES:
        names = list(map(short_label, classes))
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
        axes.set_yticks(range(len(names)), names)
    for (row, column), count in np.ndenumerate(counts) if len(classes) <= _MOST_NUMBERED else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(count or ""), ha="center", va="center", color=colour, size=8)
    return figure
