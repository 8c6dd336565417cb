"""Records which images a model was trained on, by content, so that scores can exclude them."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from simclr.data.sketches import WORDS

_STORED = "<i8"  # the dtype in weight files
_NO_DIGESTS, _NO_SKETCHES = np.empty(0, np.int64), np.empty((0, WORDS), np.int64)


def digests_of(facts: np.ndarray) -> np.ndarray:
    """The digests of each image's file and of its pixels, as an array [N, 2]."""
    return np.stack([facts["digest"], facts["pixels"]], axis=1).astype(np.int64)


def is_among(digests: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For each image, whether either of its digests is known."""
    return np.asarray(np.isin(digests, known).any(axis=1))


@dataclass(frozen=True, eq=False)
class History:
    """The images that a model was trained on, including those of the runs that it started from."""

    # Digests of the images seen with labels and without, and sketches of those seen with labels.
    fitted_on: np.ndarray = field(default_factory=_NO_DIGESTS.copy)
    pretrained_on: np.ndarray = field(default_factory=_NO_DIGESTS.copy)
    fitted_sketches: np.ndarray = field(default_factory=_NO_SKETCHES.copy)

    def __or__(self, other: "History") -> "History":
        return History(
            np.union1d(self.fitted_on, other.fitted_on),
            np.union1d(self.pretrained_on, other.pretrained_on),
            np.unique(np.concatenate([self.fitted_sketches, other.fitted_sketches]), axis=0),
        )

    def to_content(self) -> dict[str, str]:
        """Returns the history as a weight file stores it: each array as base64 text."""
        return {
            name: base64.b64encode(words.astype(_STORED).tobytes()).decode()
            for name, words in vars(self).items()
        }

    @classmethod
    def from_content(cls, content: Mapping[str, str]) -> "History":
        found = {k: np.frombuffer(base64.b64decode(v), _STORED) for k, v in content.items()}
        sketches = found.pop("fitted_sketches", _NO_SKETCHES).reshape(-1, WORDS)
        return cls(**found, fitted_sketches=sketches)
