"""Writes and prints the outcome of an evaluation."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from simclr._console import command, notice, say, table, warn
from simclr._errors import UserError
from simclr._files import atomic, refuse_existing, write_json
from simclr._models.weights import Weights
from simclr._runs.run_folder import RunFolder
from simclr._tensor_files import FORMAT

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RESULTS = "results.json"
BASELINE_NAMES = {
    "start": "starting weights",
    "random": "untrained network",
    "pixels": "raw pixels",
}
_CUT = (("n_train", "labels"), ("n_test", "tested"))
_MOST_NAMED, _MOST_NUMBERED = 40, 16  # classes in the picture


def check_out(folder: Path | None, names: Iterable[str]) -> None:
    if folder and folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give --out a folder.")
    if folder and RunFolder(folder).environment.exists():
        raise UserError(f"{folder} holds a training run. Give --out another folder, or one in it.")
    for name in names:
        if folder:
            refuse_existing(folder / name)


def write_results(folder: Path, results: Mapping[str, Any]) -> dict[str, Any]:
    if "confusion" in results:
        with atomic(folder / "confusion.png") as draft:
            save_figure(confusion_figure(results["confusion"], results["classes"]), draft)
    content = {**FORMAT, **results, "out": str(folder)}
    write_json(folder / RESULTS, content)
    return content


def save_figure(figure: "Figure", file: Any) -> None:
    import warnings

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
        figure.savefig(file, format="png", dpi=130, bbox_inches="tight")


def plain_label(name: str) -> str:
    """What matplotlib takes as plain text."""
    return name.encode("utf-8", "replace").decode().replace("$", r"\$")


def short_label(name: str) -> str:
    """A class name that fits on a chart."""
    return plain_label(name if len(name) <= 22 else f"{name[:20]}…")


def confusion_figure(confusion: list[list[int]], classes: list[str]) -> "Figure":
    from matplotlib.figure import Figure

    counts, side = np.array(confusion), min(9, 3 + 0.28 * len(classes))
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    figure = Figure((side, side))
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted", ylabel="true")
    if len(classes) <= _MOST_NAMED:
        names = list(map(short_label, classes))
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
        axes.set_yticks(range(len(names)), names)
    for (row, column), count in np.ndenumerate(counts) if len(classes) <= _MOST_NUMBERED else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(count or ""), ha="center", va="center", color=colour, size=8)
    return figure


def name_with_size(name: str, weights: Weights) -> str:
    shapes = (each.preprocessing.input_shape for each in weights.parts or [weights])
    sizes = (f"{height}" + f" x {width}" * (width != height) for height, width, _ in shapes)
    return f"{name} at {' + '.join(sizes)} px"


def say_scores(title: str, rows: Iterable[tuple[str, Mapping[str, Any]]]) -> None:
    """A line for each named result, with its baselines under it."""
    lines: list[tuple[str, Mapping[str, Any]]] = []
    for name, results in rows:
        lines.append((name, results))
        for key, baseline in results.get("baselines", {}).items():
            cuts = [f"{baseline[n]:,} {what}" for n, what in _CUT if baseline[n] < results[n]]
            cut = f" ({', '.join(cuts)})" if cuts else ""
            lines.append((f"  {BASELINE_NAMES[key]}{cut}", baseline))
    first = lines[0][1]
    columns = [key for key in _COLUMNS if key in first]
    cells = [[name, *(_cell(results, key) for key in columns)] for name, results in lines]
    trained = f"{first['n_train']:,} training and " if first["n_train"] else ""
    draws = f"; mean ± deviation of {len(first['repeats'])} draws" if "repeats" in first else ""
    unit = "groups" if first.get("level") == "group" else "images"
    say(f"{title}, on {trained}{first['n_test']:,} test {unit}{draws}")
    say(table([["", *(_COLUMNS[key] for key in columns)], *cells]))
    for name, results in lines:
        if seen := results.get("n_test_pretrained"):
            notice(f"{name} was pretrained, without labels, on {seen:,} of the test images")
    if alike := max(results.get("n_test_near_copies") or 0 for _, results in lines):
        warn(near_copies_note(alike))


def near_copies_note(count: int) -> str:
    return (
        f"at least {count:,} test images look like near-copies of training images, which flatters "
        "the score. feature_eval.similar lists the pairs"
    )


def say_how_to_predict(folder: Path, *settings: str) -> None:
    words = ("--ckpt", folder, "--data", "NEW_IMAGES", "--out", "predictions.csv", *settings)
    say(f"To label images: {command('python', '-m', 'feature_eval.predict', *words)}")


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
}


def _cell(results: Mapping[str, Any], key: str) -> str:
    if key not in results:
        return ""
    if key == "top1_interval":
        return "{:.1f} to {:.1f}".format(*results[key])
    form = ".4g" if key in ("auroc", "mae", "rmse", "r2") else ".2f"
    spread = f" ± {results[f'{key}_std']:{form}}" if f"{key}_std" in results else ""
    return f"{results[key]:{form}}{spread}"
