"""What an export says about its encoder. It is meant for others, so all else is left out."""

from dataclasses import asdict
from typing import Any

from simclr._models.weights import Weights
from simclr._tensor_files import FORMAT

# The recipe, and how the test split was drawn. None of these can hold a path or a name.
_SHARED_SETTINGS = (
    *("optimizer", "learning_rate", "weight_decay", "batch_size", "epochs", "max_steps"),
    *("from_scratch", "loss.temperature", "dataset.test_size", "dataset.split_seed"),
)


def public_description(weights: Weights) -> dict[str, Any]:
    """`Weights.description` without paths, the names of data, or the digests of images."""
    return {
        **FORMAT,
        "architecture": asdict(weights.architecture),
        "preprocessing": asdict(weights.preprocessing),
        "head_shape": None,
        "settings": {k: v for k, v in weights.settings.items() if k in _SHARED_SETTINGS},
        "parts": [
            public_description(part) | {"name": str(part.architecture)} for part in weights.parts
        ],
    }
