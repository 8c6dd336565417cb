"""Computes what the sections of a report show. The functions return variables for the templates."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from torch.nn import functional as F

from feature_eval.analysis.heat_maps import Explainer
from feature_eval.core.classifier import Classifier
from feature_eval.core.decision import class_margins
from feature_eval.core.eval_data import EvalData
from feature_eval.core.output import MAX_NAMED_CLASSES, confusion_figure
from feature_eval.core.result import Result
from feature_eval.core.tasks.kinds import Classification
from feature_eval.core.tasks.task import Task
from feature_eval.probing.run_differences import format_setting
from feature_eval.reporting import charts
from simclr.augment import PairedViews
from simclr.config.layers import from_python, load_settings
from simclr.config.schema import PretrainSettings, ResolvedAugment
from simclr.data import ImageSet, sample
from simclr.features import EncoderFeatures
from simclr.io.console import command, pluralize
from simclr.io.files import read_text, unused_path
from simclr.neighbours import nearest
from simclr.pca import principal_axes
from simclr.training import EncoderSource, make_thumbnails, view_grid

_MAX_SURVEYED, _MAX_MAPPED = 20_000, 1500  # images
_PCA_DIMENSIONS, _NEIGHBOURS = 128, 7
Variables = dict[str, Any]
_TILE_SIDE = 128  # pixels
_MAX_QUERIES, _MAX_PAIRS, _MAX_OUTLIERS, _MAX_MISTAKES, _MAX_CLASSES = 6, 8, 18, 9, 20
_NEIGHBOURS_SHOWN = 6  # with the query, they fill one line of the page
_MIN_IMAGES_FOR_RECALL = 10  # a class with fewer test images gives too coarse a curve
_ACCURACY_GOALS = (95, 99)  # percent
_SIGNIFICANCE = 0.1  # of the one-sided test that a cutoff reaches its goal


class Survey:
    """A sample of the images of all splits, with the nearest neighbours of each."""

    def __init__(self, store: EncoderFeatures) -> None:
        splits = list(store.images.splits.named().values())
        fraction = min(1, _MAX_SURVEYED / sum(map(len, splits)))
        parts = [sample(rows, max(1, int(fraction * len(rows)))) for rows in splits]
        values, rows = store.locate(np.concatenate(parts))
        features = values[rows]
        features = features - features.mean(dim=0)
        features = features @ principal_axes(features, _PCA_DIMENSIONS)[0]
        similarities, found = map(np.asarray, nearest(features, [features], _NEIGHBOURS + 1))
        # Drop each image from its own neighbours. Among exact copies, it need not come first.
        order = np.argsort(found == np.arange(len(rows))[:, None], kind="stable")[:, :-1]
        similarities, found = (np.take_along_axis(x, order, 1) for x in (similarities, found))
        self.rows, self.features = rows, F.normalize(features)
        self.neighbours, self.similarities = rows[found], similarities  # [N, k] rows and cosines
        # Each image's mean distance to its neighbours.
        self.isolation = (features[found] - features[:, None]).norm(dim=2).mean(dim=1).numpy()

    def closest_pairs(self, count: int) -> list[tuple[int, int, float]]:
        """Returns the two rows and the similarity of each of the most similar pairs."""
        pairs: dict[tuple[int, int], float] = {}
        for index in np.argsort(-self.similarities[:, 0], kind="stable")[: 2 * count]:
            first, second = sorted((int(self.rows[index]), int(self.neighbours[index, 0])))
            pairs[first, second] = float(self.similarities[index, 0])
        return [(*pair, similarity) for pair, similarity in pairs.items()][:count]


def all_rows(images: ImageSet) -> np.ndarray:
    return np.sort(np.concatenate(list(images.splits.named().values())))


class Tile(NamedTuple):
    """A thumbnail with its caption and the name of its file."""

    picture: Image.Image
    caption: str
    name: str
    heat_map: Image.Image | None = None

    @property
    def short_name(self) -> str:
        path = Path(self.name)
        return "/".join(path.parts[-2:]) if path.is_absolute() else self.name


class Cutoff(NamedTuple):
    """A confidence threshold, and the fraction of the images that fall below it."""

    confidence: float
    reviewed: float


def tiles(images: ImageSet, rows: Sequence[int], captions: Sequence[str]) -> list[Tile]:
    pixels = make_thumbnails(images, np.array(rows), _TILE_SIDE).permute(0, 2, 3, 1).numpy()
    return list(map(Tile, map(Image.fromarray, pixels), captions, images.names(np.array(rows))))


def errors(images: ImageSet, data: EvalData, result: Result, classifier: Classifier) -> Variables:
    """Describes a classifier's errors on the test images, for errors.html."""
    assert result.outputs is not None
    targets, mistakes = data.targets[data.test], []
    severity, captions = data.task.mistakes(result.outputs, targets)
    worst = severity.argsort(descending=True)[: min(_MAX_MISTAKES, int((severity > 0).sum()))]
    if len(worst):
        explainer, rows = Explainer(classifier), data.test[worst.numpy()].tolist()
        for row, tile in zip(rows, tiles(images, rows, [captions[i] for i in worst]), strict=True):
            heat_map = explainer.picture(images.manifest.reader, row)
            heat_map = ImageOps.pad(heat_map, tile.picture.size, color="white", centering=(0, 0))
            mistakes.append(tile._replace(heat_map=heat_map))
    has_matrix = "confusion" in result.tables and data.task.width <= MAX_NAMED_CLASSES
    per_class = sorted(result.tables.get("per_class", {}).items(), key=lambda item: item[1]["f1"])
    hardest_classes = [
        [name, f"{rates['n']:,}", *(f"{rates[key]:.1f}" for key in ("precision", "recall", "f1"))]
        for name, rates in per_class
        if rates["n"]
    ]
    return {
        "recall": result.leads_with_recall and _recall(result, targets),
        "review": isinstance(result.task, Classification) and _review(result, targets),
        "confusion": has_matrix and confusion_figure(result),
        "hardest_classes": hardest_classes[:_MAX_CLASSES],
        "mistakes": mistakes,
        "sources": classifier.weights.licences,
    }


