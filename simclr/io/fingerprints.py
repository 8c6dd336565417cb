"""Digests that checkpoints and feature files store, so their values must never change."""

import hashlib
from dataclasses import fields
from typing import Any

import numpy as np

_PREFACE = b"1\0"
# The fields of the first release, by class name. A later field enters a digest only if it differs
# from its default and has `compare=True`. These class and field names must never change.
_FIRST_FIELDS = {
    "Architecture": {"base_model", "bands", "stem", "norm", "width", "image_size"},
    "Preprocessing": {
        *("input_shape", "mean", "std", "stored_size", "center_crop"),
        *("uint16_range", "float_range", "background"),
    },
}


def fingerprint(*parts: Any) -> str:
    """A digest of arrays, other digests, and records such as a Preprocessing."""
    digest = hashlib.blake2b(_PREFACE, digest_size=16)
    for part in parts:
        digest.update(
            (part.tobytes() if isinstance(part, np.ndarray) else canonical_bytes(part)) + b"\0"
        )
    return digest.hexdigest()


def canonical_bytes(part: Any) -> bytes:
    """A value as bytes that stay the same when its class gains a field."""
    return _text(part).encode()


def _text(value: Any) -> str:
    if isinstance(value, str):
        return f"'{value}'"
    if value is None or isinstance(value, int | float | tuple):
        return str(value)
    first = _FIRST_FIELDS.get(type(value).__name__, set())
    pairs = (
        f"{field.name}={_text(getattr(value, field.name))}"
        for field in fields(value)
        if field.name in first or (field.compare and getattr(value, field.name) != field.default)
    )
    return f"{type(value).__name__}({', '.join(pairs)})"
