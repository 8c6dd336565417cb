"""DINOv2-small's features of a folder of JPEGs, beside a plain transformers loop."""

import argparse
import io
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import median

import torch
from PIL import Image
from torch import Tensor

from benchmarks.measuring import scratch, show, timed
from feature_eval import extract_features

NAME, BATCH = "facebook/dinov2-small", 32


@torch.inference_mode()
def plain_loop(folder: Path, side: int) -> Tensor:
    from transformers import AutoImageProcessor, AutoModel

    model, files = AutoModel.from_pretrained(NAME), sorted(folder.glob("*/*"))
    processor = AutoImageProcessor.from_pretrained(
        NAME, size={"shortest_edge": round(side * 256 / 224)}, crop_size=side
    )
    features = []
    for first in range(0, len(files), BATCH):
        pictures = [Image.open(file).convert("RGB") for file in files[first : first + BATCH]]
        features.append(model(**processor(pictures, return_tensors="pt")).pooler_output)
    return torch.cat(features)


def ours(folder: Path, side: int, precision: str) -> Tensor:
    """Each time with an empty cache."""
    with scratch() as out, redirect_stdout(io.StringIO()):
        dataset = {"input_shape": (side, side, 3)}
        found = extract_features(
            f"hf:{NAME}", folder, out=out / "features", precision=precision, dataset=dataset
        )
        features: Tensor = found["all"]["features"].clone()
    return features


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of class folders")
    parser.add_argument("--side", type=int, default=112)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    ways: dict[str, Callable[[Path, int], Tensor]] = {
        "a plain transformers loop": plain_loop,
        "`precision=fp32`": partial(ours, precision="fp32"),
        "`precision=auto`": partial(ours, precision="auto"),
    }
    rounds = [
        [timed(partial(way, given.data, given.side)) for way in ways.values()]
        for _ in range(given.rounds)
    ]
    rows, theirs = [], rounds[0][0][1]
    for at, name in enumerate(ways):
        rate = median(len(theirs) / each[at][0] for each in rounds)
        ratios = [each[0][0] / each[at][0] for each in rounds]
        likeness = torch.cosine_similarity(rounds[0][at][1], theirs).min()
        ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([name, f"{rate:.0f}", ratio, f"{likeness:.4f}"])
    show(["", "images/s", "ratio", "least cosine with the loop's"], rows)


if __name__ == "__main__":
    main()