def cutoff_for(
    confidences: np.ndarray, is_correct: np.ndarray, goal: float, weight: float = 1.0
) -> Cutoff | None:
    """Returns the lowest threshold whose Clopper-Pearson bound on the accuracy reaches `goal`.

    Each image counts as `weight` of an independent sample.
    """
    from scipy.stats import beta

    order = np.argsort(-confidences, kind="stable")
    ranked, hits, counts = confidences[order], is_correct[order].cumsum(), np.arange(len(order)) + 1
    is_last_of_ties = np.append(ranked[1:] < ranked[:-1], True)
    bounds = beta.ppf(_SIGNIFICANCE, weight * hits, weight * (counts - hits) + 1)
    is_enough = is_last_of_ties & (bounds >= goal)
    if not is_enough.any():
        return None
    last = np.flatnonzero(is_enough)[-1]
    return Cutoff(float(ranked[last]), 1 - counts[last] / len(order))


def _review(result: Result, targets: np.ndarray) -> Variables:
    """Shows how the accuracy rises as more of the least confident predictions are reviewed."""
    assert result.outputs is not None
    confidences, predicted = (x.numpy() for x in result.outputs.double().softmax(dim=1).max(dim=1))
    is_correct, groups = predicted == targets, result.per_sample.groups
    weight = 1.0 if groups is None else len(np.unique(groups)) / len(groups)
    return {
        "cutoffs": {
            x: cutoff_for(confidences, is_correct, x / 100, weight) for x in _ACCURACY_GOALS
        },
        "figure": charts.review_curve(is_correct[np.argsort(-confidences, kind="stable")]),
    }


def _recall(result: Result, targets: np.ndarray) -> Variables | None:
    """Shows recall against false alarms for the target class, or else for the rarest class."""
    assert result.outputs is not None
    classes, counts = result.task.classes, np.bincount(targets, minlength=result.task.width)
    rarest = np.where(counts >= min(_MIN_IMAGES_FOR_RECALL, counts.max()), counts, np.inf).argmin()
    name = result.details.get("decision", {}).get("target_class") or classes[rarest]
    label = classes.index(name)
    margins, is_positive = class_margins(result.outputs, label), targets == label
    if is_positive.all() or not is_positive.any():
        return None
    ranked, flagged = is_positive[np.argsort(-margins, kind="stable")], int((margins > 0).sum())
    false_alarms, found = (np.append(0, 100 * x.cumsum() / x.sum()) for x in (~ranked, ranked))
    return {
        "name": name,
        "tested": pluralize(int(is_positive.sum()), "test image"),
        "found": f"{found[flagged]:.1f}%",
        "false_alarms": f"{false_alarms[flagged]:.1f}%",
        "figure": charts.recall_curve(name, false_alarms, found, flagged),
    }


