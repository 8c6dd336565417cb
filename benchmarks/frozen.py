"""Frozen public encoders as a user would probe them: their own processor, and scikit-learn."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression

from benchmarks.domains import Draw, labels_of
from simclr.engine import choose_frozen_precision

PEERS = {
    "DINOv2-small": "facebook/dinov2-small",
    "DINOv2-base": "facebook/dinov2-base",
    "SigLIP": "google/siglip-base-patch16-224",
}


@torch.no_grad()
def frozen_features(name: str, files: Sequence[Path]) -> np.ndarray:
    from transformers import AutoImageProcessor, AutoModel

    processor, model = AutoImageProcessor.from_pretrained(name), AutoModel.from_pretrained(name)
    encoder = getattr(model, "vision_model", model)
    batches = (
        [Image.open(file).convert("RGB") for file in files[at : at + 8]]
        for at in range(0, len(files), 8)
    )
    has_bf16 = choose_frozen_precision("auto", torch.device("cpu")) == "bf16"
    with torch.autocast("cpu", torch.bfloat16, enabled=has_bf16):
        outputs = [encoder(**processor(x, return_tensors="pt")).pooler_output for x in batches]
    return torch.cat(outputs).float().numpy()


def logistic_top1(found: Draw, train: np.ndarray, test: np.ndarray) -> float:
    model = LogisticRegression(max_iter=1000).fit(train, labels_of(found.labelled))
    return 100 * float(model.score(test, labels_of(found.test)))


def frozen_scores(found: Draw) -> dict[str, float]:
    """The top-1 of each peer, and of their concatenated features."""
    files = [*found.labelled, *found.test]
    features = {title: frozen_features(name, files) for title, name in PEERS.items()}
    features["joined"] = np.hstack(list(features.values()))
    return {
        title: logistic_top1(found, *np.split(values, [len(found.labelled)]))
        for title, values in features.items()
    }
