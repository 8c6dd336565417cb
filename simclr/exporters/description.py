"""What an export says about its encoder. It is meant for others, so all else is left out."""

from dataclasses import asdict
from typing import Any

from simclr.io.tensor_files import FORMAT
from simclr.models.weights import UNLISTED_LABELS, Weights

# The recipe, and how the test split was drawn. None of these can hold a path or a name.
_SHARED_SETTINGS = (
    *("optimizer", "learning_rate", "weight_decay", "batch_size", "epochs", "max_steps"),
    *("loss.temperature", "dataset.test_size", "dataset.split_seed", UNLISTED_LABELS),
)


def public_description(weights: Weights) -> dict[str, Any]:
    """`Weights.description` without paths, the names of data, or the digests of images."""
    settings = {key: value for key, value in weights.settings.items() if key in _SHARED_SETTINGS}
    if len(weights.history.fitted_on):
        settings[UNLISTED_LABELS] = True
    return {
        **FORMAT,
        "architecture": asdict(weights.architecture),
        "preprocessing": asdict(weights.preprocessing),
        "head_shape": None,
        "settings": settings,
        "parts": [
            public_description(part) | {"name": str(part.architecture)} for part in weights.parts
        ],
    }