def scores_by_labels(curves: Mapping[str, Sequence[Result]]) -> Variables:
    """Makes a chart and a table of named probes' scores at each number of labels."""
    table = [["labels", *curves]]
    for results in zip(*curves.values(), strict=True):
        scores = (each.task.score_format.format(each.score) for each in results)
        table.append([f"{results[0].n_train:,}", *scores])
    return {"figure": charts.label_curves(curves), "table": table, "n_test": results[0].n_test}


def feature_space(images: ImageSet, survey: Survey, kind: type[Task]) -> Variables:
    """Shows nearest neighbours, the t-SNE map, near-duplicates and outliers."""
    from sklearn.manifold import TSNE

    (task, targets), neighbours, pairs = kind.from_images(images), [], []
    for index in sample(np.arange(len(survey.rows)), _MAX_QUERIES, seed=1):
        rows = [survey.rows[index], *survey.neighbours[index, :_NEIGHBOURS_SHOWN]]
        labels = task.cells(targets[rows]) if task.classes else [""] * len(rows)
        neighbours.append(tiles(images, rows, labels))
    splits, digests = images.splits.named(), images.store.facts["digest"]
    all_digests = digests[all_rows(images)]

    def split_of(row: int) -> str:
        return next(name for name in splits if row in splits[name]) if len(splits) > 1 else ""

    for first, second, similarity in survey.closest_pairs(_MAX_PAIRS):
        match = "same file" if digests[first] == digests[second] else f"{similarity:.1%} similar"
        captions = [f"{match}\n{split_of(first)}", split_of(second)]
        pairs.append(tiles(images, [first, second], captions))
    count = min(_MAX_OUTLIERS, max(1, len(survey.rows) // 4))
    outliers = survey.rows[np.argsort(-survey.isolation, kind="stable")[:count]].tolist()
    mapped = sample(np.arange(len(survey.rows)), _MAX_MAPPED)
    perplexity = min(30, max(1, (len(mapped) - 1) / 3))
    tsne = TSNE(perplexity=perplexity, init="random", max_iter=500, random_state=0)
    points = tsne.fit_transform(survey.features[mapped].numpy())
    return {
        "neighbours": neighbours,
        "map": charts.image_map(images, survey.rows[mapped], points),
        "pairs": pairs,
        "outliers": tiles(images, outliers, list(map(split_of, outliers))),
        "n_mapped": len(mapped),
        "n_surveyed": len(survey.rows),
        "n_images": len(all_digests),
        "n_copies": len(all_digests) - len(np.unique(all_digests)),
    }


def training(encoder: EncoderSource, images: ImageSet) -> Variables:
    """Shows how an encoder was trained: its curves, its augmented views and its settings."""
    weights, run, views, repeat = encoder.weights, encoder.run, None, None
    is_pretrained = "loss.temperature" in weights.settings
    custom_parts = weights.settings.get("own_parts", ())
    if is_pretrained and "augment" not in custom_parts:
        settings = load_settings(PretrainSettings, [from_python(weights.settings)])
        augment = ResolvedAugment(**dict(settings.augment))
        maker = PairedViews.from_settings(augment, settings.dataset.s, images.preprocessing)
        views = Image.fromarray(view_grid(images, all_rows(images), maker, settings.seed))
    if is_pretrained and not custom_parts and run and run.config.is_file():
        config, out = run.config.resolve(), unused_path(run.path.resolve())
        repeat = command("python", "-m", "simclr", "--config", config, "--out", out)
    counts = ", ".join(f"{len(split):,} {name}" for name, split in images.splits.named().items())
    return {
        "curves": run and charts.training_curves(run),
        "views": views,
        "bands": images.preprocessing.input_shape[2],
        "summary": f"{weights.architecture}. Input: {weights.preprocessing}. Images: {counts}.",
        "repeat": repeat,
        "sources": weights.licences,
        "settings": [[key, format_setting(value)] for key, value in weights.settings.items()],
        "environment": run and run.environment.is_file() and read_text(run.environment),
    }
