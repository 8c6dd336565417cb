"""Measures novelty, target recalls, suspect labels and heat maps, with probes on DINOv2-small.

The table `suspects` needs cleanlab, which it compares with.
"""

import argparse
import csv
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict

from benchmarks.domains import images_in, labels_of
from benchmarks.measuring import show
from feature_eval import extract_features, linear_probe, load_classifier
from feature_eval.analysis.heat_maps import Explainer
from feature_eval.core.classifier import Classifier

PUBLIC, SIZE = "hf:facebook/dinov2-small", {"input_shape": (112, 112, 3)}
LISTED = SIZE | {"label_column": "label"}  # some class names are numbers
IMAGES, TESTED, FOREIGN = 700, 300, 60  # images of each data set
_MARK = np.array([(255, 0, 255), (0, 255, 0)])
Rows = list[list[str]]


class Pool:
    """A sample of a data set's training images, with their features."""

    def __init__(self, data: Path, out: Path) -> None:
        self.name, self.out = data.name, out
        self.files = images_in(data / "train" if (data / "train").is_dir() else data)[:IMAGES]
        self.labels, self.rows = labels_of(self.files), np.arange(IMAGES)
        folder = self.probe(self.rows[TESTED:], self.rows[:TESTED])  # fills the feature cache
        self.features = self.features_in(folder)

    def features_in(self, folder: Path) -> torch.Tensor:
        listing = self.write_list(self.rows, self.rows[:0], self.labels)
        with redirect_stdout(sys.stderr):
            found = extract_features(
                folder, listing, out=listing.with_suffix(""), dataset=LISTED | {"test_size": 0}
            )
        (part,) = found.values()
        places = {path: at for at, path in enumerate(part["paths"])}
        return part["features"][[places[str(file.resolve())] for file in self.files]]

    def write_list(self, train: np.ndarray, test: np.ndarray, labels: np.ndarray) -> Path:
        path = Path(tempfile.mkdtemp(dir=self.out)) / "list.csv"
        with path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["path", "label", "split"])
            for split, rows in {"train": train, "test": test}.items():
                writer.writerows((self.files[x].resolve(), labels[x], split) for x in rows)
        return path

    def probe(
        self, train: np.ndarray, test: np.ndarray, labels: Any = None, **settings: Any
    ) -> Path:
        listing = self.write_list(train, test, self.labels if labels is None else labels)
        with redirect_stdout(sys.stderr):
            linear_probe(
                PUBLIC, listing, out=listing.parent, dataset=LISTED, baselines=False, **settings
            )
        return listing.parent

    def first_of_each_class(self, rows: np.ndarray, count: int) -> np.ndarray:
        return np.concatenate(
            [rows[self.labels[rows] == x][:count] for x in np.unique(self.labels)]
        )


def _novelties(classifier: Classifier, features: torch.Tensor) -> np.ndarray:
    return classifier.novelties(features, classifier.head(features))


def novelty(pools: Sequence[Pool]) -> Rows:
    """Measures how often ordinary and foreign images are flagged, with ten labels a class."""
    rows = [
        [
            "data",
            "ordinary flagged",
            "foreign flagged (worst set)",
            "AUROC of new classes",
            "top probability",
        ]
    ]
    for pool in pools:
        test, train = pool.rows[:TESTED], pool.rows[TESTED:]
        labels = np.where(np.isin(pool.rows, pool.first_of_each_class(train, 10)), pool.labels, "")
        labels[test] = pool.labels[test]
        classifier = load_classifier(pool.probe(train, test, labels))
        others = [x.features[:FOREIGN] for x in pools if x is not pool]
        own, *foreign = (
            100 * np.mean(_novelties(classifier, x) > 1) for x in [pool.features[test], *others]
        )
        classes, aurocs = np.unique(pool.labels), []
        for part in range(2 if len(classes) > 3 else 0):  # leave out a class, or a fifth of many
            is_new = np.isin(pool.labels, classes[part::5] if len(classes) > 20 else classes[part])
            without = load_classifier(
                pool.probe(train[~is_new[train]], test[~is_new[test]], labels)
            )
            top = without.head(pool.features[test]).softmax(dim=1).amax(dim=1)
            aurocs.append(
                [
                    roc_auc_score(is_new[test], x)
                    for x in (_novelties(without, pool.features[test]), -top)
                ]
            )
        cells = [f"{x:.2f}" for x in np.mean(aurocs, axis=0)] if aurocs else ["", ""]
        rows.append(
            [pool.name, f"{own:.1f}", f"{np.mean(foreign):.1f} ({min(foreign):.0f})", *cells]
        )
    return rows


