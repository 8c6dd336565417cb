"""Reads and writes files of tensors. Reading never runs pickled code."""

import argparse
import os
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from simclr.io.console import some
from simclr.io.errors import UserError, first_line
from simclr.io.files import atomic

VERSION = 1
FORMAT = {"format": "simclr", "format_version": VERSION}
# What training scripts save beside their tensors. Arrays of objects stay refused.
_PLAIN_DATA: list[Any] = [
    argparse.Namespace,
    np.ndarray,
    np.dtype,
    *{
        type(np.dtype(code))
        for code in "?SU" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]
    },
    *(
        (value.__reduce__()[0], f"numpy.{core}.multiarray.{name}")
        for value, name in ((np.float64(0), "scalar"), (np.empty(0), "_reconstruct"))
        for core in ("core", "_core")  # in NumPy 1 and 2
    ),
]


def is_simclr_file(content: Any) -> bool:
    marker = content.get("format") if isinstance(content, Mapping) else None
    return isinstance(marker, str) and marker == FORMAT["format"]


def check_version(content: Mapping[str, Any], origin: object) -> None:
    if (version := content.get("format_version", VERSION)) != VERSION:
        raise UserError(
            f"{origin} has format version {version}, and this simclr reads up to {VERSION}. "
            "Upgrade simclr."
        )


def save_tensors(content: Mapping[str, Any], path: Path) -> None:
    with atomic(path) as draft:
        write_tensors(content, draft)


def write_tensors(content: Mapping[str, Any], draft: Path) -> None:
    try:
        with draft.open("wb") as file:
            torch.save(_on_cpu(content), file)
            file.flush()
            os.fsync(file.fileno())
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # torch hides a full disk behind its own error
            raise error.__context__ from None
        raise


def _on_cpu(content: Any) -> Any:
    """Nested dicts with their tensors on the CPU, so that the file opens on any machine."""
    if isinstance(content, dict):
        return {key: _on_cpu(value) for key, value in content.items()}
    return content.cpu() if isinstance(content, torch.Tensor) else content


def load_tensors(path: Path, mapped: bool = False) -> Any:
    """Loads a PyTorch file. Its checksums are checked, unless it is to be memory-mapped."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Check the path.")
    try:
        is_zip = zipfile.is_zipfile(path)
        if is_zip and not mapped:
            with zipfile.ZipFile(path) as archive:
                has_checksums = any(member.CRC for member in archive.infolist())
                if has_checksums and archive.testzip():
                    raise ValueError("a checksum is wrong")
        with torch.serialization.safe_globals(_PLAIN_DATA), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, "cpu", weights_only=True, mmap=mapped and is_zip)
    except Exception as error:  # damage shows as almost any error
        if isinstance(error, pickle.UnpicklingError) and (found := _objects_in(path, error)):
            raise UserError(
                f"{path} holds a pickled object ({some(found)}), and loading that could run code. "
                "Where it was made, save just the tensors, as in torch.save(model.state_dict(), f)."
            ) from error
        reason = "not a PyTorch file" if "weights_only" in str(error) else first_line(error)
        raise UserError(
            f"{path} is damaged or of an unknown kind ({reason}). Copy it again, or use another."
        ) from error


def _objects_in(path: Path, refusal: pickle.UnpicklingError) -> list[str]:
    with (
        suppress(ValueError, pickle.UnpicklingError),
        torch.serialization.safe_globals(_PLAIN_DATA),
    ):
        if found := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            return sorted(found)
    # torch lists neither what is in a file from before its version 1.6, nor a type of array.
    return re.findall(r"(?:GLOBAL |but got <class ')([\w.]+)", str(refusal))[:1]
