"""The images that some weights have seen, known by content, whatever path or source names them."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from simclr.data.sketches import WORDS

_STORED = "<i8"


def digests_of(facts: np.ndarray) -> np.ndarray:
    """[N, 2]: the digest of each image's file, and that of its pixels."""
    return np.stack([facts["digest"], facts["pixels"]], axis=1).astype(np.int64)


def is_among(digests: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For each image, whether either of its digests is known."""
    return np.asarray(np.isin(digests, known).any(axis=1))


def _nothing() -> np.ndarray:
    return np.empty(0, np.int64)


def _no_sketches() -> np.ndarray:
    return np.empty((0, WORDS), np.int64)


@dataclass(frozen=True, eq=False)
class History:
    """The images that a model has seen, with those of every run that it descends from."""

    fitted_on: np.ndarray = field(default_factory=_nothing)  # digests of those seen with labels
    pretrained_on: np.ndarray = field(default_factory=_nothing)
    fitted_sketches: np.ndarray = field(default_factory=_no_sketches)

    def __or__(self, other: "History") -> "History":
        return History(
            np.union1d(self.fitted_on, other.fitted_on),
            np.union1d(self.pretrained_on, other.pretrained_on),
            np.unique(np.concatenate([self.fitted_sketches, other.fitted_sketches]), axis=0),
        )

    def to_content(self) -> dict[str, str]:
        """Its part of a file of weights, as base64 text."""
        return {
            name: base64.b64encode(words.astype(_STORED).tobytes()).decode()
            for name, words in vars(self).items()
        }

    @classmethod
    def from_content(cls, content: Mapping[str, str]) -> "History":
        found = {k: np.frombuffer(base64.b64decode(v), _STORED) for k, v in content.items()}
        sketches = found.pop("fitted_sketches", _nothing()).reshape(-1, WORDS)
        return cls(**found, fitted_sketches=sketches)