def recall(pools: Sequence[Pool]) -> Rows:
    """Measures the recall of the second commonest class, over 20 draws of 300 labels."""
    rows = [["data", "class", "asked for", "draws that reach it", "mean recall", "false alarms"]]
    for pool in (each for each in pools if each.name in ("elpv", "chest_xray")):
        names, counts = np.unique(pool.labels, return_counts=True)
        name = names[counts.argsort()[-2]]
        for wanted in (0.8, 0.95):
            found = []
            for seed in range(20):
                folder = Path(tempfile.mkdtemp(dir=pool.out))
                parts = np.split(np.random.default_rng(seed).permutation(IMAGES), [300])
                files: dict[str, Any] = {
                    "train_features": folder / "a.npz",
                    "test_features": folder / "b.npz",
                }
                for file, part in zip(files.values(), parts, strict=True):
                    np.savez(file, features=pool.features[part].numpy(), targets=pool.labels[part])
                with redirect_stdout(sys.stderr):
                    result = linear_probe(
                        **files, out=folder, target_class=str(name), target_recall=wanted
                    )
                at, matrix = result["classes"].index(name), np.array(result["confusion"])
                alarms = (matrix[:, at].sum() - matrix[at, at]) / (matrix.sum() - matrix[at].sum())
                found.append((result["per_class"][name]["recall"], 100 * alarms))
            caught, alarms = np.array(found).T
            figures = (
                f"{(caught >= 100 * wanted).sum()}",
                f"{caught.mean():.1f}",
                f"{alarms.mean():.1f}",
            )
            rows.append([pool.name, name, f"{100 * wanted:.0f}", *figures])
    return rows


