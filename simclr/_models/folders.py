"""Reads a model library's folder, with what an export of ours has left in it."""

from dataclasses import replace
from pathlib import Path

from simclr._errors import UserError
from simclr._models.descriptions import read_description, read_tensor_file, with_description
from simclr._models.processors import preprocessing_of, processor_for
from simclr._models.transformers_reading import read_transformers
from simclr._models.weights import Weights

DESCRIPTION, TENSORS = "simclr.json", "model.safetensors"


def read_library_folder(folder: Path) -> Weights:
    origin, description = str(folder), read_description(folder / DESCRIPTION)
    if not description and (folder / DESCRIPTION).exists():
        raise UserError(f"{folder / DESCRIPTION} is damaged. Copy it again, or remove it.")
    if description and not description.get("architecture", {}).get("config"):  # it is timm's
        tensors = {"backbone": read_tensor_file(folder / TENSORS), "head": {}}
        return Weights.from_content(description | tensors, origin)
    found = read_transformers(folder, origin)
    if not description:
        return found
    described = with_description(found, description)
    # Ours says more than the library's can, and holds for as long as that is as we wrote it.
    ours, bands = described.preprocessing, found.architecture.bands
    written = preprocessing_of(processor_for(ours), bands, origin)
    is_current = found.assumed or written == found.preprocessing
    return described if is_current else replace(described, preprocessing=found.preprocessing)
