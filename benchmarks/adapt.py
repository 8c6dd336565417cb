"""What SimCLR adds to a public encoder: `--config adapt` and `--config fast`, beside it frozen."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.linear_model import RidgeClassifier
from sklearn.preprocessing import normalize, scale

from benchmarks import runs
from benchmarks.domains import draw, kept, labels_of, lay_out, usual_labels
from benchmarks.measuring import show
from simclr.models.encoder import Encoder
from simclr.models.loading import read_weights

_DRAWS = 3
VIEWS = {"eurosat": "satellite", "pcam": "pathology"}  # as their users would stack them


def scores(data: Path, out: Path, minutes: float) -> dict[str, float]:
    """Top-1 with few labels. Pretraining sees the first draw's unlabelled images."""
    draws = [draw(data, usual_labels(data), seed) for seed in range(_DRAWS)]
    pool = Path(lay_out(draws[0], out)[-1])
    views = ("--config", VIEWS[data.name]) if data.name in VIEWS else ()
    for recipe in ("adapt", "fast"):
        words = ("--config", recipe, *views, "--resume", f"max_minutes={minutes}")
        runs.pretrain(pool, out / recipe, *words, "monitor.enabled=false")

    files = sorted({file for each in draws for file in (*each.labelled, *each.test)})
    adapted, own = read_weights(out / "adapt"), read_weights(out / "fast")
    weights = {"frozen": adapted.at_start(), "adapted": adapted, "`fast`": own}
    features = {
        name: normalize(scale(Encoder(x).embed(files).double())) for name, x in weights.items()
    }
    features["adapted + `fast`"] = np.hstack([features["adapted"], features["`fast`"]])

    def score(values: np.ndarray, labelled: list[Path], test: list[Path]) -> float:
        train, tested = (values[[files.index(x) for x in part]] for part in (labelled, test))
        head = RidgeClassifier(alpha=1).fit(train, labels_of(labelled))
        return 100 * float(head.score(tested, labels_of(test)))

    return {
        name: float(np.mean([score(values, each.labelled, each.test) for each in draws]))
        for name, values in features.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, help="folders of classes, or of splits")
    parser.add_argument("--out", type=Path, required=True, help="finished sets in it are kept")
    parser.add_argument("--minutes", type=float, default=1, help="of each pretraining")
    given, rows = parser.parse_args(), []
    for data in given.data:
        out = given.out / data.name
        found = kept(out / "scores.json", partial(scores, data, out, given.minutes))
        rows.append([data.name, *(f"{score:.1f}" for score in found.values())])
    show(["data", *found], rows)


if __name__ == "__main__":
    main()