def suspects(pools: Sequence[Pool]) -> Rows:
    """Swaps N labels, and measures the percentage of the first N suspects that were swapped."""
    from cleanlab.rank import get_label_quality_scores

    rows = [["data", "labels", "ours", "cleanlab"]]
    for pool in (each for each in pools if len(set(each.labels)) <= 10):
        found = []
        for seed in range(3):
            generator, names = np.random.default_rng(seed), np.unique(pool.labels)
            train, labels = (
                pool.first_of_each_class(generator.permutation(IMAGES), 50),
                pool.labels.copy(),
            )
            swapped = generator.permutation(train)[: len(train) // 10]
            labels[swapped] = [generator.choice(names[names != x]) for x in labels[swapped]]
            folder = pool.probe(train, np.setdiff1d(pool.rows, train)[:20], labels, weight_decays=1)
            listed = list(csv.DictReader((folder / "suspects.csv").read_text().splitlines()))
            truth = {str(pool.files[row].resolve()) for row in swapped}
            ours = sum(row["path"] in truth for row in listed[: len(swapped)])
            given, model = np.searchsorted(names, labels[train]), LogisticRegression(max_iter=1000)
            probabilities = cross_val_predict(
                model, pool.features[train], given, method="predict_proba"
            )
            first = train[get_label_quality_scores(given, probabilities).argsort()[: len(swapped)]]
            found.append(np.array([ours, np.isin(first, swapped).sum()]) * 100 / len(swapped))
        rows.append([pool.name, str(len(train)), *(f"{x:.0f}" for x in np.mean(found, axis=0))])
    return rows


def heat(pools: Sequence[Pool]) -> Rows:
    """Measures whether heat maps find a planted mark, and the effect of hiding the hottest part."""
    rows = [
        ["data", "encoder", "peak on the mark", "confidence", "hottest hidden", "random hidden"]
    ]
    encoders = {"ViT": PUBLIC, "ResNet": "timm:resnet18.a1_in1k"}
    encoders["joined"] = "+".join(encoders.values())
    for pool in (each for each in pools if each.name == "trashnet"):
        images = np.stack(
            [np.asarray(Image.open(x).convert("RGB").resize((112, 112))) for x in pool.files[:150]]
        )
        generator, marked = np.random.default_rng(0), images.copy()
        corners, squares = generator.integers(10, 84, (len(images), 2)), np.arange(18) // 6
        for image, (y, x) in zip(marked, corners, strict=True):
            image[y : y + 18, x : x + 18] = _MARK[(squares[:, None] + squares) % 2]
        # Each image comes with and without the mark, so that nothing else decides.
        pairs = np.stack([images, marked], axis=1).reshape(-1, *images.shape[1:])
        for name, ckpt in encoders.items():
            classifier = _fitted(ckpt, pairs[:240], np.arange(240) % 2, pool.out)
            is_found = classifier.probabilities(marked[120:])[:, 1].numpy() > 0.5
            explainer, places = Explainer(classifier), corners[120:][is_found]
            heats = (explainer.heat(_tensor(image)) for image in marked[120:][is_found])
            peaks = np.array([np.unravel_index(int(x.argmax()), x.shape) for x in heats])
            hits = ((peaks >= places) & (peaks < places + 18)).all(axis=1)
            classifier = _fitted(ckpt, images[:120], pool.labels[:120], pool.out)
            confidences = map(
                "{:.2f}".format, _confidence_when_hidden(classifier, images[120:], generator)
            )
            rows.append([pool.name, name, f"{hits.sum()} of {len(places)}", *confidences])
    return rows


def _tensor(image: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(image).permute(2, 0, 1)[None] / 255


def _fitted(ckpt: str, images: np.ndarray, labels: np.ndarray, out: Path) -> Classifier:
    data = {"train": (images[:-10], labels[:-10]), "test": (images[-10:], labels[-10:])}
    with redirect_stdout(sys.stderr):
        found = linear_probe(
            ckpt, data, out=tempfile.mkdtemp(dir=out), dataset=SIZE, baselines=False
        )
    return load_classifier(found["out"])


def _confidence_when_hidden(
    classifier: Classifier, images: np.ndarray, generator: np.random.Generator
) -> list[float]:
    """Returns the mean confidence with nothing, the hottest fifth and a random fifth hidden."""
    explainer = Explainer(classifier)
    heats = torch.stack([explainer.heat(_tensor(image)) for image in images])
    hottest = heats.view(-1, 8, 14, 8, 14).sum(dim=(2, 4)).flatten(1).numpy()
    before = classifier.probabilities(images).max(dim=1)
    found = [float(before.values.mean())]
    for scores in (hottest, generator.random(hottest.shape)):
        is_hidden = (scores.argsort(axis=1).argsort(axis=1) >= 51).reshape(-1, 8, 8, 1)
        hidden = np.where(is_hidden.repeat(14, axis=1).repeat(14, axis=2), np.uint8(128), images)
        found.append(
            float(classifier.probabilities(hidden).gather(1, before.indices[:, None]).mean())
        )
    return found


TABLES: dict[str, Callable[[Sequence[Pool]], Rows]] = {
    each.__name__: each for each in (novelty, recall, suspects, heat)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, help="folders of classes, or of splits")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        pools = [Pool(data, Path(out)) for data in given.data]
        for name in given.tables:
            header, *rows = TABLES[name](pools)
            show(header, rows)


if __name__ == "__main__":
    main()
