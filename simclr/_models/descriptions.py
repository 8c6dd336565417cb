"""The description that an export leaves with bare tensors: inside their file, or beside it."""

import json
from pathlib import Path
from typing import Any

from simclr._errors import UserError, first_line
from simclr._files import read_text
from simclr._models.weights import Weights
from simclr._tensor_files import is_ours, load_tensors

METADATA_KEY = "simclr"
_NOT_TOLD_BY_TENSORS = ("format_version", "preprocessing", "settings", "history")


def read_tensor_file(path: Path) -> Any:
    """A safetensors file under any name, or else one of PyTorch."""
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
    return description | {"backbone": tensors, "head": {}} if is_ours(description) else tensors


def sidecar_of(path: Path) -> Path:
    return path.with_suffix(".json")


def read_description(path: Path) -> dict[str, Any]:
    """Empty if there is no such file, or if it is some other tool's."""
    try:
        content = json.loads(read_text(path)) if path.is_file() else {}
    except ValueError:
        return {}
    return content if is_ours(content) and "preprocessing" in content else {}


def with_description(weights: Weights, description: dict[str, Any]) -> Weights:
    stated = {key: description[key] for key in _NOT_TOLD_BY_TENSORS if key in description}
    return Weights.from_content(weights.to_content() | stated, weights.origin)
