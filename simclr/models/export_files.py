"""The description that accompanies an exported encoder: what it contains, and how to read it."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from simclr.io.errors import UserError, first_line
from simclr.io.files import read_text
from simclr.io.tensor_files import FORMAT, is_simclr_file, load_tensors
from simclr.models.weights import UNLISTED_LABELS, JoinedWeights, Weights

METADATA_KEY = "simclr"  # of the description in a safetensors file
# The training recipe, and how the test split was drawn. None of these can hold a path or a name.
_SHARED_SETTINGS = (
    *("optimizer", "learning_rate", "weight_decay", "batch_size", "epochs", "max_steps"),
    *("loss.temperature", "dataset.test_size", "dataset.split_seed", UNLISTED_LABELS),
)
_DESCRIBED_KEYS = ("format_version", "kind", "preprocessing", "settings", "history")


def public_description(weights: Weights) -> dict[str, Any]:
    """Metadata that is safe to share: it has no paths, data set names or image digests."""
    settings = {key: value for key, value in weights.settings.items() if key in _SHARED_SETTINGS}
    if len(weights.history.fitted_on):
        settings[UNLISTED_LABELS] = True
    parts = weights.parts if isinstance(weights, JoinedWeights) else ()
    return {
        **FORMAT,
        "kind": weights.kind.value,
        "architecture": asdict(weights.architecture),
        "preprocessing": asdict(weights.preprocessing),
        "head_shape": None,
        "settings": settings,
        "parts": [public_description(part) | {"name": str(part.architecture)} for part in parts],
    }


def read_tensor_file(path: Path) -> Any:
    """Reads a safetensors file, whatever its extension, or else a PyTorch file."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
            description = json.loads((file.metadata() or {}).get(METADATA_KEY, "{}"))
    except (SafetensorError, OSError, ValueError) as error:
        if path.suffix != ".safetensors":
            return load_tensors(path)
        raise UserError(f"{path} is damaged ({first_line(error)}). Copy it again.") from error
    if is_simclr_file(description):
        return description | {"backbone": tensors, "head": {}}
    return tensors


def sidecar_of(path: Path) -> Path:
    """The JSON file that describes an exported state dict."""
    return path.with_suffix(".json")


def read_description(path: Path) -> dict[str, Any]:
    """Reads an export's JSON file. Returns {} if it is missing, or if another tool wrote it."""
    try:
        content = json.loads(read_text(path)) if path.is_file() else {}
    except ValueError:
        return {}
    return content if is_simclr_file(content) and "preprocessing" in content else {}


def with_description(weights: Weights, description: dict[str, Any]) -> Weights:
    """Adds what only an export's description can tell to the weights read from its tensors."""
    content = weights.to_content()
    del content["kind"]  # the description states it, or in an earlier release implies it
    content |= {key: description[key] for key in _DESCRIBED_KEYS if key in description}
    return replace(Weights.from_content(content, weights.origin), notes=weights.notes)
